"""Tests of ``dino-unet``, with a tiny encoder that has no pretrained weights."""

import shutil
from pathlib import Path

import pytest
import torch

import segcore
from segcore import UserError, models
from segcore.models import pretrained
from tests.fixtures.samples import (
    DINO_SETTINGS,
    TINY_VIT_ARGS,
    make_block_mask,
    make_image_from_mask,
    write_vessel_dataset,
)


@pytest.fixture(scope="module")
def dino_result(data, tmp_path_factory):
    return segcore.train(data=data, storage=tmp_path_factory.mktemp("dino"), steps=80, lr=1e-2, **DINO_SETTINGS)


def test_run_converges(dino_result):
    assert dino_result["miou"] > 0.75


def test_evaluation_without_feature_cache_matches_validation(dino_result):
    assert segcore.evaluate(dino_result["run"])["miou"] == pytest.approx(dino_result["miou"], abs=0.002)


def test_tiled_evaluation_is_accurate(dino_result):
    assert segcore.evaluate(dino_result["run"], tile=32)["miou"] > 0.7


def test_init_keeps_architecture_on_other_data(dino_result, tmp_path):
    """Without ``init``, the thin structures of this dataset would select ``fine=true``."""
    data = write_vessel_dataset(tmp_path / "vessels")
    result = segcore.train(data=data, init=dino_result["run"], steps=2, track=False)
    assert result["model"] == "dino-unet"
    assert not segcore.load(result["run"]).spec.model_args["fine"]


def test_checkpoint_file_alone_can_predict(dino_result):
    shutil.copy(next(Path(dino_result["run"]).glob("checkpoints/best-*")), "model.safetensors")
    mask = make_block_mask(99, (56, 72))
    prediction = segcore.load("model.safetensors").predict(make_image_from_mask(mask))
    assert (prediction == mask).mean() > 0.85


@pytest.mark.slow
def test_onnx_export_supports_several_windows(data):
    # With this `window`, the image sizes that `export` verifies span several windows.
    model_args = TINY_VIT_ARGS | {"window": 64, "fine": True, "depths": [0.2]}
    result = segcore.train(data=data, steps=2, shrink=2, **DINO_SETTINGS | {"model_args": model_args})
    assert segcore.export(result["run"], "model.onnx")["largest_difference"] < 1e-3


def test_windows_are_encoded_independently():
    network = models.create("dino-unet", 2, **TINY_VIT_ARGS, window=32).eval()
    images = torch.randn(2, 3, 64, 96)
    with torch.no_grad():
        maps = network.encode(images)
        window_maps = network.encode(images[1:, :, 32:, 32:64])
    assert torch.allclose(maps[1, 2:, 2:4], window_maps[0], atol=1e-5)


def test_fine_decoder_segments_thin_structures(tmp_path):
    result = segcore.train(data=write_vessel_dataset(tmp_path / "vessels"), steps=100, lr=1e-2, **DINO_SETTINGS)
    assert any("model_args.fine=true" in line for line in result["plan"])
    assert result["per_class_iou"]["foreground"] > 0.9


@pytest.mark.parametrize("encoder", ["vit_small_patch16_dinov3", "deit_tiny_distilled_patch16_224"])
def test_other_transformer_families_are_supported(encoder):
    with torch.device("meta"):
        network = models.create("dino-unet", 3, pretrained=False, encoder=encoder).eval()
        assert network(torch.zeros(1, 3, 37, 53)).shape == (1, 3, 37, 53)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_args": {"encoder": "resnet18"}}, "smp/unet/timm/resnet18"),
        ({"model_args": {"encoder": "hf-hub:someone/thing"}}, "timm has no model"),
        ({"model": "smp/unet/timm/test_vit", "model_args": {}}, "model=dino-unet model_args.encoder=test_vit"),
        ({"features": "frames", "encoder_lr": 1e-5}, "cannot be combined with encoder_lr"),
        ({"model": "unet-small", "model_args": {}, "encoder_lr": 0}, "encoder_lr=0 requires a pretrained encoder"),
    ],
)
def test_invalid_encoder_setting_raises_user_error(data, overrides, message):
    with pytest.raises(UserError, match=message):
        segcore.train(data=data, steps=2, **DINO_SETTINGS | overrides)


def test_fused_and_unfused_attention_give_same_features(monkeypatch):
    torch.manual_seed(0)
    network = models.create("dino-unet", 2, **TINY_VIT_ARGS).eval()
    images = torch.randn(1, 3, 48, 64)
    maps = []
    for has_amx in (True, False):
        monkeypatch.setattr(pretrained, "_HAS_AMX", has_amx)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            maps.append(network.encode(images).float())
        assert network.encoder.blocks[0].attn.fused_attn == has_amx
    torch.testing.assert_close(*maps, atol=0.1, rtol=0)


def test_fp32_uses_fused_attention_without_amx(monkeypatch):
    monkeypatch.setattr(pretrained, "_HAS_AMX", False)
    network = models.create("dino-unet", 2, **TINY_VIT_ARGS).eval()
    attention = network.encoder.blocks[0].attn
    attention.fused_attn = False
    network.encode(torch.randn(1, 3, 48, 64))
    assert attention.fused_attn
