"""Tests of loading runs that use custom code, pretrained encoders or S3."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import segcore
from segcore import UserError
from segcore.models.hub import configure_hub
from tests.fixtures.samples import FAST_SETTINGS, make_block_mask, make_image_from_mask

IMAGE = make_image_from_mask(make_block_mask(0, (37, 53)))
CUSTOM_MODEL_SOURCE = """
import pathlib, torch

pathlib.Path("imported").touch()

def Net(num_classes):
    return torch.nn.Conv2d(3, num_classes, 4, stride=4)
"""


def test_custom_model_is_imported_only_when_passed_explicitly(data):
    Path("net.py").write_text(CUSTOM_MODEL_SOURCE)
    settings = FAST_SETTINGS | {"model": "net.py:Net", "model_args": {}}
    run = segcore.train(data=data, steps=8, **settings)["run"]
    Path("imported").unlink()

    with pytest.raises(UserError, match="--model"):
        segcore.load(run)
    assert not Path("imported").exists()
    assert segcore.load(run, model="net.py:Net").predict(IMAGE).shape == (37, 53)


def test_pretrained_encoder_loads_offline_with_its_normalization(data, monkeypatch):
    pytest.importorskip("segmentation_models_pytorch", reason="the `pretrained` extra is not installed")
    import timm

    try:
        with configure_hub():
            pretrained_encoder = timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    settings = FAST_SETTINGS | {"model": "smp/unet/timm/resnet18.a1_in1k", "model_args": {}}
    run = segcore.train(data=data, steps=2, lr=1e-6, validate_every=2, **settings)["run"]
    shutil.copytree(run, "moved")

    monkeypatch.setattr(sys.modules["timm.models._builder"], "load_pretrained", None)
    model = segcore.load("moved", device="cpu")
    assert model.spec.mean == [0.485, 0.456, 0.406]
    loaded_encoder = model.segmenter.network.network.encoder.model
    torch.testing.assert_close(loaded_encoder.conv1.weight, pretrained_encoder.conv1.weight, atol=1e-4, rtol=0)
    assert model.predict(IMAGE).shape == (37, 53)


def test_run_on_s3_evaluates_and_predicts(data, bucket, raw):
    result = segcore.train(data=data, storage=bucket, steps=8, **FAST_SETTINGS)
    assert segcore.evaluate(result["run"])["miou"] == result["miou"]
    assert len(segcore.predict(result["run"], raw / "val/images", f"{bucket}/out", overlays=False)["masks"]) == 5
    assert len(segcore.predict(result["run"], f"{bucket}/out", "local")["masks"]) == 5
