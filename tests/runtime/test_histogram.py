"""Tests of the GPU implementation of ``sum_by_bin``, run on a CPU."""

import pytest
import torch

from segcore.runtime.histogram import sum_by_bin


@pytest.mark.parametrize("bin_count", [1, 7, 65_280])
def test_gpu_histogram_equals_bincount(monkeypatch, bin_count):
    torch.manual_seed(0)
    values = torch.randint(9, (2, 1000))
    bins = torch.randint(bin_count, (2, 1000))
    expected = torch.stack([torch.bincount(bins[row], values[row], bin_count) for row in range(2)]).long()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert torch.equal(sum_by_bin(values, bins, bin_count), expected)
