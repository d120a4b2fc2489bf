"""Tests of ``torch.compile`` on a CPU. ``test_gpu.py`` tests it with Inductor on a GPU."""

import pytest
import torch

import segcore
from segcore.training import compilation
from tests.fixtures.samples import FAST_SETTINGS, has_same_weights, train_without_ray
from tests.fixtures.training import (
    CPU,
    TINY_DENSE_ARGS,
    TINY_MODEL_ARGS,
    assert_weights_close,
    create_trainer,
    make_custom_model_settings,
)

TWO_STEP_SETTINGS = FAST_SETTINGS | {"steps": 2, "optimizer": "sgd", "precision": "fp32", "settle_statistics": False}


def assert_compiled_run_matches_eager_run(monkeypatch, **overrides):
    monkeypatch.setattr(compilation, "BACKEND", "aot_eager")
    compiled = segcore.train(compile=True, **TWO_STEP_SETTINGS | overrides)
    eager = segcore.train(compile=False, **TWO_STEP_SETTINGS | overrides)
    assert_weights_close(compiled["run"], eager["run"])


def force_automatic_compilation(monkeypatch, backend, decision_step):
    monkeypatch.setattr(compilation, "BACKEND", backend)
    monkeypatch.setattr(compilation, "should_compile", lambda *_: True)
    monkeypatch.setattr(compilation, "DECISION_STEP", decision_step)


@pytest.mark.parametrize(
    ("model", "save_memory"),
    [*((model, False) for model in TINY_MODEL_ARGS), ("sensenet-78", True), ("fc-densenet-56", True)],
)
def test_compiled_run_matches_eager_run(data, monkeypatch, model, save_memory):
    assert_compiled_run_matches_eager_run(
        monkeypatch, data=data, model=model, model_args=TINY_MODEL_ARGS[model], save_memory=save_memory
    )


@pytest.mark.slow
def test_compiled_smp_model_matches_eager_run(data, monkeypatch):
    assert_compiled_run_matches_eager_run(
        monkeypatch, data=data, model="smp/unet/resnet18", model_args={"pretrained": False}, crop=64
    )


@pytest.mark.slow
def test_compiled_workers_match_eager_workers(data, tmp_path):
    model = "sensenet-78"
    settings = TWO_STEP_SETTINGS | {"data": data, "model": model, "model_args": TINY_MODEL_ARGS[model], "accumulate": 2}
    compiled_run = train_without_ray(tmp_path / "compiled", settings | {"compile": True}, 2)
    eager_run = train_without_ray(tmp_path / "eager", settings | {"compile": False}, 2)
    assert_weights_close(compiled_run, eager_run)


@pytest.mark.slow
def test_every_run_in_a_process_is_compiled(data, monkeypatch):
    """Ten runs exceed PyTorch's limit of eight compilations of one function."""
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(compilation, "BACKEND", record_graph)
    for run_count in range(1, 11):
        overrides = make_custom_model_settings("Linear") | {"crop": 8 * run_count, "steps": 1}
        segcore.train(data=data, compile=True, **TWO_STEP_SETTINGS | overrides)
        assert len(graphs) == run_count


@pytest.fixture(params=["forward", "backward"])
def failing_backend(request):
    """A backend that fails as it does without Python's headers, when it compiles the forward or the backward pass."""
    from torch._dynamo.backends.common import aot_autograd

    def raise_missing_header(*_):
        raise FileNotFoundError("Python.h")

    if request.param == "forward":
        return raise_missing_header
    return aot_autograd(fw_compiler=lambda graph, _: graph.forward, bw_compiler=raise_missing_header)


def test_failed_automatic_compilation_falls_back_to_eager(data, monkeypatch, capsys, failing_backend):
    force_automatic_compilation(monkeypatch, failing_backend, decision_step=1)
    settings = TWO_STEP_SETTINGS | {"data": data, "model": "sensenet-78", "model_args": TINY_DENSE_ARGS}
    automatic = segcore.train(**settings)
    eager = segcore.train(compile=False, **settings)
    assert has_same_weights(automatic["run"], eager["run"])
    assert capsys.readouterr().err.count("Continuing without compilation") == 1


def test_failed_explicit_compilation_raises(data, monkeypatch, failing_backend):
    force_automatic_compilation(monkeypatch, failing_backend, decision_step=1)
    with pytest.raises(Exception, match=r"Python\.h"):
        segcore.train(data=data, compile=True, **TWO_STEP_SETTINGS | make_custom_model_settings("Linear"))


@pytest.mark.parametrize(
    ("step_count", "expected"), [(2000, [False, False]), (40_000, [True, False]), (100_000, [True, True])]
)
def test_compilation_is_decided_for_each_crop_size(data, step_count, expected):
    break_even_step_count = 20_000
    decisions = []
    with create_trainer(data, CPU, steps=step_count, crop=96) as trainer:
        compile_seconds = compilation.estimate_compile_seconds(trainer.segmenter.network)
        step_seconds = compile_seconds / compilation.EXPECTED_TIME_SAVING_FRACTION / break_even_step_count
        for first_step in (0, round(0.7 * step_count)):
            for step in range(first_step, first_step + compilation.DECISION_STEP + 1):
                trainer.compiler.update(step, [step_seconds])
            decisions.append(trainer.compiler.is_enabled)
    assert decisions == expected


def test_out_of_memory_during_compilation_is_not_reported_as_compilation_failure(data, monkeypatch, capsys):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    force_automatic_compilation(monkeypatch, raise_out_of_memory, decision_step=0)
    with pytest.raises(segcore.UserError, match="Out of memory"):
        segcore.train(data=data, **TWO_STEP_SETTINGS | make_custom_model_settings("Linear"))
    assert "torch.compile failed" not in capsys.readouterr().err
