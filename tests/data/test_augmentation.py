"""Tests of geometric, copy-paste and color augmentation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segcore.config.sections import AugmentSettings
from segcore.data.augmentation import Augmenter, CopyPasteSampler
from segcore.data.shards import Sample
from tests.fixtures.samples import SAMPLE_COLORS, make_block_mask

NO_SCALING_OR_JITTER = {"scale_min": 1, "scale_max": 1, "brightness": 0, "saturation": 0}


def make_sample(mask):
    """Return a sample in which each pixel has the color of its class."""
    return Sample("", SAMPLE_COLORS[mask], mask)


def augment_sample(settings, sample, seed, crop_size, paste_sampler=None, corner=False):
    """Return the image and the mask of one random crop."""
    image = np.empty((*crop_size, 3), np.uint8)
    mask = np.empty(crop_size, np.uint8)
    augmenter = Augmenter(settings, (0, 0, 0), paste_sampler)
    augmenter(sample, np.random.default_rng(seed), image, mask, corner)
    return image, mask


@given(
    seed=st.integers(0, 9999),
    height=st.integers(8, 90),
    width=st.integers(8, 90),
    source_size=st.sampled_from([(40, 48), (64, 32)]),
)
def test_image_and_mask_stay_aligned(seed, height, width, source_size):
    settings = AugmentSettings(scale_min=0.5, scale_max=2, brightness=0, saturation=0)
    image, mask = augment_sample(settings, make_sample(make_block_mask(seed, source_size)), seed, (height, width))
    assert set(np.unique(mask)) <= {0, 1, 2, 255}
    for label in range(3):
        has_unblended_color = (image == SAMPLE_COLORS[label]).all(axis=2)
        assert (mask[has_unblended_color] == label).all()


def test_unscaled_crop_is_exact_copy_or_horizontal_flip():
    sample = make_sample(make_block_mask(0))
    settings = AugmentSettings(**NO_SCALING_OR_JITTER)
    images = {augment_sample(settings, sample, seed, (40, 48))[0].tobytes() for seed in range(9)}
    assert images == {sample.image.tobytes(), sample.image[:, ::-1].tobytes()}


def test_corner_crops_are_the_four_unscaled_corners():
    sample = make_sample(make_block_mask(0))
    settings = AugmentSettings(flip=False)
    masks = {augment_sample(settings, sample, seed, (30, 30), corner=True)[1].tobytes() for seed in range(40)}
    assert masks == {sample.mask[top : top + 30, left : left + 30].tobytes() for top in (0, 10) for left in (0, 18)}


@given(seed=st.integers(0, 9999), left=st.integers(0, 57))
def test_rare_class_is_pasted_at_its_rows_from_any_column(seed, left):
    source_mask = np.ones((32, 64), np.uint8)
    source_mask[10:14, left : left + 7] = 2
    paste_sampler = CopyPasteSampler([make_sample(source_mask)], pixel_counts=[500, 490, 10], rare_below=1 / 3)
    settings = AugmentSettings(**NO_SCALING_OR_JITTER, paste_share=1)
    background = make_sample(np.zeros((32, 64), np.uint8))

    image, mask = augment_sample(settings, background, seed, (32, 16), paste_sampler)

    assert set(mask.flat) == {0, 2}
    assert set(mask.nonzero()[0]) == {10, 11, 12, 13}
    np.testing.assert_array_equal(image, SAMPLE_COLORS[mask])


def test_nothing_is_pasted_without_rare_classes():
    paste_sampler = CopyPasteSampler([make_sample(make_block_mask(0))], pixel_counts=[50, 35, 15], rare_below=1 / 3)
    assert paste_sampler.sample_source(np.random.default_rng(0)) is None


def test_brightness_and_saturation_span_their_ranges():
    color = (150, 100, 50)
    luma_weights = np.array([0.299, 0.587, 0.114])
    sample = Sample("", np.full((8, 8, 3), color, np.uint8), np.zeros((8, 8), np.uint8))
    settings = AugmentSettings(brightness=0.2, saturation=0.3)

    pixels = np.array([augment_sample(settings, sample, seed, (4, 4))[0][1, 1] for seed in range(200)], float)

    brightness = (pixels @ luma_weights) / (color @ luma_weights)
    saturation = (pixels[:, 0] - pixels[:, 2]) / (color[0] - color[2]) / brightness
    assert (brightness.min(), brightness.max()) == pytest.approx((0.8, 1.2), abs=0.03)
    assert (saturation.min(), saturation.max()) == pytest.approx((0.7, 1.3), abs=0.03)


@given(
    seed=st.integers(0, 9999),
    point=st.tuples(st.integers(0, 199), st.integers(0, 59)),
    crop_size=st.tuples(st.integers(16, 80), st.integers(16, 80)),
)
def test_crop_contains_required_point(seed, point, crop_size):
    settings = AugmentSettings(scale_min=0.75, scale_max=1.3, flip_vertical=True, turn=True)
    sample = make_sample(np.zeros((60, 200), np.uint8))
    image = np.empty((*crop_size, 3), np.uint8)
    mask = np.empty(crop_size, np.uint8)
    matrix = Augmenter(settings, (0, 0, 0))(sample, np.random.default_rng(seed), image, mask, required_point=point)
    x, y = np.linalg.solve(matrix[:, :2], point - matrix[:, 2])
    assert -0.5 < x < crop_size[1] - 0.5
    assert -0.5 < y < crop_size[0] - 0.5
