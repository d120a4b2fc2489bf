"""Generated files in the Cityscapes layout, checked against the official label table and evaluator."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import segcore
from segcore import UserError
from segcore.data.prepare.formats.cityscapes import TABLE
from tests.fixtures.samples import (
    FAST_SETTINGS,
    make_block_mask,
    make_image_from_mask,
    read_prepared_samples,
    save_image,
)

official_labels = pytest.importorskip(
    "cityscapesscripts.helpers.labels", reason="`make test` installs cityscapesscripts"
)

FRAME_SIZE = (64, 128)
LABEL_ID_COUNT = 34


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Return a directory with four train frames, three val frames, and one test frame with a dummy mask."""
    root = tmp_path_factory.mktemp("cityscapes")
    for seed, split in enumerate(["train"] * 4 + ["val"] * 3 + ["test"]):
        label_ids = make_block_mask(seed, FRAME_SIZE, LABEL_ID_COUNT)
        frame = f"{split}/town/town_{seed:06}_000019"
        save_image(root / f"leftImg8bit/{frame}_leftImg8bit.png", make_image_from_mask(label_ids, seed))
        for suffix in ("labelIds", "instanceIds", "color"):
            has_labels = split != "test" and suffix == "labelIds"
            save_image(root / f"gtFine/{frame}_gtFine_{suffix}.png", label_ids * has_labels)
    return root


@pytest.fixture(scope="module")
def archives(source, tmp_path_factory):
    """Return the paths of the image archive and the label archive, which are in one directory."""
    directory = tmp_path_factory.mktemp("zips")
    return [
        shutil.make_archive(directory / f"{name}_trainvaltest", "zip", source, name)
        for name in ("leftImg8bit", "gtFine")
    ]


def test_class_table_matches_official_table():
    expected = [
        (label.name, label.color, label.id) for label in official_labels.labels if label.trainId not in (255, -1)
    ]
    assert [(row.name, row.colour, row.value) for row in TABLE.rows if not row.ignore] == expected


def test_directories_and_archives_are_converted_to_train_ids(source, archives):
    manifest = segcore.prepare(source, "from-directory")
    assert list(manifest.splits) == ["train", "val"]  # The dummy test labels cannot be scored.
    assert segcore.prepare(Path(archives[0]).parent, "from-archive-directory").fingerprint == manifest.fingerprint
    assert segcore.prepare(archives, "from-archives").fingerprint == manifest.fingerprint

    train_ids = np.uint8([official_labels.id2label[label_id].trainId for label_id in range(LABEL_ID_COUNT)])
    for seed, sample in enumerate(read_prepared_samples("from-archive-directory").values()):
        np.testing.assert_array_equal(sample.mask, train_ids[make_block_mask(seed, FRAME_SIZE, LABEL_ID_COUNT)])


def test_image_archive_without_label_archive_is_rejected(archives):
    with pytest.raises(UserError, match="both zip files"):
        segcore.prepare(archives[0], "out")


def test_miou_of_resized_run_matches_official_evaluator_at_full_resolution(source, tmp_path, monkeypatch):
    # The official evaluator calls np.in1d, which NumPy has removed.
    monkeypatch.setattr(np, "in1d", lambda *args, **kwargs: np.isin(*args, **kwargs).ravel(), raising=False)
    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as evaluator

    assert segcore.prepare(source, tmp_path / "shards", resize="32x48").splits["train"].sizes == {"32x48": 4}
    run = segcore.train(data=tmp_path / "shards", steps=40, lr=1e-2, **FAST_SETTINGS)["run"]
    evaluation = segcore.evaluate(run)
    assert evaluation["resolution"] == {"64x128": 3}
    assert evaluation["miou"] > 0

    prediction = segcore.predict(run, source / "leftImg8bit/val", tmp_path / "out", label_ids=True)
    prediction_paths = list(prediction["masks"].values())
    assert Image.open(prediction_paths[0]).mode == "L"

    evaluator.args.evalInstLevelScore = False
    evaluator.args.quiet = True
    evaluator.args.exportFile = str(tmp_path / "official.json")
    label_paths = sorted(map(str, source.glob("gtFine/val/*/*labelIds.png")))
    official_result = evaluator.evaluateImgLists(prediction_paths, label_paths, evaluator.args)
    assert evaluation["miou"] == pytest.approx(official_result["averageScoreClasses"], abs=1e-12)
