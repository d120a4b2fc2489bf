"""Renders a grid of sample images from a prepared dataset, for ``segcore inspect``."""

from collections.abc import Callable

import numpy as np

from segcore.config.schema import Config
from segcore.data import sampler
from segcore.data.augmentation import Augmenter
from segcore.data.dataset import Dataset
from segcore.labels import ClassInfo
from segcore.render import visualization

COLUMN_COUNT = 5
CELL_SIZE = 280
MAX_DISPLAYED_BANDS = 15

Row = list[tuple[str, np.ndarray]]  # Each cell is a caption and an RGB image.


def render_dataset_sheet(dataset: Dataset, get_crop_size: Callable[[float], int]) -> bytes:
    """Return a PNG with label overlays from each split, followed by training crops with the default augmentation.

    Args:
        dataset: The dataset to draw samples from.
        get_crop_size: Maps the median shorter side of the training images to the side of a crop, both in pixels.
    """
    manifest = dataset.manifest
    rows = [_render_split_row(dataset, split_name) for split_name in manifest.splits]
    if "train" in manifest.splits:
        if manifest.bands:
            rows += _render_band_rows(dataset)
        rows += _render_crop_rows(dataset, get_crop_size(manifest.get_split("train").median_shorter_side))
    return visualization.encode_pillow_png(visualization.render_contact_sheet(rows, manifest.classes, side=CELL_SIZE))


def _render_label_overlay(image: np.ndarray, mask: np.ndarray, classes: list[ClassInfo]) -> np.ndarray:
    return visualization.render_overlay(visualization.convert_to_rgb8(image), mask, classes)


def _render_split_row(dataset: Dataset, split_name: str) -> Row:
    samples = dataset.get_split(split_name)
    row = []
    for index in samples.sample_indices(COLUMN_COUNT):
        name, image, mask = samples[index]
        row.append((f"{split_name}: {name}", _render_label_overlay(image, mask, dataset.manifest.classes)))
    return row


def _render_band_rows(dataset: Dataset) -> list[Row]:
    """Show each band of one training image separately."""
    samples = dataset.get_split("train")
    image = samples[samples.sample_indices(1)[0]].image
    cells = [
        (f"band {band + 1}", visualization.convert_to_rgb8(image[..., band : band + 1]))
        for band in range(min(image.shape[2], MAX_DISPLAYED_BANDS))
    ]
    return [cells[start : start + COLUMN_COUNT] for start in range(0, len(cells), COLUMN_COUNT)]


def _render_crop_rows(dataset: Dataset, crop_size: int) -> list[Row]:
    """Return a row with the first training crops of seed 0, and a row with their label overlays."""
    manifest = dataset.manifest
    samples = dataset.get_split("train")
    band_means, _ = manifest.compute_normalization()
    augmenter = Augmenter(Config().augment, tuple(255 * mean for mean in band_means))
    seed = 0
    crop_row = []
    overlay_row = []
    for position in range(COLUMN_COUNT):
        image = np.empty((crop_size, crop_size, manifest.scaler.band_count), manifest.scaler.dtype)
        mask = np.empty((crop_size, crop_size), np.uint8)
        sample = samples[sampler.get_sample_index(seed, position, len(samples))]
        augmenter(sample, sampler.create_augmentation_rng(seed, position), image, mask)
        crop_row.append(("augmented crop", visualization.convert_to_rgb8(image)))
        overlay_row.append(("labels of the crop", _render_label_overlay(image, mask, manifest.classes)))
    return [crop_row, overlay_row]
