"""Converts between RGB triples and packed ``0xRRGGBB`` integers, which can be counted and used as lookup indices."""

import numpy as np

from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.labels import Color

GRAY_MULTIPLIER = 0x010101  # A gray level times this is its packed color.


def pack_rgb(colors: np.ndarray) -> np.ndarray:
    """Pack RGB colors of shape ``[..., 3]`` into int32 values of shape ``[...]``."""
    packed = colors[..., 0].astype(np.int32)
    for channel in (1, 2):
        packed <<= 8
        packed |= colors[..., channel]
    return packed


def unpack_rgb(packed: int) -> Color:
    return packed >> 16, (packed >> 8) & 255, packed & 255


def pack_table_colors(table: ClassTable) -> list[int]:
    """Return the packed color of each row. Every row must have a color."""
    return pack_rgb(np.array([row.colour for row in table.rows])).tolist()
