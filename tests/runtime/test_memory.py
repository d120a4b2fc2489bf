"""Tests of the allocator settings and of memory measurement."""

import gc
import platform
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import segcore
from segcore.runtime import memory
from segcore.training.trainer import Trainer
from tests.fixtures.samples import FAST_SETTINGS

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def test_thread_reuses_freed_activations_without_page_faults():
    def count_page_faults_in_step():
        initial_count = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        activations = [torch.ones(5 << 20) for _ in range(20)]
        while activations:
            activations.pop()
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - initial_count

    memory.disable_malloc_trimming()
    with ThreadPoolExecutor(1) as pool:
        fault_counts = [pool.submit(count_page_faults_in_step).result() for _ in range(5)]
    assert min(fault_counts) < 100


def test_peak_memory_excludes_earlier_runs(data):
    def measure_peak_memory_gb(crop):
        result = segcore.train(data=data, steps=2, precision="fp32", **FAST_SETTINGS | {"crop": crop})
        return result["peak_memory_gb"]

    large_crop_gb = measure_peak_memory_gb(crop=640)
    small_crop_gb = measure_peak_memory_gb(crop=32)
    assert small_crop_gb > 0.1
    assert small_crop_gb < large_crop_gb - 0.2


def test_finished_trainers_are_garbage_collected(data):
    def count_trainers():
        return sum(type(instance) is Trainer for instance in gc.get_objects())

    gc.collect()
    initial_count = count_trainers()  # The compiled graphs of other tests can keep trainers alive.
    for _ in range(3):
        segcore.train(data=data, steps=1, **FAST_SETTINGS)
    assert count_trainers() <= initial_count + 1
