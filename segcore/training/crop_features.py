"""Maps training crops onto the feature maps of the frames (whole training images) that they were cropped from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from segcore.config.sections import AugmentSettings
from segcore.models.base import CachedEncoderModel


class FrameCrop(NamedTuple):
    """The source of one crop of a batch.

    Attributes:
        frame_index: The frame's index in the train split.
        image: The whole frame.
        warp: The ``[2, 3]`` affine transform from a crop pixel's ``(x, y, 1)`` to its ``(x, y)`` in the frame.
    """

    frame_index: int
    image: np.ndarray
    warp: np.ndarray


def locate_crops(
    crops: Sequence[FrameCrop],
    map_sizes: Sequence[Sequence[int]],
    crop_size: Sequence[int],
    min_size: Sequence[int],
    stride: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the window of each frame's feature map that its crop covers.

    Args:
        crops: The crops of one batch.
        map_sizes: The height and width of each frame's map.
        crop_size: The height and width of the crops.
        min_size: The minimum height and width of the windows.
        stride: The model's ``feature_stride``.

    Returns:
        The windows, as int64 indices of shape ``[N, h, w]`` into each flattened map, and the transforms for
        ``EncoderFeatures.crop_to_map``.
    """
    # All arrays in this function have x before y.
    cell_counts = np.array(map_sizes)[:, ::-1]
    frame_sizes = np.array([crop.image.shape[1::-1] for crop in crops])

    # In a warp, 0 is the center of the first pixel. In `crop_to_cell`, 0 is the outer edge of the first pixel or cell.
    crop_to_cell = np.stack([crop.warp for crop in crops])
    crop_to_cell[..., 2] = crop_to_cell @ (-0.5, -0.5, 1) + 0.5
    crop_to_cell *= (cell_counts / frame_sizes)[..., None]

    corner_cells = crop_to_cell @ _get_corner_points(crop_size, stride) - 0.5
    first_cells = np.floor(corner_cells.min(axis=2)).clip(0, cell_counts - 1).astype(np.int64)
    last_cells = np.ceil(corner_cells.max(axis=2)).clip(0, cell_counts - 1).astype(np.int64)
    window_size = np.maximum((last_cells - first_cells + 1).max(axis=0), min_size[::-1])

    column_counts = cell_counts[:, 0, None]
    row_counts = cell_counts[:, 1, None]
    columns = np.minimum(first_cells[:, 0, None] + np.arange(window_size[0]), column_counts - 1)
    rows = np.minimum(first_cells[:, 1, None] + np.arange(window_size[1]), row_counts - 1)
    indices = (rows * column_counts)[:, :, None] + columns[:, None]

    crop_to_cell[..., 2] -= first_cells
    crop_to_map = crop_to_cell * (2 / window_size)[:, None] - (0, 0, 1)
    return indices, crop_to_map.astype(np.float32)


def _get_corner_points(crop_size: Sequence[int], stride: int) -> np.ndarray:
    """Return the four outermost points of a crop at which the decoder samples features, as ``(x, y, 1)`` columns."""
    height, width = crop_size
    margin = stride / 2
    right = math.ceil(width / stride) * stride - margin
    bottom = math.ceil(height / stride) * stride - margin
    return np.array([(x, y, 1) for x in (margin, right) for y in (margin, bottom)]).T


def get_max_window_size(
    network: CachedEncoderModel,
    frame_sizes: Sequence[Sequence[int]],
    crop_size: Sequence[int],
    augment: AugmentSettings,
) -> tuple[int, int]:
    """Return a height and width that bound the window of any crop, so that all batches can have the same shape."""
    # `extent` is the crop's bounding box in pixels, after padding, quarter turns and rotation.
    extent = np.ceil(np.array(crop_size) / network.feature_stride) * network.feature_stride
    if augment.turn:
        extent[:] = extent.max()
    max_sine = math.sin(math.radians(min(augment.rotate, 90)))
    extent = np.minimum(extent + extent[::-1] * max_sine, math.hypot(*extent))

    cell_counts = np.array([network.get_map_size(size) for size in frame_sizes])
    min_frame_sizes = np.maximum(np.round(np.array(frame_sizes) * min(augment.scale_min, 1)), 1)
    window_sizes = np.ceil(extent * cell_counts / min_frame_sizes) + 2  # Interpolation reads one more cell per side.
    height, width = np.minimum(window_sizes, cell_counts).max(axis=0)
    return int(height), int(width)
