"""Tests that images are preprocessed for evaluation and prediction as they were for training."""

import cv2
import numpy as np
import pytest
import torch

import segcore
from segcore import UserError
from tests.fixtures.samples import FAST_SETTINGS, make_block_mask, save_image, write_raw_dataset

NO_AUGMENTATION = {"scale_min": 1, "scale_max": 1, "flip": False, "brightness": 0, "saturation": 0}


@pytest.mark.parametrize("data_form", ["raw", "shards", "resized shards"])
def test_training_and_prediction_use_same_resize_filter(tmp_path, data_form):
    """The images are noise, because a sharper filter preserves more of it."""
    rng = np.random.default_rng(0)
    for seed, split in enumerate(["train", "val"]):
        save_image(tmp_path / f"in/{split}/masks/0.png", make_block_mask(seed, (96, 96)))
        save_image(tmp_path / f"in/{split}/images/0.png", rng.integers(0, 256, (96, 96, 3), np.uint8))
    data = "in"
    if data_form != "raw":
        data = "shards"
        segcore.prepare("in", data, resize="32x32" if data_form == "resized shards" else None)
    inputs_by_mode = {}

    def record_input(module, arguments):
        inputs_by_mode["train" if module.training else "eval"] = arguments[0][0]

    def build_model(class_count):
        network = torch.nn.Conv2d(3, class_count, 1)
        network.register_forward_pre_hook(record_input)
        return network

    settings = FAST_SETTINGS | {"model": build_model, "model_args": {}, "augment": NO_AUGMENTATION}
    result = segcore.train(data=data, resize=32, steps=1, precision="fp32", **settings)
    segcore.load(result["run"], model=build_model).predict("in/train/images/0.png")
    difference = inputs_by_mode["train"] - inputs_by_mode["eval"]
    assert difference.abs().max() < 0.1 * inputs_by_mode["eval"].std()


def test_16_bit_data_above_trained_white_level_is_rejected(tmp_path):
    for name, factor in (("dim", 16), ("bright", 257)):
        for path in write_raw_dataset(tmp_path / name).glob("*/images/*"):
            cv2.imwrite(str(path), cv2.imread(str(path)).astype(np.uint16) * factor)
    result = segcore.train(data="dim", steps=8, validate_every=8, **FAST_SETTINGS)
    with pytest.raises(UserError, match="exceed 4095"):
        segcore.evaluate(result["run"], data="bright")
