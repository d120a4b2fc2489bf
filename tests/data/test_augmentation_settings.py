"""Tests of the optional geometric and color augmentations."""

import numpy as np
import pytest

from segcore.config.sections import AugmentSettings
from segcore.data.augmentation import Augmenter
from segcore.data.shards import Sample
from segcore.labels import IGNORE_INDEX
from tests.fixtures.samples import SAMPLE_COLORS, make_block_mask

IDENTITY_SETTINGS = {"scale_min": 1, "scale_max": 1, "flip": False, "brightness": 0, "saturation": 0}
GEOMETRIC_SETTINGS = [{"flip_vertical": True}, {"turn": True}, {"rotate": 30}]
COLOR_SETTING_NAMES = ["contrast", "colour", "blur", "noise"]
SEEDS = range(8)


def augment_sample(seed, **overrides):
    """Return an augmented crop of an image that has one color per class."""
    source_mask = make_block_mask(0, (48, 64))
    source = Sample("", SAMPLE_COLORS[source_mask], source_mask)
    crop = Sample("", np.empty((24, 40, 3), np.uint8), np.empty((24, 40), np.uint8))
    augmenter = Augmenter(AugmentSettings(**IDENTITY_SETTINGS | overrides), (100, 100, 100))
    augmenter(source, np.random.default_rng(seed), crop.image, crop.mask)
    return crop


@pytest.mark.parametrize("overrides", GEOMETRIC_SETTINGS)
def test_geometric_augmentation_keeps_mask_aligned_with_image(overrides):
    for seed in SEEDS:
        crop = augment_sample(seed, **overrides)
        color_distances = np.abs(crop.image[..., None, :] - SAMPLE_COLORS[:3].astype(int)).sum(-1)
        is_aligned = color_distances.argmin(-1) == crop.mask
        assert is_aligned[crop.mask != IGNORE_INDEX].mean() > 0.95


@pytest.mark.parametrize("overrides", GEOMETRIC_SETTINGS)
def test_geometric_augmentation_changes_mask(overrides):
    assert any((augment_sample(seed, **overrides).mask != augment_sample(seed).mask).any() for seed in SEEDS)


@pytest.mark.parametrize("name", COLOR_SETTING_NAMES)
def test_color_augmentation_preserves_mask(name):
    for seed in SEEDS:
        assert np.array_equal(augment_sample(seed, **{name: 0.9}).mask, augment_sample(seed).mask)


@pytest.mark.parametrize("name", COLOR_SETTING_NAMES)
def test_color_augmentation_changes_image(name):
    assert any((augment_sample(seed, **{name: 0.9}).image != augment_sample(seed).image).any() for seed in SEEDS)


def test_unscaled_crops_are_not_interpolated():
    """The source image has only two pixel values, so a third value shows interpolation."""
    crops = [augment_sample(seed, scale_max=2, unscaled_share=0.5) for seed in range(60)]
    unscaled_count = sum(len(np.unique(crop.image)) <= 2 for crop in crops)
    assert 20 < unscaled_count < 40
