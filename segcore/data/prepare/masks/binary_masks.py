"""Recognizes black-and-white masks to which JPEG compression or antialiasing has added intermediate grays.

Such grays occur only along edges, whereas a third class would fill areas.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from segcore.data.prepare.masks.decoding import BINARY_THRESHOLD
from segcore.labels import count_pixel_values

JPEG_MAX_BLACK_LEVEL = 24
JPEG_MIN_WHITE_LEVEL = 231
JPEG_MAX_GRAY_AREA_FRACTION = 1e-4
ANTIALIASED_MIN_WHITE_LEVEL = 230
ANTIALIASED_MIN_GRAY_LEVEL_COUNT = 3


def _count_interior_gray_pixels(mask: np.ndarray, black_level: int, white_level: int, kernel_size: int) -> int:
    """Count the pixels whose whole square neighborhood lies strictly between the two levels."""
    is_gray = (mask > black_level) & (mask < white_level)
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    return int(np.count_nonzero(cv2.erode(is_gray.view(np.uint8), kernel)))


def is_jpeg_binary(masks: Sequence[np.ndarray]) -> bool:
    """Return whether the ``[H, W]`` masks are black and white apart from JPEG artifacts."""
    gray_area = sum(
        _count_interior_gray_pixels(mask, JPEG_MAX_BLACK_LEVEL, JPEG_MIN_WHITE_LEVEL, kernel_size=3) for mask in masks
    )
    return gray_area <= JPEG_MAX_GRAY_AREA_FRACTION * sum(mask.size for mask in masks)


def is_antialiased_binary(masks: Sequence[np.ndarray]) -> bool:
    """Return whether the ``[H, W]`` masks are black and white, with a range of grays along their edges only."""
    if not masks or any(mask.dtype != np.uint8 for mask in masks):
        return False
    levels = np.flatnonzero(sum(count_pixel_values(mask) for mask in masks))
    white_level = int(levels[-1])
    if levels[0] > 0 or white_level < ANTIALIASED_MIN_WHITE_LEVEL:
        return False
    grays = levels[(levels > 0) & (levels < 255)]
    if len(grays) < ANTIALIASED_MIN_GRAY_LEVEL_COUNT or not grays[0] < BINARY_THRESHOLD <= grays[-1]:
        return False
    return not any(_count_interior_gray_pixels(mask, 0, white_level, kernel_size=5) for mask in masks)
