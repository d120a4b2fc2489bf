"""Matches the values or colors of the masks to a class table, or infers the table if the source has none.

Whenever two interpretations are plausible, this raises ``UserError`` instead of guessing.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.masks.encoding import LookupMode, MaskEncoding, build_encoding, build_value_encoding
from segcore.data.prepare.masks.heuristics import SMALL_INDEX_LIMIT
from segcore.data.prepare.masks.packed_colors import GRAY_MULTIPLIER, pack_table_colors, unpack_rgb
from segcore.data.prepare.masks.table_template import build_mask_error
from segcore.data.prepare.masks.value_statistics import MaskFlag, MaskStatistics
from segcore.labels import IGNORE_INDEX, MAX_CLASSES, WILDCARD_VALUE, ClassRow

# Up to this fraction of all pixels may have colors that the table does not list.
MAX_UNLISTED_COLOR_FRACTION = 0.001
MAX_REPORTED_COLOR_COUNT = 5
# A value 0 that the table does not list is ignored up to this fraction of all pixels. More may be the background.
MAX_UNLABELED_FRACTION = 0.25
# Without a table, a color below this fraction of all pixels may be an annotation error rather than a class.
MIN_CLASS_FRACTION = 0.0001
MAX_INFERRED_COLOR_COUNT = 64
# If the values other than 0 and 255 amount to less than this fraction of the 255 pixels, the masks may be binary.
MAX_BINARY_NOISE_FRACTION = 0.01
VOC_BORDER_COLOR = 0xE0E0C0  # The color of the value 255 in Pascal VOC's palette.
INFERRED_TABLE_ORIGIN = "the classes found in them (name them with --classes)"


def has_index_like_values(value_counts: Counter[int]) -> bool:
    """Return whether the values start near 0 and leave few gaps, unlike gray levels that were spread for display."""
    values = value_counts.keys() - {IGNORE_INDEX}
    return bool(values) and max(values) < min(MAX_CLASSES, max(SMALL_INDEX_LIMIT, 2 * len(values)))


def match_class_table(
    table: ClassTable, statistics: MaskStatistics, lookup_mode: LookupMode, value_counts: Counter[int] | None
) -> MaskEncoding:
    """Return the encoding of the masks under ``table``. ``value_counts`` is None if they only have colors."""
    if value_counts and WILDCARD_VALUE in table.mask_values:
        return build_value_encoding(table, lookup_mode)
    if table.has_colors and (value_counts is None or _should_match_by_color(table, statistics, value_counts)):
        return _build_color_encoding(table, statistics)
    if value_counts is None:
        cause = f"The masks are in color, or their palettes differ, but {table.origin} lists no colors."
        raise build_mask_error(cause, statistics)

    uses_row_indices = not table.has_values
    if set(value_counts) == {0, 255} and not table.has_explicit_value(255):
        table = _map_foreground_to_255(table, statistics, value_counts)
    _check_unambiguous_values(statistics, value_counts, table)
    if uses_row_indices:
        _check_background_row(table, statistics, value_counts)
    if 0 in value_counts and 0 not in table.mask_values:
        table = _add_unlabeled_row(table, statistics, value_counts)
    encoding = build_value_encoding(table, lookup_mode)
    if uses_row_indices and value_counts[0]:
        fraction = value_counts[0] / statistics.pixel_count
        return encoding.with_notes(f"The value 0 covers {fraction:.0%} of the pixels, and is {table.rows[0].name}.")
    return encoding


def infer_encoding(
    statistics: MaskStatistics, lookup_mode: LookupMode, value_counts: Counter[int] | None
) -> MaskEncoding:
    """Return the encoding of masks that have no class table. ``value_counts`` is None if they only have colors."""
    if value_counts is None:
        return _build_color_encoding(_infer_color_table(statistics), statistics)
    _check_unambiguous_values(statistics, value_counts, None)
    class_values = value_counts.keys() - {IGNORE_INDEX}
    if len(value_counts) == 2 and 0 in value_counts:
        rows = [ClassRow("background", value=0), ClassRow("foreground", value=max(value_counts))]
    elif has_index_like_values(value_counts) and len(class_values) > 1:
        rows = [ClassRow(f"class {value}", value=value) for value in range(max(class_values) + 1)]
    else:
        cause = "The mask values are not class indices from 0, and there is no class table."
        raise build_mask_error(cause, statistics, value_counts)
    has_distinct_colors = not statistics.gray_level_counts and MaskFlag.REPEATED_PALETTE_COLOR not in statistics.flags
    palette = dict(statistics.palette_entries) if has_distinct_colors else None
    return build_value_encoding(ClassTable(INFERRED_TABLE_ORIGIN, tuple(rows)), lookup_mode, palette)


def _should_match_by_color(table: ClassTable, statistics: MaskStatistics, value_counts: Counter[int]) -> bool:
    """Return whether the table's colors are those of the masks.

    They may instead be display colors, while the masks hold the table's values or its row indices.
    """
    table_colors = set(pack_table_colors(table))
    color_match_count = sum(statistics.color_counts[color] for color in table_colors)
    if color_match_count == statistics.pixel_count:
        return True
    if table.has_values:
        return False
    if not statistics.gray_level_counts:
        return True
    index_match_count = sum(value_counts[index] for index in range(len(table.rows)))
    if IGNORE_INDEX * GRAY_MULTIPLIER not in table_colors:
        index_match_count += value_counts[IGNORE_INDEX]
    return color_match_count > index_match_count or 2 * index_match_count < statistics.pixel_count


def _has_voc_colors(colors: Iterable[int]) -> bool:
    """Return whether every channel is a multiple of 64, as in the first 64 entries of Pascal VOC's palette."""
    return not any(color & 0x3F3F3F for color in colors)


def _infer_color_table(statistics: MaskStatistics) -> ClassTable:
    """Return a table with one class per color, named after its hex code."""
    if (
        statistics.smoothing_hint
        or len(statistics.color_counts) > MAX_INFERRED_COLOR_COUNT
        or min(statistics.color_counts.values()) < MIN_CLASS_FRACTION * statistics.pixel_count
    ):
        cause = "The masks are in color, and without a class table it is ambiguous which colors are classes."
        raise build_mask_error(cause, statistics)
    colors = statistics.color_counts.keys() - {VOC_BORDER_COLOR}
    if len(colors) < 2 or not _has_voc_colors(colors):
        colors = set(statistics.color_counts)
    rows = tuple(ClassRow(f"#{color:06X}", unpack_rgb(color)) for color in sorted(colors))
    return ClassTable(INFERRED_TABLE_ORIGIN, rows)


def _build_color_encoding(table: ClassTable, statistics: MaskStatistics) -> MaskEncoding:
    colors = pack_table_colors(table)
    if VOC_BORDER_COLOR in statistics.color_counts and VOC_BORDER_COLOR not in colors and _has_voc_colors(colors):
        border_row = ClassRow("VOC's border", unpack_rgb(VOC_BORDER_COLOR), ignore=True)
        table = ClassTable(table.origin, (*table.rows, border_row))
        colors.append(VOC_BORDER_COLOR)

    unlisted_count = statistics.pixel_count - sum(statistics.color_counts[color] for color in set(colors))
    if unlisted_count > MAX_UNLISTED_COLOR_FRACTION * statistics.pixel_count:
        fraction = unlisted_count / statistics.pixel_count
        cause = f"{fraction:.1%} of the mask pixels have colors that are not in {table.origin}."
        raise build_mask_error(cause, statistics, table=table)
    if len(set(colors)) < len(set(table.rows)):
        raise build_mask_error(f"Two classes in {table.origin} have the same color.", statistics, table=table)

    ignored_names = ", ".join(dict.fromkeys(row.name for row in table.rows if row.ignore)) or "none"
    notes = [f"Masks are read by color with {table.origin}. Ignored classes: {ignored_names}."]
    if unlisted_count:
        unlisted_colors = [color for color, _ in statistics.color_counts.most_common() if color not in colors]
        examples = ", ".join(
            f"#{color:06X} (as in {statistics.example_files[color]})"
            for color in unlisted_colors[:MAX_REPORTED_COLOR_COUNT]
        )
        notes.append(
            f"{unlisted_count:,} of {statistics.pixel_count:,} pixels have an unlisted color and are ignored: "
            f"{examples}."
        )
    return build_encoding(table, "color", colors).with_notes(*notes)


def _map_foreground_to_255(table: ClassTable, statistics: MaskStatistics, value_counts: Counter[int]) -> ClassTable:
    """Adapt a table of the values 0 and 1 to masks that hold 0 and 255."""
    if [row.value for row in table.rows] not in ([None, None], [0, 1], [1, 0]):
        cause = f"The masks contain only 0 and 255, and {table.origin} does not define what 255 is."
        raise build_mask_error(cause, statistics, value_counts, table)
    rows = (replace(row, value=255 * value) for row, value in zip(table.rows, table.mask_values, strict=True))
    return ClassTable(table.origin, tuple(rows))


def _check_unambiguous_values(statistics: MaskStatistics, value_counts: Counter[int], table: ClassTable | None) -> None:
    """Reject smoothed masks, and masks in which 255 could be either the foreground or ``IGNORE_INDEX``."""
    if statistics.smoothing_hint:
        raise build_mask_error("The masks do not contain exact labels.", statistics, value_counts)
    if set(value_counts) == {0, 255} or (table and table.has_explicit_value(255)):
        return
    question = "is 255 the foreground, or should it be ignored?"
    if set(value_counts) == {0, 1, 255} and MaskFlag.BOTH_1_AND_255 not in statistics.flags:
        cause = f"Some masks contain 0 and 1, and others 0 and 255: {question}"
        raise build_mask_error(cause, statistics, value_counts, table)
    other_count = value_counts.total() - value_counts[0] - value_counts[255]
    if other_count < MAX_BINARY_NOISE_FRACTION * value_counts[255]:
        raise build_mask_error(f"Almost all mask pixels are 0 or 255: {question}", statistics, value_counts, table)


def _check_background_row(table: ClassTable, statistics: MaskStatistics, value_counts: Counter[int]) -> None:
    """Reject a list of names that is one row too short for the masks, as every name may be shifted by one."""
    row_count = len(table.rows)
    if row_count in value_counts and max(value_counts.keys() - {IGNORE_INDEX}) == row_count:
        shifted_rows = tuple(replace(row, value=value) for value, row in enumerate(table.rows, 1))
        cause = (
            f"{table.origin} has {row_count} names, but the mask values range from 0 to {row_count}. "
            "The list may lack the background; check which name belongs to which value."
        )
        raise build_mask_error(cause, statistics, value_counts, ClassTable(table.origin, shifted_rows))


def _add_unlabeled_row(table: ClassTable, statistics: MaskStatistics, value_counts: Counter[int]) -> ClassTable:
    """Return ``table`` with a row that ignores the value 0, unless 0 is frequent enough to be the background."""
    if value_counts[0] > MAX_UNLABELED_FRACTION * statistics.pixel_count:
        cause = f"{table.origin} does not define whether 0 is the background or unlabeled."
        raise build_mask_error(cause, statistics, value_counts, table)
    return ClassTable(table.origin, (*table.rows, ClassRow("unlabelled", value=0, ignore=True)))
