"""Tests of the precisions and the measurements of ``segcore.export``."""

import json
import logging
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

import segcore
from segcore import UserError
from segcore.cli import main
from segcore.evaluation.export_data import ExportData
from segcore.inference.onnx_session import OnnxSession
from tests.fixtures.band_images import write_five_band_dataset
from tests.fixtures.samples import FAST_SETTINGS, make_block_mask, make_image_from_mask, write_raw_dataset

MODEL = "tests.fixtures.export_models:ConvLinear"
LOSSY_MODEL = "tests.fixtures.export_models:LargeActivations"
LINEAR_MODEL = "tests.fixtures.custom_models:Linear"


def train_model(data, storage, model, **settings):
    settings = FAST_SETTINGS | {"model": model, "model_args": {}, "steps": 20, "lr": 1e-2} | settings
    return segcore.train(data=data, storage=storage, validate_every=settings["steps"], **settings)["run"]


def get_checkpoint_path(run):
    return next(Path(run).glob("checkpoints/best-*"))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train_model(data, tmp_path_factory.mktemp("runs"), MODEL, shrink=2)


@pytest.fixture(scope="module")
def linear_run(data, tmp_path_factory):
    return train_model(data, tmp_path_factory.mktemp("runs"), LINEAR_MODEL, steps=1)


@pytest.fixture(scope="module")
def lossy_run(data, tmp_path_factory):
    return train_model(data, tmp_path_factory.mktemp("runs"), LOSSY_MODEL, lr=0.05)


@pytest.fixture(scope="module")
def results(run, tmp_path_factory):
    """The result of exporting ``run`` in each precision."""
    directory = tmp_path_factory.mktemp("onnx")
    return {
        precision: segcore.export(run, directory / f"{precision}.onnx", precision=precision, model=MODEL)
        for precision in ("fp32", "fp16", "int8")
    }


def test_fp32_miou_matches_evaluate(run, results):
    expected = segcore.evaluate(run, model=MODEL, precision="fp32")["miou"]
    assert results["fp32"]["miou"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_result_describes_written_file(run, results, precision):
    result = results[precision]
    content = Path(result["file"]).read_bytes()
    export_data = ExportData(segcore.load(run, model=MODEL), data=None, classes=None)
    assert result["size_bytes"] == len(content)
    assert result["miou"] == export_data.compute_miou(OnnxSession(content))
    assert result["fp32_miou"] == results["fp32"]["miou"]
    assert result["latency_ms"] > 0


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("size", [(37, 53), (8, 2600)])
def test_labels_match_predict(run, results, precision, size):
    image = make_image_from_mask(make_block_mask(0, size))
    (labels,) = onnxruntime.InferenceSession(results[precision]["file"]).run(["labels"], {"image": image[None]})
    expected = segcore.load(run, model=MODEL, precision="fp32").predict(image)
    assert (labels[0] == expected).mean() > (0.98 if precision == "int8" else 0.998)


@pytest.mark.slow
def test_scoring_restores_unscaled_band_values(tmp_path):
    run = train_model(write_five_band_dataset(tmp_path / "raw"), "runs", MODEL, augment={"brightness": 0})
    expected = segcore.evaluate(run, model=MODEL, precision="fp32")["miou"]
    assert segcore.export(run, "model.onnx", precision="fp16", model=MODEL)["miou"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("precision", "data_type"), [("fp16", TensorProto.FLOAT16), ("int8", TensorProto.INT8)])
def test_weights_are_stored_in_requested_precision(results, precision, data_type):
    weights = onnx.load(results[precision]["file"]).graph.initializer
    assert {tensor.data_type for tensor in weights if np.prod(tensor.dims) > 32} == {data_type}


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_metadata_does_not_depend_on_precision(results, precision):
    expected = onnx.load(results["fp32"]["file"]).metadata_props
    assert onnx.load(results[precision]["file"]).metadata_props == expected


def test_graph_has_no_antialiased_resize(results):
    nodes = onnx.load(results["fp32"]["file"]).graph.node
    assert not any(attribute.name == "antialias" and attribute.i for node in nodes for attribute in node.attribute)


def test_large_images_are_scored_in_tiles(run, results, monkeypatch):
    monkeypatch.setattr("segcore.inference.segmenter.MAX_UNTILED_INFERENCE_PIXELS", 100)
    monkeypatch.setattr("segcore.evaluation.export_data.DEFAULT_TILE_SIZE", 16)
    export_data = ExportData(segcore.load(run, model=MODEL), data=None, classes=None)
    session = OnnxSession(Path(results["fp32"]["file"]).read_bytes())
    assert export_data.read_latency_image().shape == (32, 32, 3)
    assert export_data.compute_miou(session) == pytest.approx(results["fp32"]["miou"], abs=0.05)


def test_accuracy_loss_is_refused(lossy_run):
    with pytest.raises(UserError, match=r"--precision int8 lowers the mIoU .* --allow-accuracy-loss"):
        segcore.export(lossy_run, "model.onnx", precision="int8", model=LOSSY_MODEL)
    assert not Path("model.onnx").exists()


@pytest.mark.slow
def test_accuracy_loss_can_be_allowed(lossy_run, run_cli):
    options = ["--precision", "int8", "--allow-accuracy-loss", "--model", LOSSY_MODEL]
    exit_code, output = run_cli("export", lossy_run, "--out", "model.onnx", *options)
    assert exit_code == 0
    assert "(fp32: " in output


def test_json_has_measurements(linear_run, capfd):
    with pytest.raises(SystemExit):
        main(["export", str(linear_run), "--out", "model.onnx", "--model", LINEAR_MODEL, "--json"])
    result = json.loads(capfd.readouterr().out)
    assert result.keys() >= {"file", "bytes", "largest_difference", "size_bytes", "latency_ms", "miou"}


def test_checkpoint_is_exported_without_score(linear_run, run_cli):
    exit_code, output = run_cli("export", get_checkpoint_path(linear_run), "--out", "a.onnx", "--model", LINEAR_MODEL)
    assert exit_code == 0
    assert "was not scored" in output


@pytest.mark.slow
def test_run_without_data_is_exported_without_score(tmp_path, cache):
    run = train_model(write_raw_dataset(tmp_path / "raw"), "runs", LINEAR_MODEL, steps=1)
    shutil.rmtree(tmp_path / "raw")
    shutil.rmtree(cache)
    assert segcore.export(run, "model.onnx", model=LINEAR_MODEL)["miou"] is None


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_reduced_precision_requires_data(linear_run, precision):
    with pytest.raises(UserError, match=rf"--precision {precision} needs .* --data"):
        segcore.export(get_checkpoint_path(linear_run), "model.onnx", precision=precision, model=LINEAR_MODEL)


@pytest.mark.slow
def test_checkpoint_is_calibrated_on_given_data_without_configuring_logging(linear_run, data, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    options = {"precision": "int8", "allow_accuracy_loss": True, "data": data, "model": LINEAR_MODEL}
    assert segcore.export(get_checkpoint_path(linear_run), "model.onnx", **options)["images"] == 5
    assert not logging.getLogger().handlers


def test_invalid_precision_is_rejected(linear_run):
    with pytest.raises(UserError, match="--precision int4 is invalid"):
        segcore.export(linear_run, "model.onnx", precision="int4")


@pytest.mark.slow
def test_mobile_unet_runs_in_opencv(data):
    run = train_model(data, "runs", "mobile-unet", model_args={"pretrained": False}, crop=32)
    segcore.export(run, "model.onnx")
    network = cv2.dnn.readNetFromONNX("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    for size in [(64, 96), (37, 53)]:
        images = make_image_from_mask(make_block_mask(0, size))[None]
        network.setInput(images)
        (expected,) = session.run(["labels"], {"image": images})
        assert (network.forward("labels") == expected).mean() > 0.999
