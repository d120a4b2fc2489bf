"""Selects the device and the precision."""

import logging
import os
import re
import warnings
from functools import cache
from pathlib import Path

import torch

from segcore.errors import UserError

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NVIDIA_DEVICE_FILE = Path("/dev/nvidiactl")
MIN_BF16_CAPABILITY = (8, 0)


def find_gpu_problem(index: int = 0) -> str | None:
    """Return the reason why PyTorch cannot use the NVIDIA GPU ``index``. Return None if it can, or if there is none."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch's warnings about these problems suggest no remedy.
        if not torch.cuda.is_available():
            return _find_cuda_problem()
        major, minor = torch.cuda.get_device_capability(index)
    architectures = re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    oldest_architecture = min(map(int, architectures), default=0)
    if 10 * major + minor >= oldest_architecture:
        return None
    return (
        f"{torch.cuda.get_device_name(index)} is sm_{major}{minor}, and this build of PyTorch needs "
        f"sm_{oldest_architecture} or newer. Install a PyTorch build that supports it."
    )


def _find_cuda_problem() -> str | None:
    """Return the reason why CUDA is unavailable, or None if the machine has no visible GPU."""
    if not torch.backends.cuda.is_built():
        if NVIDIA_DEVICE_FILE.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            return "This build of PyTorch has no CUDA support. Install a CUDA build."
        return None
    if not torch.cuda.device_count():  # This queries the driver, so it works even if CUDA cannot start.
        return None
    return (
        f"CUDA {torch.version.cuda} cannot start, usually because the NVIDIA driver is too old for it. "
        "Update the driver, or install a PyTorch build for the CUDA version that nvidia-smi shows."
    )


def check_gpu(index: int = 0) -> None:
    """Raise ``UserError`` if the GPU is present but unusable."""
    if problem := find_gpu_problem(index):
        raise UserError(f"The GPU cannot be used. {problem} To run without it, set device=cpu.")


def select_device(name: str) -> torch.device:
    """Return the device for ``name``, which is ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.

    ``auto`` falls back to the CPU, with a warning if the machine has an unusable GPU.

    Raises:
        UserError: If ``name`` is invalid, or names a GPU that is missing or unusable.
    """
    if name == "auto":
        problem = find_gpu_problem()
        if problem:
            _warn_cpu_fallback_once(problem)
        name = "cuda" if not problem and torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")

    device_type, _, index_text = name.partition(":")
    if device_type != "cuda" or (index_text and not index_text.isdigit()):
        raise UserError(f"device={name} is invalid: it must be auto, cpu, cuda or cuda:N.")
    index = int(index_text or 0)
    if index >= torch.cuda.device_count():
        raise UserError(f"device={name} was requested, but this machine has {torch.cuda.device_count()} GPUs.")
    check_gpu(index)
    return torch.device("cuda", index if index_text else torch.cuda.current_device())


@cache
def _warn_cpu_fallback_once(problem: str) -> None:
    logger.warning(f"The GPU cannot be used, so this runs on the CPU. {problem}")


def activate_device(device: torch.device) -> None:
    """Make a GPU the current device of this thread, and initialize CUDA, which not every PyTorch call does."""
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.set_device(device)


def seed_generator(device: torch.device, seed: int) -> None:
    """Seed the default generator of ``device`` only. ``torch.manual_seed`` would seed every GPU."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether ``device`` has bf16 instructions. Without them, bf16 is emulated and is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= MIN_BF16_CAPABILITY
    return any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))


def select_precision(name: str, device: torch.device) -> str:
    """Return ``name`` if it is a key of ``DTYPES``. For ``auto``, return the fastest precision on ``device``."""
    if name not in ("auto", *DTYPES):
        raise UserError(f"precision={name} is invalid: it must be one of auto, {', '.join(DTYPES)}.")
    if name != "auto":
        return name
    if has_native_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"


def create_autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()}-thread CPU"
