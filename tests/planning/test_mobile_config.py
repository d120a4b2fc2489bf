"""Tests of the automatic plan of ``mobile-unet``."""

from segcore.planning.hardware import Hardware
from segcore.planning.planner import Planner

BF16_CPU = Hardware(has_gpu=False, has_bf16=True)


def plan_config(data, hardware, **settings):
    settings |= {"data": data, "model": "mobile-unet", "model_args.pretrained": False}
    return Planner(hardware=lambda config: hardware).plan_job(settings, None).config


def test_cpu_plan_uses_fp32_and_small_batches(data):
    config = plan_config(data, BF16_CPU)
    assert (config.precision, config.batch_size, config.crop, config.encoder_lr) == ("fp32", 4, (48, 48), None)


def test_gpu_plan_keeps_mixed_precision(data):
    config = plan_config(data, Hardware(has_gpu=True))
    assert (config.precision, config.batch_size) == ("auto", 16)


def test_plan_keeps_explicit_settings(data):
    config = plan_config(data, BF16_CPU, precision="bf16", steps=7, **{"augment.contrast": 0})
    assert (config.precision, config.steps, config.augment.contrast) == ("bf16", 7, 0)
