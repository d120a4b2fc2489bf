"""Tests of drawing objects of rare classes."""

import numpy as np
import pytest

from segcore.data.mask_statistics import measure_mask
from segcore.data.object_sampling import ObjectSampler
from segcore.data.shards import Sample


@pytest.fixture
def mask():
    """A mask with an object of one pixel and an object of 100 pixels."""
    mask = np.zeros((32, 48), np.uint8)
    mask[0, 47] = 1
    mask[10:20, 10:20] = 1
    return mask


def sample_locations(mask, records, is_rare, count):
    sampler = ObjectSampler([Sample("", mask[..., None], mask)], records, np.array(is_rare))
    return [sampler.sample_location(np.random.default_rng(seed)) for seed in range(count)]


def test_points_lie_on_objects(mask):
    locations = sample_locations(mask, measure_mask(mask), [False, True], count=50)
    assert all(mask[y, x] for _, (x, y) in locations)


def test_small_and_large_objects_are_equally_likely(mask):
    locations = sample_locations(mask, measure_mask(mask), [False, True], count=400)
    assert np.mean([location.point == (47, 0) for location in locations]) == pytest.approx(0.5, abs=0.1)


def test_no_location_without_rare_class(mask):
    assert sample_locations(mask, measure_mask(mask), [False, False], count=1) == [None]


def test_no_location_if_resizing_erased_object(mask):
    assert sample_locations(np.zeros_like(mask), measure_mask(mask), [False, True], count=1) == [None]
