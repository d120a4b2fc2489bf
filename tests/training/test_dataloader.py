"""Tests of batches with object crops."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import segcore
from segcore.data.dataset import Dataset
from segcore.planning.planner import Planner
from segcore.storage import parse_storage_path
from segcore.training.dataloader import BatchLoader
from segcore.training.distributed import ProcessGroup
from tests.fixtures.samples import DINO_SETTINGS, has_same_weights, make_image_from_mask, save_image, trigger_at_step

BATCH_SIZE = 256


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """A prepared dataset in which one image in five has a defect of 3×3 pixels."""
    root = tmp_path_factory.mktemp("parts")
    for index in range(15):
        mask = np.zeros((64, 96), np.uint8)
        mask[4 * index : 4 * index + 3, 6 * index : 6 * index + 3] = index % 5 == 0
        split = "train" if index < 10 else "val"
        save_image(root / f"raw/{split}/images/{index}.png", make_image_from_mask(mask, index))
        save_image(root / f"raw/{split}/masks/{index}.png", mask)
    segcore.prepare(root / "raw", root / "shards")
    return root / "shards"


@pytest.fixture
def job(parts):
    settings = {"data": str(parts), "model": "quick-unet", "crop": 16, "batch_size": BATCH_SIZE}
    return Planner().plan_job(settings, parse_storage_path("run"))


def build_masks(job, object_crop_share, rank=0, world_size=1):
    """Return the masks of one worker's first batch."""
    augment = job.config.augment.model_copy(update={"object_crop_share": object_crop_share})
    job = replace(job, config=job.config.model_copy(update={"augment": augment}))
    group = ProcessGroup()
    group.rank = rank
    group.world_size = world_size
    loader = BatchLoader(Dataset(job.data_path, job.manifest), job.schedule, job.spec.mean, group, torch.device("cpu"))
    return loader.build_batch(step=0).masks


@pytest.mark.parametrize("object_crop_share", [0, 0.5, 1])
def test_object_crop_share_is_fraction_of_crops_with_object(job, object_crop_share):
    has_object = (build_masks(job, object_crop_share) == 1).flatten(1).any(dim=1)
    assert has_object.float().mean().item() == pytest.approx(object_crop_share, abs=0.1)


def test_object_crops_do_not_depend_on_world_size(job):
    assert torch.equal(build_masks(job, 0.5, rank=1, world_size=2), build_masks(job, 0.5)[1::2])


def test_resumed_run_on_rare_objects_equals_uninterrupted_run(parts):
    settings = DINO_SETTINGS | {"data": parts, "steps": 4, "validate_every": 4, "features": "frames"}
    with trigger_at_step(2):
        segcore.train(name="resumed", **settings)
    resumed = segcore.train(name="resumed")
    uninterrupted = segcore.train(name="uninterrupted", **settings)
    assert any(line.startswith("augment.object_crop_share=0.5") for line in resumed["plan"])
    assert has_same_weights(resumed["run"], uninterrupted["run"])
