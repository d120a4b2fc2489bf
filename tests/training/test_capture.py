"""Tests of the captured step, on a simulated CUDA graph. ``test_gpu.py`` repeats these cases on a GPU."""

import math
import sys

import pytest
import torch

import segcore
from segcore.runtime import cuda_graph
from segcore.training import device_features, trainer
from segcore.training.capture import StepRunner, _compute_relative_difference
from segcore.training.optimizers import OptimizerContainer
from segcore.training.validation import Validator
from tests.fixtures import recorded_graph
from tests.fixtures.samples import DINO_SETTINGS, FAST_SETTINGS, has_same_weights, trigger_at_step
from tests.fixtures.training import (
    CAPTURE_FALLBACK_MESSAGE,
    OPTIMIZER_NAMES,
    TINY_DENSE_ARGS,
    assert_weights_close,
    make_custom_model_settings,
)

SHORT_RUN_SETTINGS = FAST_SETTINGS | {"steps": 6, "precision": "fp32", "settle_statistics": False}


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Enable capturing on the CPU. Each replay appends the number of its graph, from 1, to the returned list."""
    graph_numbers = []
    graph_count = 0

    def record_graph(function):
        nonlocal graph_count
        replay, output = recorded_graph.record_graph(function)
        graph_count += 1
        graph_number = graph_count

        def record_and_replay():
            graph_numbers.append(graph_number)
            replay()

        return record_and_replay, output

    monkeypatch.setattr(cuda_graph, "supports_graphs", lambda _: True)
    monkeypatch.setattr(cuda_graph, "record_graph", record_graph)
    monkeypatch.setattr(device_features, "get_available_gpu_bytes", lambda _, fraction: fraction * 1e9)
    monkeypatch.setattr(sys.modules["torch.optim.rmsprop"], "_get_capturable_supported_devices", lambda **_: ["cpu"])
    return graph_numbers


def train_without_replays(monkeypatch, **settings):
    """Train eagerly with the optimizers of a captured run, so that the weights can be compared bit for bit."""

    def create_eager_runner(*arguments, **_):
        return StepRunner(*arguments, should_capture=False, has_custom_code=False)

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "StepRunner", create_eager_runner)
        return segcore.train(**settings)


@pytest.mark.parametrize(
    "overrides",
    [
        *({"optimizer": name} for name in OPTIMIZER_NAMES),
        {"accumulate": 2},
        {"model": "dssc-unet", "model_args": {"width": 4}},
        {"model": "quick-unet", "model_args": {"width": 8, "coarse_loss": True, "instance_norm": True}},
        {"model": "sensenet-78", "model_args": TINY_DENSE_ARGS | {"growth": 4}},
        {"model": "fc-densenet-56", "model_args": TINY_DENSE_ARGS | {"growth": 4}},
        DINO_SETTINGS | {"features": "frames"},
        DINO_SETTINGS | {"features": "crops"},
        DINO_SETTINGS | {"augment": {"object_crop_share": 0.5, "rare_below": 1}, "loss": {"false_positive_area": 10}},
        make_custom_model_settings("Linear") | {"loss": "tests.fixtures.custom_models:compute_class_one_loss"},
    ],
    ids=str,
)
def test_replays_equal_eager_steps(data, replays, monkeypatch, overrides):
    settings = SHORT_RUN_SETTINGS | {"data": data} | overrides
    captured = segcore.train(**settings)
    assert replays.count(replays[-1]) == 5  # Any earlier graph is from timing the automatic plan.
    eager = train_without_replays(monkeypatch, **settings)
    assert has_same_weights(captured["run"], eager["run"])


@pytest.mark.parametrize("optimizer", OPTIMIZER_NAMES)
def test_tensor_learning_rate_follows_schedule(data, optimizer):
    settings = SHORT_RUN_SETTINGS | make_custom_model_settings("Deep") | {"data": data, "optimizer": optimizer}
    captured = segcore.train(**settings)
    eager = segcore.train(cuda_graph=False, **settings)
    assert_weights_close(captured["run"], eager["run"], atol=1e-4)


def test_each_crop_size_has_one_graph(data, replays):
    segcore.train(data=data, **SHORT_RUN_SETTINGS | {"crop": 96, "steps": 10})
    assert replays == [1] * 6 + [2] * 2


def test_resumed_run_equals_uninterrupted_run(data):
    settings = SHORT_RUN_SETTINGS | {"data": data, "steps": 10}
    with trigger_at_step(4):
        segcore.train(name="resumed", **settings)
    resumed = segcore.train(name="resumed", **settings)
    uninterrupted = segcore.train(**settings)
    assert has_same_weights(resumed["run"], uninterrupted["run"])


@pytest.mark.parametrize(
    ("class_name", "expected_reason"),
    [
        ("ReadsValue", "not permitted when stream is capturing"),
        ("CountsCalls", "CountsCalls.call_count"),
        ("UsesHostRng", "Python's random generator"),
    ],
)
def test_uncapturable_model_loses_no_step(data, monkeypatch, capsys, class_name, expected_reason):
    settings = SHORT_RUN_SETTINGS | make_custom_model_settings(class_name) | {"data": data}
    result = segcore.train(**settings)
    (message,) = [line for line in capsys.readouterr().err.splitlines() if CAPTURE_FALLBACK_MESSAGE in line]
    assert expected_reason in message
    eager = train_without_replays(monkeypatch, **settings)
    assert_weights_close(result["run"], eager["run"], atol=1e-7)


def test_graph_with_different_loss_is_rejected(data, replays, capsys):
    segcore.train(data=data, **SHORT_RUN_SETTINGS | make_custom_model_settings("HidesCounter"))
    assert "the graph's loss is" in capsys.readouterr().err
    assert len(replays) == 1


def test_graph_with_different_update_is_rejected_and_undone(data, monkeypatch, capsys):
    expected = train_without_replays(monkeypatch, data=data, **SHORT_RUN_SETTINGS)
    record_graph = cuda_graph.record_graph

    def record_without_optimizers(function):
        with monkeypatch.context() as patch:
            patch.setattr(OptimizerContainer, "step", lambda _: None)
            return record_graph(function)

    monkeypatch.setattr(cuda_graph, "record_graph", record_without_optimizers)
    result = segcore.train(data=data, **SHORT_RUN_SETTINGS)
    assert "update of the parameters differs by 100%" in capsys.readouterr().err
    assert has_same_weights(result["run"], expected["run"])


def test_divergence_is_not_reported_as_capture_failure(data, capsys):
    with pytest.raises(segcore.Failure, match="NaN"):
        segcore.train(data=data, **SHORT_RUN_SETTINGS | {"optimizer": "sgd", "lr": 1e30})
    assert CAPTURE_FALLBACK_MESSAGE not in capsys.readouterr().err


def test_validation_out_of_memory_releases_graph(data, replays, monkeypatch):
    validate = Validator.validate
    errors = [torch.OutOfMemoryError()]

    def raise_once_then_validate(self, step):
        if errors:
            raise errors.pop()
        return validate(self, step)

    monkeypatch.setattr(Validator, "validate", raise_once_then_validate)
    result = segcore.train(data=data, validate_every=3, **SHORT_RUN_SETTINGS)
    assert result["steps"] == 6
    assert replays == [1, 1, 2, 2]


def test_node_cache_is_used_when_features_exceed_gpu_memory(data, cache):
    settings = SHORT_RUN_SETTINGS | DINO_SETTINGS | {"data": data, "features": "frames", "optimizer": "sgd"}
    in_gpu_memory = segcore.train(**settings)
    assert not list(cache.glob("features/*.npy"))
    in_node_cache = segcore.train(gpus=1e-6, **settings)
    assert len(list(cache.glob("features/*.npy"))) == 12
    assert_weights_close(in_node_cache["run"], in_gpu_memory["run"], atol=1e-4)


def test_single_nan_in_replay_makes_difference_nan():
    replayed = torch.ones(100_000)
    before = {replayed: torch.zeros_like(replayed)}
    expected = {replayed: replayed.clone()}
    replayed[0] = torch.nan
    assert math.isnan(_compute_relative_difference([replayed], before, expected))
