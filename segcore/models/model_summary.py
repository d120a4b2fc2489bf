"""The parameter count and FLOPs of each built-in model, and the parameter count that its paper reports."""

from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from segcore.models.base import count_parameters
from segcore.models.registry import MODELS, create

INPUT_SIZE = 224
CITYSCAPES_CLASS_COUNT = 19
CAMVID_CLASS_COUNT = 11
PUBLISHED_PARAMETER_COUNTS = {
    "dssc-unet-k4": "18,156,275",
    "unet-k4": "13,304,371",
    "sensenet-abc": "2.3M",
    "fc-densenet-56": "1.5M",
    "fc-densenet-67": "3.5M",
    "fc-densenet-103": "9.4M",
}


def summarize_model(name: str) -> dict[str, Any]:
    """Return the parameter counts and the FLOPs of one 224×224 forward pass, for the class count of the paper."""
    class_count = CITYSCAPES_CLASS_COUNT if name.startswith(("dssc", "unet")) else CAMVID_CLASS_COUNT
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = create(name, class_count, download=False).eval()
        model(torch.zeros(1, 3, INPUT_SIZE, INPUT_SIZE))
    trainable_count, total_count = count_parameters(model)
    return {
        "name": name,
        "classes": class_count,
        "parameters": trainable_count,
        "parameters_with_statistics": total_count,
        "published": PUBLISHED_PARAMETER_COUNTS.get(name),
        "flops": counter.get_total_flops(),
    }


def summarize_models() -> list[dict[str, Any]]:
    return [summarize_model(name) for name in MODELS]
