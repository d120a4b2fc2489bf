"""Tests of PyTorch's thread count while other processes use the CPU."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
import torch

from segcore.training import thread_count
from segcore.training.thread_count import CpuSample, ThreadCountController, count_available_cores, sample_cpu_times


@pytest.fixture(autouse=True)
def _use_four_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(1)


def simulate_thread_counts(monkeypatch, available_core_counts):
    """Return the thread count after each sampling interval, and after ``restore``."""
    samples = [CpuSample(-1e9, 0, 0)]
    monkeypatch.setattr(thread_count, "sample_cpu_times", lambda: samples[-1])
    controller = ThreadCountController(enabled=True)
    counts = []
    for core_count in available_core_counts:
        samples.append(CpuSample(-1e9, samples[-1].total_time + 2, samples[-1].available_time + 2 * core_count))
        controller.update()
        counts.append(torch.get_num_threads())
    controller.restore()
    return [*counts, torch.get_num_threads()]


def test_thread_count_follows_available_cores(monkeypatch):
    assert simulate_thread_counts(monkeypatch, [3.8, 3.2, 0.2, 7, 2]) == [4, 3, 1, 4, 2, 4]


def test_reduced_thread_count_is_logged_once(monkeypatch, capsys):
    simulate_thread_counts(monkeypatch, [3.8, 3.2, 0.2, 7, 2])
    assert capsys.readouterr().err.count("Other processes are using the CPU") == 1


def test_omp_num_threads_fixes_thread_count(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert simulate_thread_counts(monkeypatch, [1, 2]) == [4, 4, 4]


@pytest.mark.skipif(sys.platform != "linux" or os.nice(0) > 0, reason="requires Linux and a normal priority")
def test_busy_process_makes_its_core_unavailable():
    cores = os.sched_getaffinity(0)
    with ExitStack() as stack:
        os.sched_setaffinity(0, {min(cores)})
        stack.callback(os.sched_setaffinity, 0, cores)
        busy_process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(busy_process.kill)
        first = sample_cpu_times()
        time.sleep(0.5)
        last = sample_cpu_times()
    assert count_available_cores(first, last) < 0.5
