"""Tests for training without a ``model`` setting, which uses the real DINOv2 weights."""

import io
from contextlib import redirect_stderr
from types import SimpleNamespace

import mlflow.pyfunc
import numpy as np
import pytest

import segcore
from segcore.planning.planner import Planner
from segcore.runs.run import Run
from segcore.storage import parse_storage_path
from tests.fixtures.samples import find_mlflow_runs, make_block_mask, make_image_from_mask


@pytest.fixture(scope="module")
def default_run(data, tmp_path_factory):
    storage = tmp_path_factory.mktemp("runs")
    with redirect_stderr(io.StringIO()) as stderr:
        result = segcore.train(data=data, steps=30, name="auto", storage=storage, model_args={"zoom": 1})
    info = Run(parse_storage_path(result["run"])).read_info()
    return SimpleNamespace(storage=storage, result=result, info=info, output=stderr.getvalue())


def test_default_model_is_pretrained_dino_unet(default_run):
    assert default_run.result["model"] == "dino-unet"
    assert default_run.result["miou"] > 0.5
    assert len(default_run.info.pretrained_checksum) == 16
    assert "pretrained weights" in default_run.output


def test_plan_and_expected_duration_are_printed(default_run):
    for line in default_run.info.plan:
        assert line in default_run.output
    assert default_run.info.expected_seconds
    assert "Expected: " in default_run.output


def test_model_auto_matches_stored_model_on_resume(default_run):
    result = segcore.train(name="auto", storage=default_run.storage, model="auto")
    assert result["miou"] == default_run.result["miou"]


def test_mlflow_model_predicts_like_run(default_run):
    client, (mlflow_run,) = find_mlflow_runs(f"sqlite:///{default_run.storage}/mlflow.db", "auto")
    logged_model = client.get_logged_model(mlflow_run.outputs.model_outputs[0].model_id)
    pyfunc_model = mlflow.pyfunc.load_model(logged_model.artifact_location)
    image = make_image_from_mask(make_block_mask(7))
    expected = segcore.load(default_run.result["run"]).predict(image)
    np.testing.assert_array_equal(pyfunc_model.predict(image[None])[0], expected)


def test_workers_load_encoder_without_download(data, monkeypatch):
    job = Planner().plan_job({"data": data, "steps": 1}, parse_storage_path("run")).write_run_files()
    monkeypatch.setattr("segcore.models.dino_unet.load_pretrained_encoder", None)
    encoder = job.create_network(is_resuming=False).encoder
    assert encoder.cls_token.abs().max() > 0.01  # A randomly initialized token is near 1e-6.
