"""Counts the values and colors of a source's masks, because their encoding can only be inferred from all of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from segcore.data.prepare.inputs import MaskFile
from segcore.data.prepare.masks.decoding import MaskMode, RawMask
from segcore.data.prepare.masks.packed_colors import GRAY_MULTIPLIER, pack_rgb
from segcore.data.prepare.tiff_region import cache_open_tiffs
from segcore.errors import ImageDecodeError

# Smoothed masks can have millions of colors. Beyond this many, the rarest only count toward `pixel_count`.
MAX_COLOR_COUNT = 4096
MAX_READ_ERROR_COUNT = 3
MIN_SMOOTHED_COLOR_COUNT = 8
MIN_EDGE_COLOR_FRACTION = 0.75  # A color with more than this fraction of its pixels on edges is an edge color.
CONSECUTIVE_VALUE_TOLERANCE = 1.1  # Values are consecutive if their maximum is at most this times their number.
JPEG_HINT = "They are JPEG files, whose compression changes the labels. Export them again as PNG."
SMOOTHING_HINT = (
    "Their edges were smoothed or compressed. Export them again as PNG, and resize them only with nearest-neighbor "
    "interpolation."
)


class MaskFlag(Enum):
    """A property that at least one mask has."""

    LOSSY = auto()
    WHITE_IS_ZERO = auto()
    NONUNIFORM = auto()  # It has more than one value or color.
    FULL_COLOR = auto()  # It has RGB pixels that are not gray.
    REPEATED_PALETTE_COLOR = auto()  # Two of its palette indices have the same color.
    BOTH_1_AND_255 = auto()


@dataclass
class MaskStatistics:
    """Statistics of one or more masks. All colors are packed, and are those that an image viewer would display."""

    pixel_count: int = 0
    file_count: int = 0
    color_counts: Counter[int] = field(default_factory=Counter)
    # Pixels by gray level or palette index.
    value_counts: Counter[int] = field(default_factory=Counter)
    # By color, the pixels that differ from their upper or left neighbor.
    edge_pixel_counts: Counter[int] = field(default_factory=Counter)
    # By color, the name of one file that contains it.
    example_files: dict[int, str] = field(default_factory=dict)
    # The (index, color) pairs in use.
    palette_entries: set[tuple[int, int]] = field(default_factory=set)
    flags: set[MaskFlag] = field(default_factory=set)
    # The values that occur in a file that tags them as no-data.
    nodata_values: set[int] = field(default_factory=set)
    # The color of each file in which only the alpha channel varies.
    alpha_only_colors: set[int] = field(default_factory=set)
    # The files with consecutive values, by their maximum value.
    max_value_counts: Counter[int] = field(default_factory=Counter)
    read_errors: list[str] = field(default_factory=list)

    def merge(self, other: MaskStatistics) -> None:
        """Add ``other`` to these statistics, in place."""
        self.pixel_count += other.pixel_count
        self.file_count += other.file_count
        self.color_counts.update(other.color_counts)
        self.value_counts.update(other.value_counts)
        self.edge_pixel_counts.update(other.edge_pixel_counts)
        self.example_files = other.example_files | self.example_files
        self.palette_entries |= other.palette_entries
        self.flags |= other.flags
        self.nodata_values |= other.nodata_values
        self.alpha_only_colors |= other.alpha_only_colors
        self.max_value_counts.update(other.max_value_counts)
        self.read_errors = (self.read_errors + other.read_errors)[:MAX_READ_ERROR_COUNT]
        if len(self.color_counts) > 2 * MAX_COLOR_COUNT:
            self.color_counts = Counter(dict(self.color_counts.most_common(MAX_COLOR_COUNT)))
            self.edge_pixel_counts = Counter({color: self.edge_pixel_counts[color] for color in self.color_counts})
            self.example_files = {color: self.example_files[color] for color in self.color_counts}

    def get_value_color(self, value: int) -> int:
        """Return the color of a palette index or gray level."""
        return dict(self.palette_entries).get(value, value * GRAY_MULTIPLIER)

    def exclude_values(self, values: Sequence[int]) -> MaskStatistics:
        """Return a copy whose pixel, value and color counts omit ``values``."""
        colors = set(map(self.get_value_color, values))
        return replace(
            self,
            pixel_count=self.pixel_count - sum(self.value_counts[value] for value in values),
            value_counts=Counter({value: count for value, count in self.value_counts.items() if value not in values}),
            color_counts=Counter({color: count for color, count in self.color_counts.items() if color not in colors}),
        )

    @property
    def gray_level_counts(self) -> Counter[int] | None:
        """The pixel count of each displayed gray level, or None if any color is not gray."""
        if any(color % GRAY_MULTIPLIER for color in self.color_counts):
            return None
        return Counter({color // GRAY_MULTIPLIER: count for color, count in self.color_counts.items()})

    @property
    def has_consistent_indices(self) -> bool:
        """Whether a value means the same in every file: no file is in full color, and the palettes agree."""
        if MaskFlag.FULL_COLOR in self.flags:
            return False
        entry_count = len(self.palette_entries)
        has_unique_indices = len({index for index, _ in self.palette_entries}) == entry_count
        has_unique_colors = len({color for _, color in self.palette_entries}) == entry_count
        return has_unique_indices and (has_unique_colors or MaskFlag.REPEATED_PALETTE_COLOR in self.flags)

    @property
    def smoothing_hint(self) -> str | None:
        """The likely cause and its remedy if most colors occur only along edges, and otherwise None."""
        edge_color_count = sum(
            self.edge_pixel_counts[color] > MIN_EDGE_COLOR_FRACTION * count
            for color, count in self.color_counts.items()
        )
        if len(self.color_counts) < MIN_SMOOTHED_COLOR_COUNT or edge_color_count <= len(self.color_counts) / 2:
            return None
        return JPEG_HINT if MaskFlag.LOSSY in self.flags else SMOOTHING_HINT


def compute_mask_statistics(mode: MaskMode, masks: Sequence[MaskFile]) -> MaskStatistics:
    """Return the statistics of ``masks`` after conversion to ``mode``.

    An unreadable mask is skipped here, and reported when its shard is written.
    """
    statistics = MaskStatistics()
    with cache_open_tiffs():
        for mask in masks:
            try:
                statistics.merge(_measure_mask(mask.load().convert(mode), str(mask)))
            except ImageDecodeError as error:
                statistics.read_errors.append(f"{mask}: {error}")
    return statistics


def _count_pixels_by_code(codes: np.ndarray) -> Counter[int]:
    """Count the most frequent codes. Masks consist of long runs, so this sorts the runs instead of the pixels."""
    codes = codes.ravel()
    if not codes.size:
        return Counter()
    run_starts = np.concatenate([[0], np.flatnonzero(codes[1:] != codes[:-1]) + 1])
    run_lengths = np.diff(run_starts, append=codes.size)
    unique_codes, inverse = np.unique(codes[run_starts], return_inverse=True)
    counts = np.bincount(inverse, run_lengths).astype(np.int64)
    top_indices = np.argsort(-counts)[:MAX_COLOR_COUNT]
    return Counter(dict(zip(unique_codes[top_indices].tolist(), counts[top_indices].tolist(), strict=True)))


def _measure_mask(mask: RawMask, file_name: str) -> MaskStatistics:
    # A code is a packed color in an RGB mask, and the stored value in any other.
    codes = pack_rgb(mask.pixels) if mask.pixels.ndim == 3 else mask.pixels
    code_counts = _count_pixels_by_code(codes)
    inner_codes = codes[1:, 1:]
    is_edge = (inner_codes != codes[:-1, 1:]) | (inner_codes != codes[1:, :-1])
    edge_counts = _count_pixels_by_code(inner_codes[is_edge])

    statistics = MaskStatistics(pixel_count=codes.size, file_count=1)
    if mask.palette is not None:
        color_by_code = {index: int(pack_rgb(mask.palette[index : index + 1])[0]) for index in code_counts}
        statistics.palette_entries = set(color_by_code.items())
    elif mask.pixels.ndim == 2:
        color_by_code = {value: value * GRAY_MULTIPLIER for value in code_counts}
    else:
        color_by_code = {color: color for color in code_counts}
    for code, color in color_by_code.items():
        statistics.color_counts[color] += code_counts[code]
        statistics.edge_pixel_counts[color] += edge_counts[code]
        statistics.example_files[color] = file_name

    value_counts = code_counts if mask.pixels.ndim == 2 else statistics.gray_level_counts
    statistics.value_counts = value_counts or Counter()
    max_value = max(statistics.value_counts, default=0)
    if max_value <= len(statistics.value_counts.keys() - {0}) * CONSECUTIVE_VALUE_TOLERANCE:
        statistics.max_value_counts[max_value] += 1
    if mask.nodata is not None and mask.nodata in code_counts:
        statistics.nodata_values.add(mask.nodata)
    if len(code_counts) <= 1 and mask.has_varying_alpha:
        statistics.alpha_only_colors.update(code_counts)

    conditions = {
        MaskFlag.LOSSY: mask.is_lossy,
        MaskFlag.WHITE_IS_ZERO: mask.white_is_zero,
        MaskFlag.NONUNIFORM: len(code_counts) > 1,
        MaskFlag.FULL_COLOR: value_counts is None,
        MaskFlag.REPEATED_PALETTE_COLOR: len(statistics.color_counts) < len(code_counts),
        MaskFlag.BOTH_1_AND_255: statistics.value_counts.keys() >= {1, 255},
    }
    statistics.flags = {flag for flag, is_set in conditions.items() if is_set}
    return statistics
