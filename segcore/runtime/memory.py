"""Tunes the memory allocators, and measures the memory usage of a run."""

import ctypes
import gc
import mmap
import platform
from functools import cache
from pathlib import Path

import torch

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

# These are the parameters of mallopt(3), from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4
_THREAD_HEAP_BYTES = 64 << 20


@cache
def disable_malloc_trimming() -> None:
    """Stop glibc from returning freed activations to the kernel, which causes page faults in every step."""
    if _GLIBC:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        # Ray trains in a thread, and glibc unmaps a thread's empty heap unless the padding is at least as large.
        _GLIBC.mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)


def reset_peak_memory(device: torch.device) -> None:
    """Free the memory of earlier runs in this process, so that ``get_peak_memory_bytes`` excludes it."""
    gc.collect()  # Finished runs are held by reference cycles, which can survive dozens of a sweep's trials.
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif _GLIBC:
        _GLIBC.malloc_trim(0)


def release_gpu_memory(device: torch.device) -> None:
    """Return a finished run's features and activations to the driver, for other processes on the GPU."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def get_available_gpu_bytes(device: torch.device, gpu_fraction: float) -> float:
    """Return the memory that this process can still allocate, within ``gpu_fraction`` of the GPU's total."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(free_bytes + cached_bytes, gpu_fraction * total_bytes)


def get_peak_memory_bytes(device: torch.device) -> int:
    """Return the peak memory usage since ``reset_peak_memory``.

    On a GPU, this counts tensors. On a CPU, it is the resident memory of the process without memory-mapped files, or
    0 on systems without glibc.
    """
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if not _GLIBC:
        return 0
    # After disable_malloc_trimming, freed memory stays resident, so the current usage is the peak.
    _, resident_pages, mapped_pages, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident_pages - mapped_pages) * mmap.PAGESIZE
