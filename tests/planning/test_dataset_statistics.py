"""Tests for the dataset statistics, and for the choices that the automatic plan derives from them."""

from pathlib import Path

import numpy as np
import pytest

from segcore.config.parsing import build_config
from segcore.data.resolve import resolve_dataset
from segcore.planning.auto_config import build_auto_config
from segcore.planning.dataset_statistics import compute_dataset_statistics
from segcore.planning.hardware import Hardware
from segcore.planning.label_safety import check_label_safety
from tests.fixtures.samples import make_block_mask, make_image_from_mask, save_image

CPU = Hardware(has_gpu=False)


def write_masks(directory, masks, first_seed=0):
    for seed, mask in enumerate(masks, first_seed):
        save_image(Path(directory, f"images/{seed}.png"), make_image_from_mask(mask, seed), compress_level=0)
        save_image(Path(directory, f"masks/{seed}.png"), mask)


def compute_statistics():
    return compute_dataset_statistics(*resolve_dataset("data"), resize=None, cache_gb=None)


def compute_binary_statistics(mask):
    """Return the statistics of two images with ``mask``, whose classes are "background" and "cell"."""
    write_masks("data/train", [mask])
    write_masks("data/val", [mask], first_seed=1)
    Path("data/classes.txt").write_text("background\ncell")
    return compute_statistics()


def test_statistics_are_measured_from_masks():
    masks = np.zeros((10, 100, 120), np.uint8)
    for index, mask in enumerate(masks):
        mask[:20] = 1
        mask[30:, 10 * index + 5 : 10 * index + 8] = 2
    write_masks("data", masks)
    statistics = compute_statistics()
    assert statistics.vertical_asymmetry == "class 1 has a consistent vertical position"
    assert statistics.horizontal_asymmetry is None
    assert statistics.min_image_count == 10
    assert statistics.class_widths["class 2"] == pytest.approx(3, rel=0.3)


def test_class_only_in_val_is_not_reported_as_rarest():
    train_mask = np.zeros((40, 48), np.uint8)
    train_mask[:10] = 1
    write_masks("data/train", [train_mask] * 3)
    write_masks("data/val", [make_block_mask(0)], first_seed=3)
    statistics = compute_statistics()
    _, reasons = build_auto_config(build_config({}), statistics, CPU)
    assert "class 2" in statistics.class_widths  # Downscaling must preserve it for validation.
    assert "loss.class_weights=inverse-fourth-root: class 1 has 25.0% of the pixels" in reasons


def test_class_order_in_val_video_is_not_horizontal_asymmetry():
    mask = np.zeros((32, 64), np.uint8)
    mask[10:20, 5:15] = 1
    mask[10:20, 30:40] = 2
    write_masks("data/train", [mask, mask[:, ::-1]])
    write_masks("data/val", [np.roll(mask, frame // 2, axis=1) for frame in range(40)], first_seed=2)
    assert compute_statistics().horizontal_asymmetry is None


def test_thin_background_structure_prevents_downscaling():
    mask = np.ones((720, 720), np.uint8)
    mask[100:160] = 0  # This membrane makes the class wide enough on average.
    mask[400, 100:300] = 0
    statistics = compute_binary_statistics(mask)
    config, _ = build_auto_config(build_config({}), statistics, CPU)
    assert config.shrink == 1
    _, warnings = check_label_safety(build_config({"shrink": 2}), statistics)
    assert "an object of background is 1.3 pixels wide" in warnings[-1]


def test_gap_in_wide_background_allows_downscaling():
    mask = np.zeros((720, 720), np.uint8)
    mask[100:400, 100:400] = 1
    mask[250, 150:350] = 0
    config, _ = build_auto_config(build_config({}), compute_binary_statistics(mask), CPU)
    assert config.shrink == 2
