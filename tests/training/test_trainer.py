"""Tests of complete training runs."""

from pathlib import Path

import pytest
import torch

from segcore.errors import DivergenceError
from segcore.inference.loading import read_weights
from tests.fixtures.custom_models import Linear, ReturnsNan
from tests.fixtures.training import read_latest_weights


def test_run_converges(trained):
    assert trained["miou"] > 0.85
    assert trained["steps"] == 120


def test_finished_run_writes_artifacts(trained):
    file_names = {path.name for path in Path(trained["run"], "artifacts").iterdir()}
    assert file_names == {"learning_curve.png", "predictions.png", "confusion_matrix.png", "scores.json"}


def test_gradient_accumulation_matches_full_batch(train):
    settings = {"model": Linear, "model_args": {}, "optimizer": "sgd", "precision": "fp32"}
    full_batch = train(accumulate=1, **settings)
    accumulated = train(accumulate=3, **settings)
    torch.testing.assert_close(read_latest_weights(accumulated["run"]), read_latest_weights(full_batch["run"]))


def test_nan_loss_stops_run_and_keeps_last_finite_checkpoint(train):
    with pytest.raises(DivergenceError, match=r"NaN by step 20\. The checkpoint of step 12 is kept"):
        train(name="nan", model=ReturnsNan, model_args={"after": 15})
    spec, weights = read_weights("runs/nan", "latest")
    assert spec.step == 12
    assert all(tensor.isfinite().all() for tensor in weights.values())
