"""Lowers PyTorch's CPU thread count while other processes occupy cores.

PyTorch's threads synchronize at a barrier in every operator. If one of them shares a core with another process, all the
others wait for its time slices, and training is several times slower than on fewer threads.
"""

import logging
import math
import os
import time
from typing import NamedTuple

import psutil
import torch

logger = logging.getLogger(__name__)


SAMPLING_SECONDS = 2.0


class CpuSample(NamedTuple):
    """Cumulative CPU times in seconds, for the cores that this process may use.

    Attributes:
        wall_time: The value of ``time.monotonic()``.
        total_time: The mean over the cores of their idle and busy time, which excludes a hypervisor's steal time.
        available_time: The sum over the cores of the time that this process used or could have used.
    """

    wall_time: float
    total_time: float
    available_time: float


def sample_cpu_times() -> CpuSample:
    all_cores = psutil.cpu_times(percpu=True)
    cores = [all_cores[index] for index in os.sched_getaffinity(0) if index < len(all_cores)] or all_cores
    # `nice` time counts as idle, because low-priority processes yield their cores.
    idle_time = sum(core.idle + core.iowait + core.nice for core in cores)
    busy_time = sum(core.user + core.system + core.irq + core.softirq for core in cores)
    # If this process has a low priority itself, the `nice` time already includes its user time.
    process_time = os.times().system if os.nice(0) > 0 else time.process_time()
    return CpuSample(time.monotonic(), (idle_time + busy_time) / len(cores), idle_time + process_time)


def count_available_cores(first: CpuSample, last: CpuSample) -> float:
    """Return the mean number of cores that other processes left free, or infinity if the system reports no times."""
    total_time = last.total_time - first.total_time
    if total_time <= 0:
        return math.inf
    return (last.available_time - first.available_time) / total_time


class ThreadCountController:
    """Keeps the thread count at the number of available cores. ``OMP_NUM_THREADS`` fixes the count instead."""

    def __init__(self, enabled: bool) -> None:
        self._max_count = torch.get_num_threads()
        is_fixed = self._max_count == 1 or "OMP_NUM_THREADS" in os.environ
        is_supported = hasattr(os, "sched_getaffinity")
        self._sample = sample_cpu_times() if enabled and is_supported and not is_fixed else None
        self._has_reported = False

    def update(self) -> None:
        """Adjust the thread count, at most once every ``SAMPLING_SECONDS``. Call this from the training thread."""
        if not self._sample or time.monotonic() - self._sample.wall_time < SAMPLING_SECONDS:
            return
        previous_sample = self._sample
        self._sample = sample_cpu_times()
        core_count = min(count_available_cores(previous_sample, self._sample), self._max_count)
        thread_count = max(round(core_count), 1)
        if thread_count == torch.get_num_threads():
            return
        torch.set_num_threads(thread_count)
        if not self._has_reported:
            self._has_reported = True
            logger.info(
                f"Other processes are using the CPU: training on {thread_count} of {self._max_count} threads for now. "
                "This changes rounding; set OMP_NUM_THREADS for bit-for-bit repeatable runs."
            )

    def restore(self) -> None:
        """Restore the thread count that was set when this controller was created."""
        if torch.get_num_threads() != self._max_count:
            torch.set_num_threads(self._max_count)
