"""Tests for the built-in presets."""

import pytest

import segcore
from segcore.config.parsing import PRESET_DIRECTORY, load_config


def list_presets(pattern):
    return sorted(path.stem for path in PRESET_DIRECTORY.glob(f"{pattern}.yaml"))


@pytest.mark.parametrize("preset", list_presets("*-paper"))
def test_paper_preset_overrides_segcore_defaults(preset):
    config = load_config(preset, {})
    assert config.optimizer.name != "muon"
    assert config.schedule.name != "trapezoid"
    assert config.augment.small_crop_share == 0
    assert config.loss.dice == 0
    assert config.optimizer.weight_decay == (1e-4 if config.optimizer.name == "rmsprop" else 0)


@pytest.mark.parametrize("preset", list_presets("camvid*"))
def test_camvid_preset_trains_on_other_data(preset, data):
    overrides = {"model_args": {"encoder": "test_vit", "pretrained": False}} if "dino" in preset else {}
    result = segcore.train(preset, data=data, steps=2, crop=64, track=False, **overrides)
    assert result["steps"] == 2
    assert len(result["per_class_iou"]) == 3
