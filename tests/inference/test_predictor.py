"""Tests of the files that ``segcore.predict`` writes, and of resuming it."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import segcore
from tests.fixtures.samples import FAST_SETTINGS, make_block_mask, make_image_from_mask, save_image

IMAGE_COUNT = 4


@pytest.fixture
def images():
    """A directory with the images ``0.png`` to ``3.png``."""
    for seed in range(IMAGE_COUNT):
        save_image(Path(f"images/{seed}.png"), make_image_from_mask(make_block_mask(seed), seed))
    return Path("images")


def read_mask_timestamps(directory):
    return {path.name: path.stat().st_mtime_ns for path in Path(directory).glob("*.png")}


def test_each_image_gets_overlay(trained, images):
    segcore.predict(trained["run"], images, "out")
    assert len(list(Path("out/overlays").iterdir())) == IMAGE_COUNT


def test_mask_palette_has_class_colors(trained, images):
    segcore.predict(trained["run"], images / "0.png", "out")
    palette = Image.open("out/0.png").getpalette()
    assert tuple(palette[3:6]) == segcore.load(trained["run"]).spec.classes[1].colour


def test_outputs_are_reused_for_same_weights_at_other_path(trained, images):
    segcore.predict(trained["run"], images, "out")
    areas = Path("out/areas.csv").read_text()
    timestamps = read_mask_timestamps("out")
    shutil.copytree(trained["run"], "moved")
    assert segcore.predict("moved", images, "out")["kept"] == IMAGE_COUNT
    assert Path("out/areas.csv").read_text() == areas
    assert read_mask_timestamps("out") == timestamps


def test_only_missing_or_stale_outputs_are_recomputed(trained, images):
    segcore.predict(trained["run"], images, "out")
    before = read_mask_timestamps("out")
    Path("out/overlays/1.jpg").unlink()
    save_image(images / "2.png", make_image_from_mask(make_block_mask(77)))
    segcore.predict(trained["run"], images, "out")
    after = read_mask_timestamps("out")
    assert {name for name in after if after[name] != before[name]} == {"1.png", "2.png"}


def test_changed_options_invalidate_outputs(trained, images):
    segcore.predict(trained["run"], images, "out")
    assert segcore.predict(trained["run"], images, "out", flip=True)["kept"] == 0


def test_changed_weights_invalidate_outputs(trained, data, images):
    segcore.predict(trained["run"], images, "out")
    other_run = segcore.train(data=data, steps=1, **FAST_SETTINGS)["run"]
    assert segcore.predict(other_run, images, "out")["kept"] == 0


def test_areas_csv_counts_pixels_and_objects(trained, images):
    segcore.predict(trained["run"], images, "out")
    row = next(csv.DictReader(Path("out/areas.csv").read_text().splitlines()))
    class_mask = np.array(Image.open(Path("out", row["mask"]))) == 1
    _, object_count = ndimage.label(class_mask, np.ones((3, 3)))
    assert int(row["pixels class 1"]) == class_mask.sum()
    assert int(row["objects class 1"]) == object_count


def test_unreadable_image_does_not_stop_others(trained, images):
    (images / "broken.jpg").write_bytes(b"not an image")
    result = segcore.predict(trained["run"], images, "out")
    assert list(result["failed"]) == [str(images.absolute() / "broken.jpg")]
    assert len(result["masks"]) == IMAGE_COUNT


def test_failed_csv_lists_only_current_failures(trained, images):
    path = images.absolute() / "0.png"
    path.write_bytes(b"broken")
    reason = segcore.predict(trained["run"], images, "out")["failed"][str(path)]
    assert "known format" in reason
    assert list(csv.reader(Path("out/failed.csv").read_text().splitlines()))[1:] == [[str(path), reason]]

    path.unlink()
    segcore.predict(trained["run"], images, "out")
    assert not Path("out/failed.csv").exists()


@pytest.mark.parametrize("options", [{}, {"tile": 32}, {"flip": True}], ids=str)
def test_output_files_match_loaded_model(trained, images, options):
    path = images / "0.png"
    model = segcore.load(trained["run"])
    probabilities = model.probabilities(path, **options)
    confidence = probabilities.max(axis=0)
    threshold = float(np.median(confidence))

    segcore.predict(trained["run"], path, "out", probabilities=True, threshold=threshold, **options)
    np.testing.assert_array_equal(Image.open("out/0.png"), model.predict(path, threshold=threshold, **options))
    np.testing.assert_allclose(np.load("out/probabilities/0.npy"), probabilities, atol=1e-3)
    np.testing.assert_allclose(Image.open("out/confidence/0.png"), 255 * confidence, atol=1)


def test_stale_probabilities_are_deleted(trained, images):
    segcore.predict(trained["run"], images / "0.png", "out", probabilities=True, threshold=0.6)
    segcore.predict(trained["run"], images / "0.png", "out")
    assert not Path("out/probabilities/0.npy").exists()
