"""Tests that require a GPU. They need no Ray, MLflow or boto3, and `make gpu` runs them."""

import subprocess
import sys

import pytest
import torch

import segcore
from segcore.training import compilation
from segcore.training.trainer import Trainer
from tests.fixtures.samples import FAST_SETTINGS, TINY_VIT_ARGS, train_without_ray, trigger_at_step, write_raw_dataset
from tests.fixtures.training import (
    CAPTURE_FALLBACK_MESSAGE,
    make_custom_model_settings,
    read_latest_weights,
    read_train_losses,
)

pytestmark = pytest.mark.gpu

GPU_SETTINGS = FAST_SETTINGS | {"device": "cuda", "steps": 120, "lr": 1e-2}


@pytest.fixture
def replays(monkeypatch):
    """A list to which each replay of a CUDA graph appends the ID of that graph."""
    graph_ids = []
    replay = torch.cuda.CUDAGraph.replay

    def record_and_replay(graph):
        graph_ids.append(id(graph))
        return replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", record_and_replay)
    return graph_ids


def assert_losses_close(actual, expected, tolerance):
    assert read_train_losses(actual["run"]) == pytest.approx(read_train_losses(expected["run"]), rel=tolerance)


@pytest.mark.parametrize(
    "overrides", [{}, {"precision": "fp16"}, {"precision": "fp32"}, {"compile": True}, {"accumulate": 2}]
)
def test_gpu_run_converges_and_has_same_score_on_cpu(data, replays, overrides):
    result = segcore.train(data=data, **GPU_SETTINGS | overrides)
    assert len(replays) > 100
    assert result["miou"] > 0.8
    assert segcore.evaluate(result["run"], device="cpu")["miou"] == pytest.approx(result["miou"], abs=0.01)
    assert segcore.evaluate(result["run"], device="cuda", tile=32, flip=True)["miou"] > 0.7


@pytest.mark.parametrize(
    "overrides",
    [
        *({"model": name, "model_args": {}} for name in ("dssc-unet-k4", "unet", "quick-unet")),
        {"model": "quick-unet", "model_args": {"instance_norm": True, "coarse_loss": True}},
        {"model": "sensenet-78", "model_args": {}, "optimizer": "rmsprop", "lr": 1e-4},
        {"model": "fc-densenet-56", "model_args": {}},
        {"model": "fc-densenet-56", "model_args": {}, "save_memory": True},
        *({"optimizer": name} for name in ("adam", "adamw", "rmsprop", "sgd")),
        *({"optimizer": name, "precision": "fp16", "accumulate": 2} for name in ("muon", "rmsprop", "sgd")),
        *({"model": "dino-unet", "model_args": TINY_VIT_ARGS, "features": name} for name in ("frames", "crops")),
        {"model": "dino-unet", "model_args": TINY_VIT_ARGS, "encoder_lr": 1e-4},
        {"model": "mobile-unet", "model_args": {"pretrained": False}, "encoder_lr": 1e-4},
        make_custom_model_settings("Linear") | {"loss": "tests.fixtures.custom_models:compute_class_one_loss"},
    ],
    ids=str,
)
def test_captured_run_matches_eager_run(data, replays, capsys, overrides):
    """The run has two crop sizes and a changing learning rate."""
    settings = GPU_SETTINGS | {"data": data, "steps": 30, "crop": 96, "lr": 1e-3, "validate_every": 20} | overrides
    captured = segcore.train(**settings)
    assert CAPTURE_FALLBACK_MESSAGE not in capsys.readouterr().err
    assert len(replays) >= 15
    eager = segcore.train(cuda_graph=False, **settings)
    assert_losses_close(captured, eager, tolerance=0.02)


@pytest.mark.parametrize(
    "class_name", ["ReadsValue", "CountsCalls", "UsesHostRng", "HidesCounter", "SynchronizesDevice"]
)
def test_uncapturable_model_continues_eagerly(data, replays, capsys, class_name):
    settings = GPU_SETTINGS | make_custom_model_settings(class_name) | {"data": data, "lr": 0.05}
    assert segcore.train(**settings)["miou"] > 0.8
    assert capsys.readouterr().err.count(CAPTURE_FALLBACK_MESSAGE) == 1
    assert len(replays) <= 1

    # The failed capture must not prevent a later run in this process from capturing.
    segcore.train(data=data, **GPU_SETTINGS | {"steps": 20})
    assert len(replays) > 10


def test_resumed_captured_run_matches_uninterrupted_run(data):
    settings = GPU_SETTINGS | {"data": data, "steps": 40, "optimizer": "rmsprop", "lr": 1e-3, "precision": "fp32"}
    with trigger_at_step(15):
        segcore.train(name="resumed", **settings)
    resumed = segcore.train(name="resumed", **settings)
    uninterrupted = segcore.train(**settings)
    assert_losses_close(resumed, uninterrupted, tolerance=0.01)


def test_captured_run_detects_divergence(data):
    with pytest.raises(segcore.Failure, match="NaN"):
        segcore.train(data=data, **GPU_SETTINGS | {"optimizer": "sgd", "lr": 1e30})


def test_node_cache_features_match_gpu_memory_features(data, replays, cache):
    settings = GPU_SETTINGS | {"data": data, "model": "dino-unet", "model_args": TINY_VIT_ARGS, "steps": 30, "lr": 1e-3}
    in_gpu_memory = segcore.train(features="frames", **settings)
    assert not list(cache.glob("features/*.npy"))
    in_node_cache = segcore.train(features="frames", gpus=1e-9, **settings)
    assert len(list(cache.glob("features/*.npy"))) == 12
    assert len(replays) == 2 * 29
    assert_losses_close(in_node_cache, in_gpu_memory, tolerance=0.02)


def test_automatic_compilation_is_captured_and_cached(data, replays, monkeypatch, capsys):
    from torch._dynamo.utils import counters

    monkeypatch.setattr(compilation, "should_compile", lambda _, eager_seconds: eager_seconds > 0)
    for seed in range(2):
        counters.clear()
        result = segcore.train(data=data, seed=seed, **GPU_SETTINGS | {"lr": 1e-2 * (1 + seed)})
        assert result["miou"] > 0.8
    assert counters["inductor"]["fxgraph_cache_hit"]
    assert not counters["inductor"]["fxgraph_cache_miss"]
    assert capsys.readouterr().err.count("Compiling the model") == 2
    assert len(replays) == 2 * 118


def test_evaluate_reproduces_validation_score(data):
    result = segcore.train(data=data, **GPU_SETTINGS)
    assert segcore.evaluate(result["run"])["miou"] == pytest.approx(result["miou"], abs=1e-3)


def test_student_learns_from_labels_computed_on_gpu(data, tmp_path):
    images = write_raw_dataset(tmp_path / "new", {"train": 24}, first_seed=1000) / "train/images"
    teacher = segcore.train(data=data, **GPU_SETTINGS)
    student = segcore.distill(teacher["run"], images, views=6, **GPU_SETTINGS)
    assert student["pseudo_labels"]["images"] == 24
    assert student["miou"] > 0.8


@pytest.mark.parametrize("model", ["dssc-unet", "sensenet-78", "fc-densenet-56"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_step_does_not_synchronize_with_gpu(data, monkeypatch, model, precision):
    train_step = Trainer.train_step

    def train_step_with_sync_check(self, batch):
        # These steps neither capture a graph nor log the loss.
        torch.cuda.set_sync_debug_mode("error" if 21 <= self.step < 28 else "default")
        try:
            train_step(self, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "train_step", train_step_with_sync_check)
    overrides = {"model": model, "model_args": {}, "steps": 30, "precision": precision, "crop": 64}
    assert segcore.train(data=data, **GPU_SETTINGS | overrides)["steps"] == 30


def test_run_resumes_across_gpu_and_cpu(data):
    for device, stop_step in (("cuda", 40), ("cpu", 80)):
        with trigger_at_step(stop_step):
            segcore.train(data=data, name="moved", **GPU_SETTINGS | {"device": device})
    assert segcore.train(data=data, name="moved", **GPU_SETTINGS)["miou"] > 0.8


def test_indexed_device_works_before_cuda_is_initialized(data):
    settings = GPU_SETTINGS | {"data": data, "steps": 2, "device": f"cuda:{torch.cuda.device_count() - 1}"}
    subprocess.run([sys.executable, "-c", f"import segcore; segcore.train(**{settings})"], check=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL requires two GPUs")
@pytest.mark.parametrize("launcher", ["processes", "ray"])
def test_two_gpus_with_sync_batchnorm_match_one_gpu(data, tmp_path, monkeypatch, launcher):
    """The tolerance is relative to the update, because one that is relative to the weights would hide a difference."""
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    settings = GPU_SETTINGS | {
        "data": data,
        "model": "dssc-unet-small",
        "steps": 4,
        "precision": "fp32",
        "optimizer": "sgd",
    }

    def train_and_read_kernels(name, worker_count, **overrides):
        if launcher == "ray":
            pytest.importorskip("ray")
            run = segcore.train(name=name, workers=worker_count, on_ray=True, **settings | overrides)["run"]
        else:
            run = train_without_ray(tmp_path / name, settings | overrides, worker_count)
        weights = read_latest_weights(run)
        return torch.cat([weights[key].flatten() for key in sorted(weights) if weights[key].ndim == 4])

    initial = train_and_read_kernels("initial", 1, lr=1e-30)
    single_gpu = train_and_read_kernels("single-gpu", 1)
    synchronized = train_and_read_kernels("synchronized", 2, sync_batchnorm=True)
    unsynchronized = train_and_read_kernels("unsynchronized", 2, sync_batchnorm=False)
    tolerance = 0.02 * (single_gpu - initial).norm()
    assert (synchronized - single_gpu).norm() < tolerance
    assert (unsynchronized - single_gpu).norm() > tolerance
