"""Tests that need the spatial layout of the masks as well as their statistics. Each reads only a sample of masks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal

import cv2
import numpy as np

from segcore.data.prepare.inputs import MaskFile
from segcore.data.prepare.masks import binary_masks
from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.masks.decoding import CHANNEL_MODES, MaskMode
from segcore.data.prepare.masks.value_statistics import MaskFlag, MaskStatistics
from segcore.data.subsampling import sample_evenly
from segcore.errors import ImageDecodeError
from segcore.labels import WILDCARD_VALUE

SAMPLED_MASK_COUNT = 16
SAMPLED_VALUE_COUNT = 12  # Per mask.

# Class indices stay below this value, or below twice their number.
SMALL_INDEX_LIMIT = 32

INSTANCE_COUNT_THRESHOLD = 20  # Up to this many distinct values could equally be classes.
MIN_CONSECUTIVE_FILE_FRACTION = 0.8  # Of instance masks, at least this fraction has consecutive values.
MIN_SINGLE_COMPONENT_FRACTION = 0.8  # Of instance IDs, at least this fraction is one connected component.

MIN_THIN_VALUE_EDGE_FRACTION = 0.6  # A value with no more than this fraction of its pixels on edges fills areas.
MIN_INTERPOLATED_PIXEL_COUNT = 20
MIN_INTERPOLATED_FRACTION = 0.95  # Of a value's pixels, the fraction that has both a lower and a higher neighbor.

_KERNEL_3X3 = np.ones((3, 3), np.uint8)


def _iter_sampled_masks(masks: Sequence[MaskFile], mode: MaskMode) -> Iterator[np.ndarray]:
    """Yield the first channel of evenly sampled masks, shape ``[H, W]``. Unreadable masks are skipped."""
    for mask in sample_evenly(masks, SAMPLED_MASK_COUNT):
        with suppress(ImageDecodeError):
            yield np.ascontiguousarray(np.atleast_3d(mask.load().convert(mode).pixels)[..., 0])


def detect_mask_mode(statistics: MaskStatistics, masks: Sequence[MaskFile], table: ClassTable | None) -> MaskMode:
    """Return how to extract the labels from ``masks``, whose ``statistics`` are those of the "raw" mode."""
    if statistics.alpha_only_colors:
        has_one_color = len(statistics.alpha_only_colors) == 1 and MaskFlag.NONUNIFORM not in statistics.flags
        return "alpha" if has_one_color else "transparent_as_black"
    if _has_jpeg_binary_masks(statistics, masks) or _has_antialiased_binary_masks(statistics, masks, table):
        return "threshold"
    if MaskFlag.FULL_COLOR in statistics.flags and not (table and table.has_only_colors):
        return _find_index_channel(statistics) or "raw"
    return "raw"


def _has_jpeg_binary_masks(statistics: MaskStatistics, masks: Sequence[MaskFile]) -> bool:
    level_counts = statistics.gray_level_counts
    if MaskFlag.LOSSY not in statistics.flags or not level_counts or len(level_counts) <= 2:
        return False
    black_level = max(range(binary_masks.JPEG_MAX_BLACK_LEVEL + 1), key=lambda level: level_counts[level])
    if black_level != 0 or max(level_counts) < binary_masks.JPEG_MIN_WHITE_LEVEL:
        return False
    return binary_masks.is_jpeg_binary(list(_iter_sampled_masks(masks, "raw")))


def _has_antialiased_binary_masks(
    statistics: MaskStatistics, masks: Sequence[MaskFile], table: ClassTable | None
) -> bool:
    binary_values = (None, 0, 1, 255, WILDCARD_VALUE)
    if table and (len(table.rows) != 2 or any(row.value not in binary_values for row in table.rows)):
        return False
    # The statistics rule out most sources, so that no mask has to be read again.
    level_counts = statistics.gray_level_counts
    if not level_counts or len(level_counts) < binary_masks.ANTIALIASED_MIN_GRAY_LEVEL_COUNT + 2:
        return False
    if max(level_counts) < binary_masks.ANTIALIASED_MIN_WHITE_LEVEL:
        return False
    return binary_masks.is_antialiased_binary([mask for mask in _iter_sampled_masks(masks, "red") if mask.any()])


def _find_index_channel(statistics: MaskStatistics) -> MaskMode | None:
    """Return the color channel that holds class indices while the other two are zero, if there is one."""
    colors = statistics.color_counts
    for mode, shift in zip(CHANNEL_MODES, (16, 8, 0), strict=True):
        if any(color & ~(255 << shift) for color in colors):
            continue
        max_index = max({color >> shift for color in colors} - {255}, default=0)
        if 0 < max_index < max(SMALL_INDEX_LIMIT, 2 * len(colors)):
            return mode
    return None


def detect_instance_masks(
    statistics: MaskStatistics, masks: Sequence[MaskFile], mode: MaskMode
) -> Literal["yes", "maybe", "no"]:
    """Return whether the mask values are instance IDs rather than classes.

    An instance ID covers one connected component. The IDs either restart in each mask, so that the maximum varies
    between masks, or continue across the data set.
    """
    if MaskFlag.FULL_COLOR in statistics.flags:
        return "no"
    has_many_values = len(statistics.value_counts) > INSTANCE_COUNT_THRESHOLD
    max_values = sorted(statistics.max_value_counts.keys() - {0})
    has_per_mask_ids = (
        statistics.max_value_counts.total() >= MIN_CONSECUTIVE_FILE_FRACTION * statistics.file_count
        and len(max_values) >= min(3, statistics.file_count)
        and max_values[-1] >= 4
    )
    has_global_ids = len(statistics.value_counts) > 255 or (
        has_many_values and MaskFlag.LOSSY not in statistics.flags and max(statistics.value_counts) > 255
    )
    if not (has_per_mask_ids or has_global_ids) or not _has_single_component_values(masks, mode):
        return "no"
    has_similar_maxima = has_per_mask_ids and max_values[0] >= max_values[-1] / 2
    return "yes" if has_many_values and not has_similar_maxima else "maybe"


def _has_single_component_values(masks: Sequence[MaskFile], mode: MaskMode) -> bool:
    """Return whether most nonzero values cover exactly one connected component of their mask."""
    is_single_component = []
    for mask in _iter_sampled_masks(masks, mode):
        for value in sample_evenly(np.unique(mask[mask > 0]).tolist(), SAMPLED_VALUE_COUNT):
            label_count, _ = cv2.connectedComponents((mask == value).view(np.uint8))
            is_single_component.append(label_count == 2)  # OpenCV counts the background too.
    return bool(is_single_component and np.mean(is_single_component) >= MIN_SINGLE_COMPONENT_FRACTION)


def find_interpolated_values(statistics: MaskStatistics, masks: Sequence[MaskFile], mode: MaskMode) -> list[int]:
    """Return the values that occur only between a lower and a higher value, as after resizing with interpolation."""
    candidates = []
    for value in sorted(statistics.value_counts)[1:-1]:
        edge_pixel_count = statistics.edge_pixel_counts[statistics.get_value_color(value)]
        if edge_pixel_count > MIN_THIN_VALUE_EDGE_FRACTION * statistics.value_counts[value]:
            candidates.append(value)
    if not candidates:
        return []

    total_counts = np.zeros(2**16)
    intermediate_counts = np.zeros(2**16)
    for mask in _iter_sampled_masks(masks, mode):
        is_intermediate = (cv2.erode(mask, _KERNEL_3X3) < mask) & (mask < cv2.dilate(mask, _KERNEL_3X3))
        total_counts += np.bincount(mask.ravel(), minlength=2**16)
        intermediate_counts += np.bincount(mask[is_intermediate], minlength=2**16)
    return [
        value
        for value in candidates
        if total_counts[value] >= MIN_INTERPOLATED_PIXEL_COUNT
        and intermediate_counts[value] > MIN_INTERPOLATED_FRACTION * total_counts[value]
    ]
