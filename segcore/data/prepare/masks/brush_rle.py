"""Decodes the run-length encoding in which Label Studio stores a brush region, as a flattened RGBA image.

The encoding is a big-endian bit stream. Its header has the number of values (32 bits), the bits per value (5 bits) and
four alternative widths of a run's length field (4 bits each). A run has a repeat flag (1 bit), the index of its length
field's width (2 bits), its length, and then one repeated value or all of its values. Widths and lengths are stored
minus one.
"""

import math

import numpy as np

_CHANNEL_COUNT = 4


class _BitReader:
    def __init__(self, content: bytes) -> None:
        self._bits = format(int.from_bytes(content), f"0{8 * len(content)}b")
        self._position = 0

    def read_integer(self, bit_count: int) -> int:
        start = self._position
        self._position += bit_count
        if self._position > len(self._bits):
            raise ValueError("its run-length encoding is truncated")
        return int(self._bits[start : self._position], 2)


def decode_brush_alpha(content: bytes, size: tuple[int, int]) -> np.ndarray:
    """Return the alpha channel as ``uint8`` of shape ``size``, or raise ``ValueError`` if ``content`` is invalid."""
    reader = _BitReader(content)
    value_count = reader.read_integer(32)
    if value_count != _CHANNEL_COUNT * math.prod(size):
        raise ValueError(f"its run-length encoding has {value_count:,} values, which is not 4 for each pixel")
    value_width = reader.read_integer(5) + 1
    length_widths = [reader.read_integer(4) + 1 for _ in range(4)]

    values: list[int] = []
    run_ends = [0]
    while run_ends[-1] < value_count:
        is_repeated = reader.read_integer(1)
        length = reader.read_integer(length_widths[reader.read_integer(2)]) + 1
        for run_length in [length] if is_repeated else [1] * length:
            values.append(reader.read_integer(value_width))
            run_ends.append(run_ends[-1] + run_length)
    # Alpha is the last channel, so the number of alpha values before a position is the number of complete pixels.
    alpha_counts = np.diff(np.minimum(run_ends, value_count) // _CHANNEL_COUNT)
    return np.array(values, np.uint8).repeat(alpha_counts).reshape(size)
