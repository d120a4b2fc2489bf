"""Builds the error for ambiguous masks, which lists their content as a class table for the user to complete."""

import csv
import io
from collections import Counter

from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.masks.encoding import format_table_value
from segcore.data.prepare.masks.packed_colors import pack_table_colors
from segcore.data.prepare.masks.value_statistics import MaskStatistics
from segcore.errors import UserError, format_list
from segcore.labels import MAX_CLASSES, ClassRow


def build_mask_error(
    cause: str, statistics: MaskStatistics, value_counts: Counter[int] | None = None, table: ClassTable | None = None
) -> UserError:
    """Return an error with ``cause`` and a class table template, or with a hint if the masks were smoothed.

    Args:
        cause: The start of the message, in full sentences.
        statistics: The statistics of all masks.
        value_counts: The pixel count of each mask value. If it is None, the template lists colors instead.
        table: The user's class table, whose matching rows are copied into the template.
    """
    if statistics.smoothing_hint:
        color_count = len(statistics.color_counts)
        return UserError(f"{cause} The masks contain at least {color_count:,} colors. {statistics.smoothing_hint}")
    template = format_list(_format_template(statistics, value_counts, table).splitlines(), MAX_CLASSES + 1)
    return UserError(
        f"{cause}\nThis table lists what the masks contain. Save it as classes.csv, fill in the names, "
        f"set ignore to true in each row that is not a class, and pass it with --classes:\n{template}"
    )


def _format_template(statistics: MaskStatistics, value_counts: Counter[int] | None, table: ClassTable | None) -> str:
    is_by_color = value_counts is None
    counts = statistics.color_counts if value_counts is None else value_counts
    row_by_code: dict[int, ClassRow] = {}
    if table and not is_by_color:
        row_by_code = {row.value: row for row in table.rows if row.value is not None}
    elif table and table.has_colors:
        row_by_code = dict(zip(pack_table_colors(table), table.rows, strict=True))
    # The user's rows come first and keep their order, which determines the class indices.
    codes = [code for code in row_by_code if code in counts]
    codes += [code for code, _ in counts.most_common() if code not in row_by_code]

    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(["name", "color" if is_by_color else "value", "ignore", "share"])
    for row_number, code in enumerate(codes[:MAX_CLASSES], 1):
        row = row_by_code.get(code, ClassRow(f"class{row_number}"))
        code_text = f"#{code:06X}" if is_by_color else format_table_value(code)
        writer.writerow([row.name, code_text, str(row.ignore).lower(), f"{counts[code] / statistics.pixel_count:.3%}"])
    return buffer.getvalue()
