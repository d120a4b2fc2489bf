"""Tests of the estimate of a run's GPU memory."""

import math

from segcore.config.schema import flatten_settings
from segcore.planning.memory_estimate import estimate_gpu_bytes
from segcore.planning.planner import Planner
from segcore.storage import parse_storage_path
from tests.fixtures.samples import TINY_VIT_ARGS


def estimate_bytes(data, **settings):
    job = Planner().plan_job(flatten_settings({"data": data, "crop": 512} | settings), parse_storage_path("run"))
    return estimate_gpu_bytes(job)


def test_estimate_grows_with_batch_size(data):
    assert 4e9 < estimate_bytes(data, model="dssc-unet") < 15e9
    assert estimate_bytes(data, model="dssc-unet", batch_size=64) > 15e9


def test_estimate_is_small_with_cached_features(data):
    assert estimate_bytes(data, model="dino-unet", model_args=TINY_VIT_ARGS, features="frames") < 4e9


def test_estimate_is_infinite_for_model_that_reads_tensor_values(data):
    assert estimate_bytes(data, model="tests.fixtures.custom_models:ReadsValue") == math.inf
