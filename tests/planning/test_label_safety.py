"""No automatic choice of flips, rotations or downscaling destroys a label."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import segcore
from segcore import UserError
from segcore.planning.hardware import Hardware
from segcore.planning.planner import Planner
from segcore.storage import parse_storage_path
from tests.fixtures.samples import FAST_SETTINGS, TINY_VIT_ARGS, make_image_from_mask, save_image

NO_FLIP_MESSAGE = "trained with augment.flip=false"


def plan_job(data, **settings):
    """Plan a job for a machine without a GPU. The default model gets a tiny encoder without weights."""
    if "model" not in settings:
        settings = {f"model_args.{name}": value for name, value in TINY_VIT_ARGS.items()} | settings
    planner = Planner(hardware=lambda _: Hardware(has_gpu=False))
    return planner.plan_job({"data": data} | settings, parse_storage_path("run"))


def write_masks(masks, class_names=None):
    for index, mask in enumerate(masks):
        save_image(Path(f"data/images/{index}.png"), make_image_from_mask(mask, index))
        save_image(Path(f"data/masks/{index}.png"), mask)
    if class_names:
        Path("data/classes.txt").write_text("\n".join(class_names))
    return "data"


def draw_face(seed):
    """Return a mask of a face (class 1), in which class 2 is always the eye to the left of class 3."""
    mask = np.zeros((96, 96), np.uint8)
    mask[20:80, 24:72] = 1
    mask[36:44, 35:45] = 2
    mask[36:44, 51:61] = 3
    x_offset, y_offset = np.random.default_rng(seed).integers(-4, 5, 2)
    return np.roll(mask, (y_offset, x_offset), axis=(0, 1))


def draw_fields(seed):
    """Return a mask in which class 2 occurs only for the first five seeds, and by chance always at the left."""
    mask = np.zeros((64, 64), np.uint8)
    top, left = np.random.default_rng(seed).integers(0, 50, 2)
    mask[top : top + 14, left : left + 14] = 1
    mask[25:39, :10] = 2 if seed < 5 else 0
    return mask


@pytest.mark.parametrize("settings", [{}, {"model": "quick-unet"}])
def test_left_and_right_classes_disable_flips(settings):
    job = plan_job(write_masks(map(draw_face, range(16))), **settings)
    assert not job.config.augment.flip
    assert not job.config.augment.turn
    assert "augment.flip=false: class 2 is always left of class 3" in [*job.info.plan, *job.info.notes]


def test_left_and_right_class_names_disable_flips_with_few_images():
    data = write_masks(map(draw_face, range(4)), ["background", "skin", "eye_R", "eye_L"])
    assert not plan_job(data, model="quick-unet").config.augment.flip


def test_explicit_flip_is_kept_with_note():
    job = plan_job(write_masks(map(draw_face, range(16))), **{"model": "quick-unet", "augment.flip": True})
    assert job.config.augment.flip
    assert "without swapping their labels" in job.info.notes[0]


def test_chance_asymmetry_keeps_flips_and_rotations():
    augment = plan_job(write_masks(map(draw_fields, range(23)))).config.augment
    assert augment.flip
    assert augment.flip_vertical
    assert augment.turn


def test_disabling_vertical_flips_disables_rotations():
    job = plan_job(write_masks(map(draw_fields, range(23))), **{"augment.flip_vertical": False})
    assert not job.config.augment.turn


@pytest.mark.parametrize(("object_size", "expected_shrink"), [(0, 2), (2, 1)])
def test_one_small_object_prevents_downscaling(object_size, expected_shrink):
    masks = np.zeros((3, 720, 720), np.uint8)
    for index, mask in enumerate(masks):
        mask[100 : 400 + 50 * index, 100:400] = 1
    masks[1, 600 : 600 + object_size, 600 : 600 + object_size] = 1
    assert plan_job(write_masks(masks)).config.shrink == expected_shrink


def test_shards_without_statistics_get_same_plan(cache):
    segcore.prepare(write_masks(map(draw_face, range(16))), "shards")
    expected = plan_job("shards").info.plan
    manifest = json.loads(Path("shards/manifest.json").read_text())
    for split in manifest["splits"].values():
        for shard in split["shards"]:
            del shard["statistics"]
    Path("shards/manifest.json").write_text(json.dumps(manifest))
    assert plan_job("shards").info.plan == expected
    assert list(cache.glob("sample-statistics/*"))


@pytest.fixture(scope="module")
def run_without_flips(data, tmp_path_factory):
    storage = tmp_path_factory.mktemp("runs")
    return segcore.train(data=data, storage=storage, steps=1, augment={"flip": False}, **FAST_SETTINGS)["run"]


def test_evaluate_rejects_flip_for_run_without_flips(run_without_flips):
    with pytest.raises(UserError, match=NO_FLIP_MESSAGE):
        segcore.evaluate(run_without_flips, flip=True)


def test_predict_rejects_flip_for_run_without_flips(run_without_flips, raw):
    with pytest.raises(UserError, match=NO_FLIP_MESSAGE):
        segcore.predict(run_without_flips, raw / "val/images", "out", flip=True)


def test_loaded_model_rejects_flip_for_run_without_flips(run_without_flips):
    with pytest.raises(UserError, match=NO_FLIP_MESSAGE):
        segcore.load(run_without_flips).predict(Image.new("RGB", (32, 32)), flip=True)
