"""Classes and label maps. After ``prepare``, a label map is ``uint8`` and holds class indices or ``IGNORE_INDEX``."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from pydantic import BaseModel

IGNORE_INDEX = 255
IGNORE_NAME = "__ignore__"  # This class name marks ignored pixels in annotation files.
MAX_CLASSES = 255
WILDCARD_VALUE = -1  # A class table row with this value matches every mask value that no other row has.

_BACKGROUND_COLOR = (64, 64, 72)
_FIRST_CLASS_COLOR = (255, 225, 25)
_GOLDEN_ANGLE_TURNS = 0.381966
_MAX_FLOAT32_COUNT = 2**24

Color = tuple[int, int, int]


class ClassInfo(BaseModel, frozen=True):
    """A class, with its display color and the value that encoded it in the source masks, if there was one."""

    name: str
    colour: Color
    source_value: int | None = None


@dataclass(frozen=True)
class ClassRow:
    """A row of a class table."""

    name: str
    colour: Color | None = None
    value: int | None = None
    ignore: bool = False


def generate_class_color(index: int) -> Color:
    """Return a default display color. Hues advance by the golden angle, so adjacent classes are easy to distinguish."""
    if index == 0:
        return _BACKGROUND_COLOR
    hue = (index - 1) * _GOLDEN_ANGLE_TURNS % 1
    saturation = 0.55 if index // 8 % 2 else 0.85
    value = 0.95 - index % 3 * 0.15
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, value)
    return round(red * 255), round(green * 255), round(blue * 255)


def recolor_first_class(classes: Sequence[ClassInfo]) -> list[ClassInfo]:
    """Return ``classes`` with yellow instead of the first class's default gray, unless that class is the background.

    In an overlay, dark gray resembles both shadows and ignored pixels.
    """
    first_class, *other_classes = classes
    if first_class.colour != _BACKGROUND_COLOR or is_background(first_class.name):
        return list(classes)
    return [first_class.model_copy(update={"colour": _FIRST_CLASS_COLOR}), *other_classes]


def is_background(name: str) -> bool:
    return name.lower().strip("_") in ("background", "bg")


def find_background_index(names: Sequence[str]) -> int | None:
    return next((index for index, name in enumerate(names) if is_background(name)), None)


def find_positive_class(names: Sequence[str], pixel_counts: Sequence[float] | np.ndarray) -> int | None:
    """Return the index of the foreground class of a binary task, or None unless there are exactly two classes.

    If neither class is named as the background, the class with fewer pixels is the foreground.
    """
    if len(names) != 2:
        return None
    background_index = find_background_index(names)
    if background_index is None:
        return int(np.argmin(pixel_counts))
    return 1 - background_index


def build_palette(classes: Sequence[ClassInfo]) -> np.ndarray:
    """Return the color of each label as ``uint8 [256, 3]``. Ignored pixels are black."""
    palette = np.zeros((256, 3), np.uint8)
    palette[: len(classes)] = [class_info.colour for class_info in classes]
    return palette


def count_pixel_values(values: np.ndarray) -> np.ndarray:
    """Return the number of pixels that have each value. The result has at least 256 entries."""
    # OpenCV is much faster than NumPy, but it counts in float32.
    if values.dtype != np.uint8 or values.size > _MAX_FLOAT32_COUNT:
        return np.bincount(values.ravel(), minlength=256)
    return cv2.calcHist([values], [0], None, [256], [0, 256]).ravel().astype(np.int64)
