"""Tests of U-Net and DSSC-UNet."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segcore import models
from segcore.models.dssc_unet import merge_by_parity, split_by_parity

SMALL_SIZES = st.integers(1, 5)


@pytest.mark.parametrize(
    ("name", "trainable_count", "total_count"),
    [
        ("dssc-unet", 10_228_179, 10_234_963),
        ("dssc-unet-k4", 18_149_491, 18_156_275),
        ("unet", 7_070_867, 7_076_755),
        ("unet-k4", 13_298_483, 13_304_371),
    ],
)
def test_parameter_count_matches_paper(name, trainable_count, total_count):
    assert models.count_parameters(models.create(name, 19)) == (trainable_count, total_count)


@given(SMALL_SIZES, SMALL_SIZES, SMALL_SIZES, SMALL_SIZES)
def test_split_by_parity_selects_pixels(batch_size, channels, height, width):
    x = torch.randn(batch_size, channels, 2 * height, 2 * width)
    downsampled, skip = split_by_parity(x)
    assert torch.equal(downsampled, torch.cat([x[..., 0::2, 0::2], x[..., 1::2, 1::2]], dim=1))
    assert torch.equal(skip[0].permute(0, 3, 1, 2), x[..., 0::2, 1::2])


@given(SMALL_SIZES, SMALL_SIZES, SMALL_SIZES, SMALL_SIZES)
def test_merge_by_parity_inverts_split(batch_size, channels, height, width):
    x = torch.randn(batch_size, channels, 2 * height, 2 * width)
    assert torch.equal(merge_by_parity(*split_by_parity(x)), x)
