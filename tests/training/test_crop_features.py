"""Tests of mapping augmented crops onto the feature maps of their frames."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from segcore import models
from segcore.config.sections import AugmentSettings
from segcore.data.augmentation import Augmenter
from segcore.data.shards import Sample
from segcore.models.dino_unet import FEATURE_STRIDE
from segcore.training.crop_features import FrameCrop, get_max_window_size, locate_crops
from tests.fixtures.samples import TINY_VIT_ARGS


def crop_frame(frame, crop_size, augment, rng):
    """Return an augmented crop of ``frame``: its image, its mask, which is zero inside the frame, and its source."""
    image = np.empty((*crop_size, 3), np.uint8)
    mask = np.empty(crop_size, np.uint8)
    sample = Sample("", frame, np.zeros(frame.shape[:2], np.uint8))
    warp = Augmenter(augment, (0, 0, 0))(sample, rng, image, mask)
    return image, mask, FrameCrop(0, frame, warp)


@given(st.integers(0, 10**6), st.sampled_from([(32, 32), (24, 48)]))
def test_crop_samples_features_at_its_frame_coordinates(seed, crop_size):
    """Each pixel and each feature holds its (x, y) in the frame, so the two must be equal after any warp."""
    frame_size = np.array([120, 200])
    map_size = np.array([9, 14])
    pixel_y, pixel_x = np.indices(frame_size)
    frame = np.dstack([pixel_x, pixel_y, pixel_x]).astype(np.uint8)
    cell_y, cell_x = (np.indices(map_size) + 0.5) * (frame_size / map_size)[:, None, None] - 0.5
    feature_map = torch.tensor(np.dstack([cell_x, cell_y]), dtype=torch.float32)

    augment = AugmentSettings(flip_vertical=True, turn=True, rotate=40, brightness=0, saturation=0, scale_max=1.5)
    image, mask, crop = crop_frame(frame, crop_size, augment, np.random.default_rng(seed))
    min_size = (1, 1) if seed % 2 else (11, 12)
    indices, crop_to_map = locate_crops([crop], [map_size], crop_size, min_size, FEATURE_STRIDE)

    # Sample the window at the center of each decoder cell, as the model does.
    windows = feature_map.flatten(0, 1)[torch.from_numpy(indices)].permute(0, 3, 1, 2)
    offset = FEATURE_STRIDE // 2
    rows, columns = np.mgrid[offset : crop_size[0] : FEATURE_STRIDE, offset : crop_size[1] : FEATURE_STRIDE]
    points = torch.tensor(np.dstack([columns, rows, np.ones_like(rows)]), dtype=torch.float32)
    grid = points @ torch.from_numpy(crop_to_map[0]).T
    sampled = F.grid_sample(windows, grid[None], padding_mode="border", align_corners=False)
    actual = sampled[0].permute(1, 2, 0).numpy()

    expected = image[rows, columns, :2].astype(float)
    # Near the frame's edge, pixels blend with the fill color and features are clamped.
    is_interior = cv2.dilate(mask, np.ones((3, 3)))[rows, columns] == 0
    is_interior &= (expected > 9).all(axis=2) & (expected < frame_size[::-1] - 9).all(axis=2)
    assert np.abs(actual - expected)[is_interior].max(initial=0) < 2


@pytest.mark.parametrize("seed", range(20))
def test_max_window_size_bounds_every_crop(seed):
    rng = np.random.default_rng(seed)
    network = models.create("dino-unet", 2, **TINY_VIT_ARGS, zoom=rng.uniform(0.5, 3), window=64)
    frame_sizes = rng.integers(20, 300, (3, 2)).tolist()
    crop_size = rng.integers(16, 100, 2).tolist()
    augment = AugmentSettings(scale_min=rng.uniform(0.4, 1.1), turn=seed % 2, rotate=[0, 10, 180][seed % 3])
    max_size = get_max_window_size(network, frame_sizes, crop_size, augment)
    for frame_size in frame_sizes * 20:
        _, _, crop = crop_frame(np.zeros((*frame_size, 3), np.uint8), crop_size, augment, rng)
        map_size = network.get_map_size(frame_size)
        indices, _ = locate_crops([crop], [map_size], crop_size, max_size, network.feature_stride)
        assert indices.shape[1:] == max_size
