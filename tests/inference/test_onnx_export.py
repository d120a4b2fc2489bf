"""Tests of the ONNX export."""

import json
import logging
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import segcore
from segcore import UserError
from tests.fixtures.samples import FAST_SETTINGS, make_block_mask, make_image_from_mask

MODEL_SETTINGS = [
    pytest.param({"model": "dssc-unet-k4"}, marks=pytest.mark.slow),
    {"model": "unet", "resize": "32x32"},
    pytest.param({"model": "quick-unet", "crop": 64, "lr": 1e-2}, marks=pytest.mark.slow),
    {"model": "quick-unet", "model_args": {"fine": True}, "crop": 64, "lr": 1e-2},
    {"model": "sensenet-78", "model_args": {"blocks": 2, "layers": 1, "middle_layers": 1}},
]
IMAGE_SIZES = [(64, 64), (37, 53), (1, 9), (360, 480)]


@pytest.mark.parametrize("settings", MODEL_SETTINGS, ids=str)
def test_exported_model_matches_pytorch_at_any_size(data, settings):
    run = segcore.train(data=data, steps=30, validate_every=30, **FAST_SETTINGS | settings)["run"]
    segcore.export(run, "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    model = segcore.load(run, precision="fp32")

    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    assert str(Path(segcore.__file__).parent).encode() not in Path("model.onnx").read_bytes()
    for size in IMAGE_SIZES:
        image = make_image_from_mask(make_block_mask(0, size, 2))
        logits, labels = session.run(None, {"image": image[None]})
        assert logits.shape == (1, 3, *size)
        np.testing.assert_array_equal(logits.argmax(1), labels)
        assert (labels[0] == model.predict(image)).mean() > 0.9995

    # This image fits in one tile, with or without resizing.
    image = make_image_from_mask(make_block_mask(0))
    assert (model.predict(image, tile=64) == model.predict(image)).mean() > 0.7


@pytest.fixture(scope="module")
def exported(data, tmp_path_factory):
    """A run of a one-layer model, which is fast to export, and its ONNX file."""
    directory = tmp_path_factory.mktemp("onnx")
    model = "tests.fixtures.custom_models:Linear"
    settings = FAST_SETTINGS | {"model": model, "model_args": {}}
    run = segcore.train(data=data, storage=directory, steps=1, **settings)["run"]
    segcore.export(run, directory / "model.onnx", model=model)
    return SimpleNamespace(run=run, model=model, path=directory / "model.onnx")


def test_export_replaces_earlier_export(exported):
    shutil.copy(exported.path, "model.onnx")
    assert segcore.export(exported.run, "model.onnx", model=exported.model)["bytes"] > 0


def test_export_replaces_unsigned_file_of_earlier_release(exported):
    onnx_model = onnx.load(exported.path)
    onnx_model.ClearField("doc_string")
    onnx.save(onnx_model, "model.onnx")
    segcore.export(exported.run, "model.onnx", model=exported.model)
    assert onnx.load("model.onnx").doc_string


def test_export_rejects_edited_export(exported):
    onnx_model = onnx.load(exported.path)
    onnx_model.graph.name = "edited"
    onnx.save(onnx_model, "model.onnx")
    with pytest.raises(UserError, match=r"model\.onnx already exists"):
        segcore.export(exported.run, "model.onnx", model=exported.model)


def test_export_restores_level_of_pytorch_logger(exported, caplog):
    with caplog.at_level(logging.INFO, logger="torch.onnx"):
        segcore.export(exported.run, "model.onnx", model=exported.model)
        assert logging.getLogger("torch.onnx").level == logging.INFO
