"""Chooses the one encoding for all mask files of a source.

This module handles the special cases: sum rows, no-data tags, instance masks and interpolated values. It leaves
the remaining values to ``table_matching``.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from segcore.data.io.csv_table import is_total_row_name
from segcore.data.prepare.inputs import MaskFile
from segcore.data.prepare.masks import heuristics, table_matching
from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.masks.decoding import BINARY_THRESHOLD, CHANNEL_MODES, NODATA_VALUE, MaskMode
from segcore.data.prepare.masks.encoding import LookupMode, MaskEncoding, format_mask_values
from segcore.data.prepare.masks.table_template import build_mask_error
from segcore.data.prepare.masks.value_statistics import JPEG_HINT, MaskFlag, MaskStatistics
from segcore.errors import UserError, format_list
from segcore.labels import IGNORE_INDEX, WILDCARD_VALUE, ClassRow

# Masks with fewer values are not treated as instance masks if the source has a class table.
MIN_INSTANCE_VALUE_COUNT = 4
MASK_MODE_NOTES: dict[MaskMode, str] = {
    "alpha": "The masks are read from their alpha channel, because their color is constant.",
    "transparent_as_black": "Transparent mask pixels are read as black.",
    "threshold": (
        "The masks are black and white, with JPEG noise or antialiased edges. "
        f"They are thresholded at {BINARY_THRESHOLD}."
    ),
    **{mode: f"The masks are read from their {mode} channel, because the others are zero." for mode in CHANNEL_MODES},
}


def choose_encoding(
    table: ClassTable | None, statistics: MaskStatistics, masks: Sequence[MaskFile], mode: MaskMode
) -> MaskEncoding:
    """Return the encoding of ``masks``, whose ``statistics`` were computed after conversion to ``mode``.

    Raises:
        UserError: If the masks are unreadable or ambiguous, or contradict ``table``.
    """
    if not statistics.pixel_count:
        raise UserError(f"None of the masks can be read:{format_list(statistics.read_errors)}")
    lookup_mode, value_counts = _select_value_counts(statistics)
    if not table and len(value_counts or statistics.color_counts) < 2:
        raise UserError("All pixels of all masks have the same value, so there is nothing to learn.")
    notes = [] if mode == "raw" else [MASK_MODE_NOTES[mode]]
    if MaskFlag.WHITE_IS_ZERO in statistics.flags:
        notes.append("The masks ask viewers to display 0 as white. They are read by their stored values, not inverted.")

    nodata_values: list[int] = []
    if value_counts:
        if table:
            table = _drop_total_row(table, value_counts, notes)
        if MaskFlag.LOSSY in statistics.flags and not (table and table.has_only_colors):
            raise UserError(f"The masks do not contain exact labels. {JPEG_HINT}")
        nodata_values = _find_ignored_nodata_values(statistics, value_counts, table, notes)
        statistics = statistics.exclude_values(nodata_values)
        value_counts = Counter({value: count for value, count in value_counts.items() if value not in nodata_values})
        if instance_table := _build_instance_table(table, statistics, masks, mode):
            table = instance_table
            notes.append(f"The mask values are instance IDs, so every value above 0 is {table.rows[-1].name}.")
        else:
            _check_interpolated_values(table, statistics, masks, mode, notes)

    if table:
        encoding = table_matching.match_class_table(table, statistics, lookup_mode, value_counts)
    else:
        encoding = table_matching.infer_encoding(statistics, lookup_mode, value_counts)
    code_labels = (*encoding.code_labels, *((value, IGNORE_INDEX) for value in nodata_values))
    return replace(encoding, code_labels=code_labels, mask_mode=mode).with_notes(*notes)


def _select_value_counts(statistics: MaskStatistics) -> tuple[LookupMode, Counter[int] | None]:
    """Choose between gray levels and stored indices, and return their pixel counts, or None if neither applies."""
    level_counts = statistics.gray_level_counts or Counter()
    if len(level_counts) > 1 and (
        table_matching.has_index_like_values(level_counts) or not statistics.has_consistent_indices
    ):
        return "level", level_counts
    return "index", statistics.value_counts if statistics.has_consistent_indices else None


def _drop_total_row(table: ClassTable, value_counts: Counter[int], notes: list[str]) -> ClassTable:
    """Drop a final "Total" row whose value occurs in no mask, and append the reason to ``notes``."""
    last_row = table.rows[-1]
    if not is_total_row_name(last_row.name) or last_row.value is None or last_row.value in value_counts:
        return table
    notes.append(f"The last row of {table.origin} is skipped as a sum: no mask has the value {last_row.value}.")
    return ClassTable(table.origin, table.rows[:-1])


def _find_ignored_nodata_values(
    statistics: MaskStatistics, value_counts: Counter[int], table: ClassTable | None, notes: list[str]
) -> list[int]:
    """Return the no-data values to ignore, and append the decision on each tagged value to ``notes``.

    Masks often inherit the no-data tag from their image, so a tagged value may still be a class.
    """
    ignored_values = []
    for value in sorted(statistics.nodata_values & value_counts.keys()):
        subject = f"The value {value}, which is tagged as no data,"
        if value == NODATA_VALUE:
            subject = "A negative or NaN value"
        if table and value in table.mask_values:
            notes.append(f"{subject} is read as the class table defines it.")
        elif len(value_counts) == 2:
            notes.append(f"{subject} is read as a class, because the masks have only two values.")
        elif value == 0 and not table:
            cause = "The masks tag 0 as no data. Is it unlabeled, or is it the background?"
            raise build_mask_error(cause, statistics, value_counts)
        else:
            ignored_values.append(value)
            notes.append(f"{subject} is ignored.")
    return ignored_values


def _build_instance_table(
    table: ClassTable | None, statistics: MaskStatistics, masks: Sequence[MaskFile], mode: MaskMode
) -> ClassTable | None:
    """Return a table that maps every nonzero value to one class if the masks hold instance IDs, or else None."""
    if table and (sorted(table.mask_values) != [0, 1] or len(statistics.value_counts) < MIN_INSTANCE_VALUE_COUNT):
        return None
    verdict = heuristics.detect_instance_masks(statistics, masks, mode)
    if verdict == "no":
        return None
    if verdict == "maybe" and not table:
        cause = (
            "Each mask value covers one connected component, and the maximum value varies between masks. If the "
            "values are instance IDs of one class, pass --classes with the three lines `name,value`, `background,0` "
            "and `object,*`. If they are classes:"
        )
        raise build_mask_error(cause, statistics, statistics.value_counts)
    table = table or ClassTable(table_matching.INFERRED_TABLE_ORIGIN, (ClassRow("background"), ClassRow("foreground")))
    background, foreground = sorted(table.rows, key=lambda row: row.value or 0)
    return ClassTable(table.origin, (replace(background, value=0), replace(foreground, value=WILDCARD_VALUE)))


def _check_interpolated_values(
    table: ClassTable | None, statistics: MaskStatistics, masks: Sequence[MaskFile], mode: MaskMode, notes: list[str]
) -> None:
    """Reject values that look like interpolation artifacts. If ``table`` lists them all, append a note instead."""
    table_values = set(table.mask_values if table else ())
    if statistics.smoothing_hint or WILDCARD_VALUE in table_values:
        return
    values = heuristics.find_interpolated_values(statistics, masks, mode)
    if not values:
        return
    cause = f"The values {format_mask_values(values)} occur only along edges, which suggests smoothed masks."
    if not table_values.issuperset(values):
        raise UserError(
            f"{cause} Export the masks again, and resize them only with nearest-neighbor interpolation. If these "
            "values are thin lines that were annotated on purpose, list every value in a class table, and pass it "
            "with --classes."
        )
    notes.append(f"{cause} They are read as the class table defines them.")
