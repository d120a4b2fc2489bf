"""Describes the hardware of a run's workers for the automatic plan."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from segcore.config.schema import Config
from segcore.models.dino_unet import DEFAULT_ENCODER
from segcore.models.pretrained import get_license, is_cached, is_downloadable, select_attention_implementation
from segcore.runtime.device import activate_device, create_autocast, select_device, select_precision

LARGE_ENCODER = "vit_base_patch14_dinov2.lvd142m"

# A cluster's GPU nodes may not be running yet, so the plan assumes the smallest data center GPU, a T4.
CLUSTER_GPU_BYTES = 15e9
CLUSTER_GPU_ENCODING_RATE = 40e6

# These describe the default encoder, ViT-S/14.
VIT_BLOCK_COUNT = 12
VIT_CHANNEL_COUNT = 384
VIT_HEAD_COUNT = 6
VIT_PATCH_SIZE = 14

BENCHMARK_TOKEN_COUNT = 768
BENCHMARK_GPU_BATCH_SIZE = 32
BENCHMARK_REPEAT_COUNT = 3


@dataclass(frozen=True)
class Hardware:
    """The properties of a run's workers that the automatic plan depends on.

    Attributes:
        has_bf16: Whether the workers are CPUs that compute in bf16.
        encoding_rate: The pixels per second that the default encoder processes. It is None unless ``minutes`` is set,
            so that no other plan depends on the machine's current load.
        gpu_bytes: The GPU memory of one worker.
        get_large_encoder_license: Returns the license of ``LARGE_ENCODER``, or None if its weights are unavailable.
    """

    has_gpu: bool
    has_bf16: bool = False
    encoding_rate: float | None = None
    gpu_bytes: float = 0
    get_large_encoder_license: Callable[[], str | None] = lambda: None


def detect_local_hardware(config: Config) -> Hardware:
    """Describe the device that ``config`` selects on this machine."""
    device = select_device(config.device)
    if device.type == "cuda":
        return detect_gpu_hardware(config, device)
    return detect_cpu_hardware(config, torch.get_num_threads())


def get_gpu_bytes(device: torch.device | None) -> float:
    """Return the total memory of ``device``. None stands for a GPU of a cluster."""
    return torch.cuda.get_device_properties(device).total_memory if device else CLUSTER_GPU_BYTES


def detect_gpu_hardware(config: Config, device: torch.device | None) -> Hardware:
    """Describe the fraction ``config.gpus`` of ``device``. None stands for a GPU of a cluster."""
    gpu_fraction = config.gpus or 1
    encoding_rate = None
    if config.minutes and device:
        encoding_rate = gpu_fraction * _measure_encoding_rate(device, select_precision(config.precision, device))
    elif config.minutes:
        encoding_rate = gpu_fraction * CLUSTER_GPU_ENCODING_RATE
    return Hardware(
        has_gpu=True,
        encoding_rate=encoding_rate,
        gpu_bytes=gpu_fraction * get_gpu_bytes(device),
        get_large_encoder_license=_get_large_encoder_license,
    )


def detect_cpu_hardware(config: Config, core_count: float) -> Hardware:
    """Describe ``core_count`` CPU cores, assuming that they are like this machine's."""
    device = torch.device("cpu")
    precision = select_precision(config.precision, device)
    encoding_rate = None
    if config.minutes:
        encoding_rate = core_count * _measure_encoding_rate(device, precision) / torch.get_num_threads()
    return Hardware(has_gpu=False, has_bf16=precision == "bf16", encoding_rate=encoding_rate)


@cache
def _get_large_encoder_license() -> str | None:
    """Return None on a machine that has only the default encoder's weights and cannot download others."""
    if is_cached(DEFAULT_ENCODER) and not is_cached(LARGE_ENCODER) and not is_downloadable(LARGE_ENCODER):
        return None
    return get_license(LARGE_ENCODER)


@cache
@torch.no_grad()
def _measure_encoding_rate(device: torch.device, precision: str) -> float:
    """Return the default encoder's pixels per second, extrapolated from the time of one transformer block."""
    from timm.models.vision_transformer import Block

    activate_device(device)
    batch_size = 1 if device.type == "cpu" else BENCHMARK_GPU_BATCH_SIZE
    tokens = torch.ones(batch_size, BENCHMARK_TOKEN_COUNT, VIT_CHANNEL_COUNT, device=device)
    block = Block(VIT_CHANNEL_COUNT, VIT_HEAD_COUNT).to(device)
    durations = []
    for _ in range(BENCHMARK_REPEAT_COUNT):
        start_time = time.perf_counter()
        with create_autocast(device, precision):
            select_attention_implementation(block, device)
            block(tokens)[0, 0, 0].item()  # Reading a value synchronizes with the GPU.
        durations.append(time.perf_counter() - start_time)
    pixel_count = batch_size * BENCHMARK_TOKEN_COUNT * VIT_PATCH_SIZE**2
    return pixel_count / (VIT_BLOCK_COUNT * min(durations))
