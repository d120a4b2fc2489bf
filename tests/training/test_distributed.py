"""Tests of training on several workers, without Ray."""

import numpy as np
import pytest
import torch
from torch import nn

import segcore
from segcore.config.parsing import build_config
from segcore.labels import IGNORE_INDEX
from segcore.training.distributed import ProcessGroup
from tests.fixtures.custom_models import Linear
from tests.fixtures.samples import FAST_SETTINGS, save_image, train_without_ray, write_raw_dataset
from tests.fixtures.training import make_custom_model_settings, read_latest_weights, read_run_state, read_train_losses


def test_three_workers_match_one_device(train, tmp_path):
    """There is one shard, neither the val split nor the batch divides by three, and workers get unlabeled batches."""
    root = write_raw_dataset(tmp_path / "sparse")
    for index in range(9):
        save_image(root / f"train/masks/{index:03}.png", np.full((40, 48), IGNORE_INDEX, np.uint8))
    settings = make_custom_model_settings("Linear") | {
        "optimizer": "sgd",
        "precision": "fp32",
        "data": str(root),
        "steps": 24,
    }
    single_run = train(**settings)["run"]
    distributed_run = train_without_ray(tmp_path / "distributed", FAST_SETTINGS | settings, 3)

    torch.testing.assert_close(read_latest_weights(distributed_run), read_latest_weights(single_run))
    assert read_train_losses(distributed_run) == pytest.approx(read_train_losses(single_run), rel=1e-5)
    evaluation = segcore.evaluate(distributed_run, model=Linear, precision="fp32")
    assert read_run_state(distributed_run).best.matrix == evaluation["confusion_matrix"]


@pytest.mark.parametrize(
    ("settings", "is_synchronized"),
    [
        ({"batch_size": 8}, True),
        ({"batch_size": 16}, False),
        ({"batch_size": 16, "accumulate": 2}, True),
        ({"batch_size": 16, "sync_batchnorm": True}, True),
        ({"batch_size": 2, "sync_batchnorm": False}, False),
    ],
)
def test_batchnorm_is_synchronized_for_small_micro_batches(settings, is_synchronized):
    group = ProcessGroup()
    group.world_size = 2
    network = nn.Sequential(nn.BatchNorm2d(1))
    group.convert_sync_batchnorm(network, build_config(settings), torch.device("cuda"))
    assert isinstance(network[0], nn.SyncBatchNorm) == is_synchronized
