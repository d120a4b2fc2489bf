"""The mapping from the values or colors of a source's masks to labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import cv2
import numpy as np

from segcore.data.prepare.masks.class_table_parser import SPECIAL_VALUES, ClassTable
from segcore.data.prepare.masks.decoding import MaskMode, RawMask
from segcore.data.prepare.masks.packed_colors import GRAY_MULTIPLIER, pack_rgb, unpack_rgb
from segcore.errors import ImageDecodeError
from segcore.labels import IGNORE_INDEX, WILDCARD_VALUE, ClassInfo, ClassRow, count_pixel_values, generate_class_color

MAX_LISTED_VALUES = 8

# What a pixel's code is. In a palette file, "index" uses the palette index and "level" the gray level that it
# displays; in other files, both use the stored value. "color" uses the packed RGB color.
LookupMode = Literal["index", "level", "color"]


@dataclass(frozen=True)
class MaskEncoding:
    """The classes of a source, and how its masks or named annotations map to them.

    The mappings are tuples of pairs, so that they are hashable.
    """

    lookup_mode: LookupMode = "index"
    code_labels: tuple[tuple[int, int], ...] = ()  # (code, label) pairs.
    classes: tuple[ClassInfo, ...] = ()
    notes: tuple[str, ...] = ()
    rows: tuple[ClassRow, ...] = ()  # A class table that reproduces this encoding.
    mask_mode: MaskMode = "raw"
    aliases: tuple[tuple[str, int], ...] = ()  # (name, label) pairs for additional class names.

    @property
    def labels_by_name(self) -> dict[str, int]:
        """The label of each class name. "" names the background, and ignored classes map to ``IGNORE_INDEX``."""
        labels = {row.name: IGNORE_INDEX for row in self.rows}
        labels |= {class_info.name: label for label, class_info in enumerate(self.classes)}
        background_label = dict(self.code_labels).get(0, IGNORE_INDEX)
        if background_label != IGNORE_INDEX:
            labels[""] = background_label
        return labels | dict(self.aliases)

    def with_notes(self, *notes: str) -> "MaskEncoding":
        return replace(self, notes=(*self.notes, *notes))

    def decode(self, mask: RawMask) -> np.ndarray:
        """Return the uint8 labels of ``mask``, shape ``[H, W]``.

        An unlisted color is ignored, whereas an unlisted value raises ``ImageDecodeError``.
        """
        mask = mask.convert(self.mask_mode)
        lookup_table = _build_lookup_table(self.code_labels, self.lookup_mode)
        if self.lookup_mode == "color":
            if mask.pixels.ndim == 3:
                return lookup_table.take(pack_rgb(mask.pixels))
            palette = np.arange(256) * GRAY_MULTIPLIER if mask.palette is None else pack_rgb(mask.palette)
            return lookup_table.take(palette).take(mask.pixels)
        values = self._extract_values(mask)
        self._check_values(values)
        return cv2.LUT(values, lookup_table[:256]) if values.dtype == np.uint8 else lookup_table.take(values)

    def _extract_values(self, mask: RawMask) -> np.ndarray:
        if mask.pixels.ndim == 3:
            if (mask.pixels[..., :1] != mask.pixels[..., 1:]).any():
                raise ImageDecodeError("it is a color mask, but single-channel values are expected")
            return np.ascontiguousarray(mask.pixels[..., 0])
        if mask.palette is not None and self.lookup_mode == "level":
            return mask.palette[:, 0].take(mask.pixels)
        return mask.pixels

    def _check_values(self, values: np.ndarray) -> None:
        known_values = {value for value, _ in self.code_labels}
        if WILDCARD_VALUE in known_values:
            return
        unknown_values = sorted(set(np.flatnonzero(count_pixel_values(values)).tolist()) - known_values)
        if unknown_values:
            raise ImageDecodeError(f"no class has the value {format_mask_values(unknown_values)}")


@lru_cache(maxsize=2)
def _build_lookup_table(code_labels: tuple[tuple[int, int], ...], lookup_mode: LookupMode) -> np.ndarray:
    """Return the label of every possible code. Unlisted codes get the wildcard's label, or else are ignored."""
    default_label = dict(code_labels).get(WILDCARD_VALUE, IGNORE_INDEX)
    lookup_table = np.full(2**24 if lookup_mode == "color" else 2**16, default_label, np.uint8)
    for code, label in code_labels:
        if 0 <= code < len(lookup_table):
            lookup_table[code] = label
    return lookup_table


def build_encoding(
    table: ClassTable, lookup_mode: LookupMode, codes: Sequence[int], palette: Mapping[int, int] | None = None
) -> MaskEncoding:
    """Return the encoding that maps ``codes[i]`` to the class of ``table.rows[i]``.

    Args:
        table: The classes.
        lookup_mode: Whether the codes are packed colors or mask values. An unlisted value 255 is ignored.
        codes: One code per table row.
        palette: Packed display colors by code, for the rows that have no color.
    """
    is_color_lookup = lookup_mode == "color"
    class_names = table.names
    classes: dict[str, ClassInfo] = {}
    label_by_code = {} if is_color_lookup or WILDCARD_VALUE in codes else {IGNORE_INDEX: IGNORE_INDEX}
    rows = []
    for code, row in zip(codes, table.rows, strict=True):
        rows.append(row if is_color_lookup else replace(row, value=code))
        label_by_code[code] = IGNORE_INDEX if row.ignore else class_names.index(row.name)
        if row.ignore or row.name in classes:
            continue
        default_color = unpack_rgb(palette[code]) if palette and code in palette else generate_class_color(len(classes))
        source_value = None if is_color_lookup else abs(code)  # The wildcard, -1, is recorded as 1.
        classes[row.name] = ClassInfo(name=row.name, colour=row.colour or default_color, source_value=source_value)
    return MaskEncoding(lookup_mode, tuple(label_by_code.items()), tuple(classes.values()), rows=tuple(rows))


def build_value_encoding(
    table: ClassTable, lookup_mode: LookupMode = "index", palette: Mapping[int, int] | None = None
) -> MaskEncoding:
    """Return the encoding that reads masks by the values of ``table``, or by its row indices if it has no values."""
    values = table.mask_values
    ignored_values = [format_table_value(value) for value, row in zip(values, table.rows, strict=True) if row.ignore]
    if IGNORE_INDEX not in values and WILDCARD_VALUE not in values:
        ignored_values.append(str(IGNORE_INDEX))
    key = "row index, from 0," if table.rows[0].value is None else "value"
    note = f"Masks are read by {key} with {table.origin}. Ignored values: {', '.join(ignored_values) or 'none'}."
    return build_encoding(table, lookup_mode, values, palette).with_notes(note)


def format_table_value(value: int) -> str:
    """Return ``value`` as the ``value`` column of a class table spells it."""
    return next((text for text, special_value in SPECIAL_VALUES.items() if special_value == value), str(value))


def format_mask_values(values: Sequence[int]) -> str:
    ellipsis = " ..." if len(values) > MAX_LISTED_VALUES else ""
    return ", ".join(map(str, values[:MAX_LISTED_VALUES])) + ellipsis
