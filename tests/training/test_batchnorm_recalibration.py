"""Tests of recomputing BatchNorm's running statistics without dropout."""

import pytest
import torch
from torch import nn

import segcore
from segcore.training.batchnorm_recalibration import has_batchnorm_after_dropout, recalibrate_batchnorm
from tests.fixtures.samples import has_same_weights

DENSE_SETTINGS = {"model": "sensenet-78", "model_args": {"growth": 2, "blocks": 1, "layers": 1}}


@pytest.fixture
def network():
    return nn.Sequential(nn.Dropout(0.5), nn.BatchNorm2d(2))


@pytest.fixture
def batches():
    torch.manual_seed(0)
    return 3 + torch.randn(8, 4, 2, 16, 16)


@pytest.fixture(scope="module")
def recalibrated_run(train, tmp_path_factory):
    return train(storage=tmp_path_factory.mktemp("runs"), **DENSE_SETTINGS)["run"]


def test_only_batchnorm_after_dropout_needs_recalibration(network):
    assert has_batchnorm_after_dropout(network)
    assert not has_batchnorm_after_dropout(network[::-1])


def test_recalibrated_statistics_normalize_inference_inputs(network, batches):
    assert recalibrate_batchnorm(network, batches, lambda: False)
    output = network.eval()(batches.flatten(0, 1)).detach()
    assert output.mean() == pytest.approx(0, abs=0.01)
    assert output.std() == pytest.approx(1, abs=0.01)


def test_recalibration_restores_training_mode_and_momentum(network, batches):
    recalibrate_batchnorm(network, batches, lambda: False)
    assert network[0].training
    assert network[1].momentum == 0.1


def test_interrupted_recalibration_restores_statistics(network, batches):
    stop_flags = iter([False, False, True])
    assert not recalibrate_batchnorm(network, batches, lambda: next(stop_flags))
    assert not network[1].running_mean.any()
    assert network[1].momentum == 0.1


def test_recalibration_changes_statistics_but_not_parameters(train, recalibrated_run):
    baseline_run = train(settle_statistics=False, **DENSE_SETTINGS)["run"]
    recalibrated = segcore.load(recalibrated_run, weights="latest").segmenter.network
    baseline = segcore.load(baseline_run, weights="latest").segmenter.network
    assert all(map(torch.equal, recalibrated.parameters(), baseline.parameters()))
    assert recalibrated.head[0].running_var.sum() != baseline.head[0].running_var.sum()


def test_resumed_run_with_recalibration_equals_uninterrupted_run(train, train_until, recalibrated_run):
    train_until(12, name="resumed", **DENSE_SETTINGS)
    resumed = train(name="resumed", **DENSE_SETTINGS)
    assert has_same_weights(resumed["run"], recalibrated_run)
