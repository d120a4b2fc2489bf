"""Tests of training and prediction on multi-band images with more than 8 bits per band."""

from pathlib import Path

import mlflow.pyfunc
import numpy as np
import onnxruntime
import pytest
import rasterio

import segcore
from segcore import UserError
from segcore.inference import tiff_predictor
from tests.fixtures.band_images import GEOREFERENCE, make_five_band_image, write_five_band_dataset, write_geotiff
from tests.fixtures.samples import DINO_SETTINGS, FAST_SETTINGS, find_mlflow_runs, make_block_mask

UNSEEN_MASK = make_block_mask(99, classes=2)
UNSEEN_IMAGE = make_five_band_image(UNSEEN_MASK, 99).astype(np.uint16)


@pytest.fixture(scope="module")
def five_band_result(tmp_path_factory):
    """The result of a tracked run on images whose class is visible only in the last band."""
    root = tmp_path_factory.mktemp("bands")
    settings = FAST_SETTINGS | {"track": True, "name": "bands", "storage": root / "runs"}
    data = write_five_band_dataset(root / "in")
    return segcore.train(data=data, steps=100, lr=1e-2, augment={"brightness": 0}, **settings)


@pytest.fixture(scope="module")
def predicted_mask(five_band_result):
    return segcore.load(five_band_result["run"], precision="fp32").predict(UNSEEN_IMAGE)


def test_class_in_last_band_is_learned(five_band_result, predicted_mask):
    assert five_band_result["miou"] > 0.95
    assert (predicted_mask == UNSEEN_MASK).mean() > 0.97


def test_evaluate_reproduces_training_miou(five_band_result):
    scores = segcore.evaluate(five_band_result["run"], out="scores")
    assert scores["miou"] == pytest.approx(five_band_result["miou"])


def test_onnx_model_matches_prediction(five_band_result, predicted_mask):
    session = onnxruntime.InferenceSession(segcore.export(five_band_result["run"], "model.onnx")["file"])
    (labels,) = session.run(["labels"], {"image": UNSEEN_IMAGE[None].astype(np.float32)})
    assert (labels[0] == predicted_mask).mean() > 0.999


def test_mlflow_model_matches_prediction(five_band_result, predicted_mask):
    storage = Path(five_band_result["run"]).parent
    client, (mlflow_run,) = find_mlflow_runs(f"sqlite:///{storage}/mlflow.db", "bands")
    logged_model = client.get_logged_model(mlflow_run.outputs.model_outputs[0].model_id)
    model = mlflow.pyfunc.load_model(logged_model.artifact_location)
    assert (model.predict(UNSEEN_IMAGE[None])[0] == predicted_mask).mean() > 0.99


def test_image_with_wrong_band_count_is_rejected(five_band_result):
    with pytest.raises(UserError, match="had 5 bands"):
        segcore.load(five_band_result["run"]).predict(UNSEEN_IMAGE[..., :3])


@pytest.mark.parametrize("max_in_memory_pixels", [10**9, 0])
def test_geotiff_prediction_keeps_georeference_and_nodata(five_band_result, monkeypatch, max_in_memory_pixels):
    monkeypatch.setattr(tiff_predictor, "MAX_IN_MEMORY_PIXELS", max_in_memory_pixels)
    expected = make_block_mask(5, (300, 260), classes=2)
    pixels = make_five_band_image(expected, 5).astype(np.uint16)
    pixels[100:, 130:] = 65535
    expected[100:, 130:] = 255
    write_geotiff("new/scene.tif", pixels, nodata=65535)

    for _ in range(2):  # The second call must recognize the output of the first as segcore's.
        assert segcore.predict(five_band_result["run"], "new", "out", tile=64)["failed"] == {}

    with rasterio.open("out/scene.tif") as output:
        assert output.crs == GEOREFERENCE["crs"]
        assert output.transform == GEOREFERENCE["transform"]
        assert output.nodata == 255
        actual = output.read(1)
    np.testing.assert_array_equal(actual == 255, expected == 255)
    assert (actual == expected).mean() > 0.97
    assert Path("out/overlays/scene.jpg").is_file()


@pytest.mark.parametrize(
    "model_settings",
    [{}, {"model": "smp/unet/timm/test_resnet", "model_args": {"pretrained": False}}],
    ids=["dino-unet", "smp"],
)
def test_pretrained_encoder_accepts_five_bands(model_settings):
    data = write_five_band_dataset("in", count=4, dtype=np.float32)
    augment = {"blur": 1, "noise": 0.01, "contrast": 0.1, "colour": 0.1, "rotate": 10}
    result = segcore.train(data=data, steps=3, augment=augment, **DINO_SETTINGS | model_settings)
    assert segcore.load(result["run"]).predict("in/images/0.tif").shape == (40, 48)


def test_inspect_reports_float_bands():
    data = write_five_band_dataset("in", count=4, dtype=np.float32)
    assert segcore.inspect(data, sheet="sheet.png")["bands"]["dtype"] == "float32"
