"""Tests of ``segcore.distill``, with a tiny teacher and a tiny student."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import segcore
from segcore import UserError, distill
from segcore.data.dataset import Dataset
from segcore.data.manifest import Manifest
from segcore.distillation import labeling_plan
from segcore.distillation.labeler import ChunkLabeler
from segcore.runs.run import Run
from segcore.storage import parse_storage_path
from tests.distillation.conftest import UNLABELED_COUNT
from tests.fixtures.band_images import make_five_band_image, write_five_band_dataset, write_geotiff
from tests.fixtures.samples import (
    FAST_CLI_ARGS,
    FAST_SETTINGS,
    has_same_weights,
    make_block_mask,
    save_image,
    trigger_at_step,
)

SETTINGS = FAST_SETTINGS | {"steps": 12, "validate_every": 12, "views": 1}
TRAIN_IMAGE_COUNT = 12


def open_run(path):
    return Run(parse_storage_path(path))


def read_manifest(result):
    directory = parse_storage_path(open_run(result["run"]).read_info().data)
    return directory, Manifest.find(directory)


@pytest.fixture(scope="module")
def mixed_images(raw, unlabeled, tmp_path_factory):
    """Return ``unlabeled`` with a val image, two altered copies of val images, a train image and a corrupt file."""
    directory = shutil.copytree(unlabeled, tmp_path_factory.mktemp("mixed") / "images")
    shutil.copy(raw / "val/images/000.png", directory / "val.png")
    save_image(directory / "recompressed.jpg", Image.open(raw / "val/images/001.png"), quality=90)
    save_image(directory / "flipped.png", np.asarray(Image.open(raw / "val/images/002.png"))[:, ::-1])
    shutil.copy(raw / "train/images/000.png", directory / "train.png")
    (directory / "corrupt.png").write_bytes(b"not an image")
    return directory


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("students")


@pytest.fixture(scope="module")
def student(trained, mixed_images, storage):
    return distill(trained["run"], mixed_images, storage=storage, name="student", **SETTINGS)


@pytest.fixture
def labeled_chunks(monkeypatch):
    """Record the index of each chunk that is labeled."""
    chunk_indices = []
    label_chunk = ChunkLabeler.__call__

    def record_chunk(labeler, teacher, indexed_chunk):
        chunk_indices.append(indexed_chunk[0])
        return label_chunk(labeler, teacher, indexed_chunk)

    monkeypatch.setattr(ChunkLabeler, "__call__", record_chunk)
    return chunk_indices


class TestPseudoLabels:
    def test_excluded_images_are_counted(self, student):
        counts = {key: student["pseudo_labels"][key] for key in ("images", "held_out", "already_labeled")}
        assert counts == {"images": UNLABELED_COUNT, "held_out": 3, "already_labeled": 1}

    def test_unreadable_file_is_reported(self, student):
        assert student["pseudo_labels"]["failed"] == ["corrupt.png: not an image in a known format"]

    def test_training_samples_have_teacher_labels(self, student, trained, mixed_images):
        directory, manifest = read_manifest(student)
        samples = Dataset(directory, manifest.with_pseudo_labels()).get_split("train")
        sample = next(sample for sample in samples if sample.name == "1000.png")
        expected_labels = segcore.load(trained["run"]).predict(mixed_images / "1000.png")
        is_labeled = sample.mask != 255
        assert is_labeled.mean() >= 0.5
        assert (sample.mask == expected_labels)[is_labeled].mean() > 0.99

    def test_true_labels_fill_one_third_of_samples(self, student):
        directory, manifest = read_manifest(student)
        samples = Dataset(directory, manifest.with_pseudo_labels()).get_split("train")
        assert sum("train/" in sample.name for sample in samples) / len(samples) == pytest.approx(1 / 3)

    @pytest.mark.slow
    def test_time_budget_limits_labeled_images(self, trained, unlabeled, monkeypatch):
        monkeypatch.setattr(labeling_plan, "LABELING_TIME_FRACTION", 1e-9)
        summary = distill(trained["run"], unlabeled, minutes=0.001, **FAST_SETTINGS)["pseudo_labels"]
        assert (summary["views"], summary["images"], summary["over_budget"]) == (1, 4, UNLABELED_COUNT - 4)

    @pytest.mark.slow
    def test_multiband_teacher_ignores_no_data_and_skips_rgb_image(self, tmp_path, unlabeled):
        teacher = segcore.train(data=write_five_band_dataset(tmp_path / "bands"), steps=1, **FAST_SETTINGS)
        pixels = make_five_band_image(make_block_mask(99, classes=2), 99).astype(np.uint16)
        pixels[:, :24] = 65535
        scene = write_geotiff(tmp_path / "scene.tif", pixels, nodata=65535)
        result = distill(teacher["run"], [scene, unlabeled / "1000.png"], min_confidence=0, **SETTINGS)
        assert result["pseudo_labels"]["ignored_fraction"] == 0.5
        assert "the training images had 5 bands" in result["pseudo_labels"]["failed"][0]


class TestScores:
    def test_comparison_matches_scores_of_both_runs(self, student, trained):
        assert student["comparison"]["teacher"]["miou"] == pytest.approx(trained["miou"])
        assert student["comparison"]["student"]["miou"] == pytest.approx(student["miou"])

    def test_train_split_has_only_true_labels(self, student):
        assert segcore.evaluate(student["run"], split="train")["images"] == TRAIN_IMAGE_COUNT

    def test_training_does_not_score_pseudo_labels(self, student):
        directory, _ = read_manifest(student)
        result = segcore.train(data=str(directory), steps=1, score_train=True, **FAST_SETTINGS)
        assert open_run(result["run"]).read_result().train_matrix is None

    def test_trained_image_ids_include_pseudo_labeled_images(self, student):
        assert len(open_run(student["run"]).read_trained_image_ids()) == TRAIN_IMAGE_COUNT + UNLABELED_COUNT

    def test_val_images_that_teacher_trained_on_are_reported(self, trained, raw, unlabeled, tmp_path):
        shutil.copytree(raw / "train", tmp_path / "swapped/val")
        shutil.copytree(raw / "val", tmp_path / "swapped/train")
        result = distill(trained["run"], unlabeled / "1000.png", data=tmp_path / "swapped", **SETTINGS)
        assert result["trained_on_images"] == TRAIN_IMAGE_COUNT
        assert segcore.evaluate(result["run"])["trained_on_images"] == TRAIN_IMAGE_COUNT

    @pytest.mark.slow
    def test_student_inherits_fold_and_flips(self, data, raw, unlabeled):
        teacher = segcore.train(data=data, steps=1, folds=3, fold=1, augment={"flip": False}, **FAST_SETTINGS)
        images = [raw / "train/images", raw / "val/images", unlabeled / "1000.png"]
        result = distill(teacher["run"], images, **SETTINGS | {"views": None})
        assert result["trained_on_images"] == 0
        assert result["pseudo_labels"]["images"] == 1
        assert result["pseudo_labels"]["views"] == 3
        assert open_run(result["run"]).read_info().config["augment.flip"] is False


class TestResume:
    def test_interrupted_labeling_and_training_resume_exactly(self, student, trained, mixed_images, labeled_chunks):
        label_chunk = ChunkLabeler.__call__

        def interrupt_third_chunk(labeler, teacher, indexed_chunk):
            if indexed_chunk[0] == 2:
                raise KeyboardInterrupt
            return label_chunk(labeler, teacher, indexed_chunk)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ChunkLabeler, "__call__", interrupt_third_chunk)
            distill(trained["run"], mixed_images, name="resumed", **SETTINGS)
        with trigger_at_step(5):
            distill(trained["run"], mixed_images, name="resumed", **SETTINGS)
        result = distill(trained["run"], mixed_images, name="resumed", **SETTINGS)
        assert labeled_chunks == sorted(set(labeled_chunks))
        assert has_same_weights(result["run"], student["run"])

    def test_second_student_reuses_pseudo_labels(self, student, trained, mixed_images, storage, labeled_chunks):
        distill(trained["run"], mixed_images, storage=storage, seed=1, **SETTINGS)
        assert labeled_chunks == []

    def test_student_needs_only_its_storage(self, raw, unlabeled, cache, tmp_path):
        sources = [shutil.copytree(raw, tmp_path / "raw"), shutil.copytree(unlabeled, tmp_path / "unlabeled")]
        teacher = segcore.train(data=sources[0], storage="teachers", steps=1, **FAST_SETTINGS)
        distill(teacher["run"], sources[1], name="student", **SETTINGS)
        for directory in (*sources, cache, "teachers"):
            shutil.rmtree(directory)
        Path("runs").rename("moved")
        result = segcore.train(storage="moved", name="student", steps=14)
        assert segcore.evaluate(result["run"])["miou"] == pytest.approx(result["miou"])

    def test_other_images_conflict_with_stored_run(self, student, trained, unlabeled, storage):
        with pytest.raises(UserError, match="exists with another teacher, other images"):
            distill(trained["run"], unlabeled, storage=storage, name="student", **SETTINGS)

    def test_other_data_conflicts_with_stored_run(self, student, trained, mixed_images, storage, photos):
        with pytest.raises(UserError, match="exists with other labeled data"):
            distill(trained["run"], mixed_images, data=photos, storage=storage, name="student", **SETTINGS)

    def test_name_of_ordinary_run_raises_user_error(self, trained, unlabeled):
        teacher_path = Path(trained["run"])
        with pytest.raises(UserError, match="was not created by distill"):
            distill(teacher_path, unlabeled, storage=teacher_path.parent, name=teacher_path.name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"views": 4}, "views=4 is invalid"),
        ({"min_confidence": 80}, "min_confidence=80 is out of range"),
        ({"frame_step": 0}, "frame_step=0 is out of range"),
        ({"model": "mobile-unte"}, "Did you mean mobile-unet"),
        ({"stepz": 1}, "There is no setting stepz"),
    ],
)
def test_invalid_argument_raises_before_labeling(trained, unlabeled, arguments, message):
    with pytest.raises(UserError, match=message):
        distill(trained["run"], unlabeled, **arguments)
    assert not Path("runs").exists()


def test_only_held_out_images_raise_user_error(trained, raw):
    with pytest.raises(UserError, match=r"No image can be pseudo-labeled\.\nLeft out 5 images: in the val or test"):
        distill(trained["run"], raw / "val/images", **SETTINGS)


@pytest.mark.slow
def test_default_student_can_be_teacher(trained, unlabeled):
    first = distill(trained["run"], unlabeled / "1000.png", steps=1, track=False)
    second = distill(first["run"], unlabeled / "1001.png", **SETTINGS)
    assert second["comparison"]["teacher"]["model"] == "mobile-unet"
    assert len(open_run(second["run"]).read_trained_image_ids()) == TRAIN_IMAGE_COUNT + 2


@pytest.mark.slow
def test_self_training_uses_cached_features(trained, unlabeled):
    model_args = {"encoder": "test_vit", "pretrained": False, "width": 8, "zoom": 1}
    settings = SETTINGS | {"model": "auto", "model_args": model_args, "features": "frames", "steps": 2}
    assert distill(trained["run"], unlabeled / "1000.png", **settings)["model"] == "dino-unet"


def test_command_separates_paths_from_settings(trained, unlabeled, tmp_path, run_cli):
    (tmp_path / "camera=2").mkdir()
    shutil.copy(unlabeled / "1000.png", tmp_path / "camera=2")
    _, output = run_cli("distill", trained["run"], "camera=2", "--views=2", "steps=1", "track=false", *FAST_CLI_ARGS)
    assert "labeled 1 image from 2 views" in output
    assert "student minus teacher" in output
