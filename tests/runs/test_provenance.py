"""Tests that a run finds its data by content, and that scores report images that were trained on."""

import json
import random
import shutil
from pathlib import Path

import pytest
from PIL import Image

import segcore
from segcore import Failure, UserError
from tests.fixtures.samples import (
    FAST_SETTINGS,
    has_same_weights,
    make_block_mask,
    save_image,
    trigger_at_step,
    write_raw_dataset,
)

SHORT_RUN_SETTINGS = FAST_SETTINGS | {"steps": 8, "validate_every": 8}
CLASS_TABLE = "name,value\na,0\nb,1\nc,2"


def rearrange_dataset(source, rng):
    """Return the path of a copy of ``source`` that has the same content in a randomly chosen form."""
    destination = Path(f"data-{rng.random()}")
    method = rng.choice(["copy", "rename", "subdirectories", "reencode", "zip", "gztar"])
    if method in ("zip", "gztar"):
        return shutil.make_archive(destination, method, source.parent, source.name)
    suffix = ".bmp" if method == "reencode" else ".png"
    for image_path in sorted(source.glob("images/*")):
        directory = destination / rng.choice("abc") if method == "subdirectories" else destination
        stem = f"{rng.random():.9f}" if method == "rename" else image_path.stem
        for role in ("images", "masks"):
            save_image(directory / role / f"{stem}{suffix}", Image.open(source / role / image_path.name))
    return destination


def relocate_storage(storage, cache, rng):
    """Copy or move ``storage``, delete the cache with a probability of 0.5, and return the new storage path."""
    destination = Path(f"elsewhere {rng.random()}/runs")
    destination.parent.mkdir()
    rng.choice([shutil.copytree, shutil.move])(storage, destination)
    if rng.random() < 0.5:
        shutil.rmtree(cache)
    return destination


@pytest.mark.parametrize("seed", range(3))
def test_relocating_data_and_storage_does_not_change_results(photos, cache, seed):
    rng = random.Random(seed)
    storage = Path("first")
    expected = segcore.train(data=photos, **SHORT_RUN_SETTINGS)
    with trigger_at_step(3):
        segcore.train(data=rearrange_dataset(photos, rng), storage=storage, name="a", **SHORT_RUN_SETTINGS)
    storage = relocate_storage(storage, cache, rng)
    resumed = segcore.train(data=rearrange_dataset(photos, rng), storage=storage, name="a")
    assert has_same_weights(resumed["run"], expected["run"])

    for should_pass_data in (True, False, True, True):
        storage = relocate_storage(storage, cache, rng)
        data = rearrange_dataset(photos, rng)
        result = segcore.evaluate(storage / "a", data=data if should_pass_data else None)
        assert result["confusion_matrix"] == expected["confusion_matrix"]
        assert result["trained_on_images"] == 0


def test_leaked_val_image_is_reported_with_every_score(tmp_path, capsys):
    source = write_raw_dataset(tmp_path / "leaky")
    for role in ("images", "masks"):
        shutil.copy(source / f"train/{role}/003.png", source / f"val/{role}/000.png")
    segcore.prepare(source, "shards")
    capsys.readouterr()
    result = segcore.train(data="shards", **SHORT_RUN_SETTINGS)
    assert result["trained_on_images"] == 1
    assert "1 of these 5 images were trained on" in capsys.readouterr().err
    assert json.loads(Path(result["run"], "artifacts/scores.json").read_text())["trained_on_images"] == 1
    assert segcore.evaluate(result["run"])["trained_on_images"] == 1
    assert segcore.evaluate(result["run"], split="all")["trained_on_images"] == 13


def test_checkpoint_file_records_training_images_of_init_run(raw, tmp_path):
    parent = segcore.train(data=raw, **SHORT_RUN_SETTINGS)["run"]
    other_data = write_raw_dataset(tmp_path / "other", {"val": 3})  # The parent trained on these three images.
    write_raw_dataset(other_data, {"train": 6}, first_seed=100)
    child = segcore.train(data=other_data, init=parent, **SHORT_RUN_SETTINGS)
    assert child["trained_on_images"] == 3
    shutil.copy(next(Path(child["run"]).glob("checkpoints/best-*")), "standalone.safetensors")
    shutil.rmtree("runs")
    assert segcore.evaluate("standalone.safetensors", data=other_data)["trained_on_images"] == 3


# The run was trained on the seeds 0 to 11.
@pytest.mark.parametrize(("image_count", "first_seed", "expected"), [(10, 100, 10), (1, 100, 1), (20, 9, 17)])
def test_data_without_splits_is_scored_on_all_unseen_images(trained, tmp_path, image_count, first_seed, expected):
    data = write_raw_dataset(tmp_path / "new", {"a": image_count}, first_seed=first_seed)
    result = segcore.evaluate(trained["run"], data=data)
    assert result["images"] == expected
    assert result["trained_on_images"] == 0
    if expected == image_count:
        assert result["split"] == "all"


def test_scoring_only_training_images_warns(trained, raw):
    result = segcore.evaluate(trained["run"], data=shutil.make_archive("train", "zip", raw / "train"))
    assert result["images"] == 12
    assert result["trained_on_images"] == 12
    assert "inflates the scores" in result["notes"][0]


@pytest.fixture
def run_without_cache(photos, cache, tmp_path, monkeypatch):
    """The result of a run on relative paths, after which the cache is deleted and the working directory changes."""
    Path("names.csv").write_text(CLASS_TABLE)
    result = segcore.train(data="photos", classes="names.csv", **SHORT_RUN_SETTINGS)
    monkeypatch.chdir(tmp_path.parent)
    shutil.rmtree(cache)
    return result


def test_raw_data_is_prepared_again_after_cache_deletion(run_without_cache):
    assert segcore.evaluate(run_without_cache["run"])["miou"] == run_without_cache["miou"]


def test_changed_raw_data_is_reported(run_without_cache, photos):
    save_image(photos / "masks/000.png", make_block_mask(77))
    result = segcore.evaluate(run_without_cache["run"])
    assert result["data_changed"]
    assert result["trained_on_images"] == 0


def test_deleted_raw_data_is_reported(run_without_cache, photos):
    shutil.rmtree(photos)
    with pytest.raises(UserError, match="was not found at"):
        segcore.evaluate(run_without_cache["run"])


def test_moved_data_keeps_its_class_table(photos):
    Path("names.csv").write_text(CLASS_TABLE)
    with trigger_at_step(3):
        segcore.train(data="photos", classes="names.csv", name="a", **SHORT_RUN_SETTINGS)
    result = segcore.train(data=shutil.move("photos", "moved"), name="a")
    assert list(result["per_class_iou"]) == ["a", "b", "c"]


def test_data_is_found_after_moving_project(photos, cache):
    result = segcore.train(data="photos", name="a", **SHORT_RUN_SETTINGS)
    Path("moved").mkdir()
    for name in ("photos", "runs"):
        shutil.move(name, "moved")
    shutil.rmtree(cache)
    assert segcore.evaluate("moved/runs/a")["miou"] == result["miou"]


def test_run_saves_checkpoint_if_data_is_replaced_during_training(raw, photos):
    segcore.prepare(raw, "shards")
    settings = FAST_SETTINGS | {"steps": 24, "validate_every": 24, "cache_gb": 0}
    with (
        trigger_at_step(5, lambda: segcore.prepare(photos, "shards", overwrite=True)),
        pytest.raises(Failure, match=r"was replaced while it was in use.*saved at step") as error,
    ):
        segcore.train(data="shards", name="a", **settings)
    assert "--overwrite" not in str(error.value)
    resumed = segcore.train(data=raw, name="a", **settings)
    expected = segcore.train(data=raw, name="b", **settings)
    assert has_same_weights(resumed["run"], expected["run"])
