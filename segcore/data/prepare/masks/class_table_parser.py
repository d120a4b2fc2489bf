"""Parses and validates class tables, which map mask colors or values to classes."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from segcore.data.io.csv_table import is_total_row_name
from segcore.data.io.text import decode_text
from segcore.data.prepare.masks.class_table_records import OverlappingRegionsError, TableRecord, parse_table_records
from segcore.data.prepare.masks.decoding import NODATA_VALUE
from segcore.errors import UserError
from segcore.labels import IGNORE_INDEX, IGNORE_NAME, MAX_CLASSES, WILDCARD_VALUE, ClassRow, Color

MAX_TABLE_BYTES = 1 << 20
# A file with more invalid records than this is not a class table with typos, but some other table.
MAX_INVALID_RECORD_COUNT = 2
# The spellings of the `value` column that are not mask values themselves.
SPECIAL_VALUES = {"*": WILDCARD_VALUE, "-1": NODATA_VALUE}

_TRUE_STRINGS = ("1", "true", "yes", "y", "x", "ignore")
_FALSE_STRINGS = ("", "0", "false", "no", "n")
_IGNORED_CLASS_NAMES = ("void", "ignore", IGNORE_NAME)


class MalformedTableError(UserError):
    """The file is evidently a class table, but has an error. Discovery reports it instead of skipping the file."""


class _InvalidRecordError(ValueError):
    """One record cannot be parsed. In contrast, valid rows that conflict suggest some other kind of table."""


@dataclass(frozen=True)
class ClassTable:
    """The rows of a class table. Rows that share a name form one class, and classes are indexed in row order."""

    origin: str  # Names the table in messages.
    rows: tuple[ClassRow, ...]

    @property
    def names(self) -> list[str]:
        """The names of the classes, without the ignored rows."""
        return list(dict.fromkeys(row.name for row in self.rows if not row.ignore))

    @property
    def mask_values(self) -> list[int]:
        """The mask value of each row, which defaults to the row's index."""
        return [index if row.value is None else row.value for index, row in enumerate(self.rows)]

    @property
    def has_colors(self) -> bool:
        return all(row.colour for row in self.rows)

    @property
    def has_values(self) -> bool:
        return all(row.value is not None for row in self.rows)

    @property
    def has_only_colors(self) -> bool:
        return self.has_colors and all(row.value is None for row in self.rows)

    def has_explicit_value(self, value: int) -> bool:
        return any(row.value == value for row in self.rows)


def parse_class_table(content: bytes, origin: str) -> ClassTable:
    """Parse CSV with a header, JSON, Ultralytics YAML, lines of ``R G B name``, or a ``.txt`` file of names.

    Args:
        content: The bytes of the file.
        origin: The file name. It appears in messages, and its extension identifies YAML and lists of names.

    Raises:
        MalformedTableError: If the file is evidently a class table, but has an invalid row.
        UserError: If the file cannot be read as a class table for any other reason.
    """
    if len(content) > MAX_TABLE_BYTES:
        raise UserError(f"The class table {origin} exceeds the size limit of {MAX_TABLE_BYTES >> 20} MB.")
    text = decode_text(content, f"The class table {origin}")
    records: list[TableRecord] = []
    try:
        records = parse_table_records(text, origin)
        rows = _assign_labelme_values([_parse_record(record) for record in _drop_total_record(records)])
        _validate_rows(rows)
    except (ValueError, csv.Error, RecursionError) as error:
        is_malformed = isinstance(error, OverlappingRegionsError) or (
            isinstance(error, _InvalidRecordError) and _is_mostly_valid(records)
        )
        error_class = MalformedTableError if is_malformed else UserError
        raise error_class(f"Cannot read the class table {origin}: {error}.") from error
    return ClassTable(origin, tuple(rows))


def _is_valid_record(record: TableRecord) -> bool:
    try:
        _parse_record(record)
    except _InvalidRecordError:
        return False
    return True


def _is_mostly_valid(records: Sequence[TableRecord]) -> bool:
    valid_count = sum(map(_is_valid_record, records))
    return valid_count >= max(len(records) - MAX_INVALID_RECORD_COUNT, len(records) / 2, 1)


def _drop_total_record(records: list[TableRecord]) -> list[TableRecord]:
    """Drop a spreadsheet's final sum row. A "Total" row with a valid color or value is a class, and is kept."""
    if records and is_total_row_name(records[-1].cells.get("name", "")) and not _is_valid_record(records[-1]):
        return records[:-1]
    return records


def _assign_labelme_values(rows: list[ClassRow]) -> list[ClassRow]:
    """Number the rows of a LabelMe name list, whose leading ``__ignore__`` does not take the value 0."""
    if not rows or rows[0] != ClassRow(IGNORE_NAME, ignore=True):
        return rows
    class_rows = [replace(row, value=index) for index, row in enumerate(rows[1:])]
    return [*class_rows, replace(rows[0], value=IGNORE_INDEX)]


def _parse_record(record: TableRecord) -> ClassRow:
    try:
        return _parse_cells({column: cell.strip() for column, cell in record.cells.items()})
    except ValueError as error:
        raise _InvalidRecordError(f"{record.location}: {error}") from error


def _parse_cells(cells: dict[str, str]) -> ClassRow:
    name = " ".join(cells.get("name", "").split())
    if not re.fullmatch(r"[^\x00-\x1f\x7f-\x9f]{1,200}", name):
        raise ValueError("the name must have 1 to 200 characters and no control characters")

    color_text = cells.get("color")
    channel_texts = [cells.get(channel, "") for channel in "rgb"]
    if not color_text and any(channel_texts):
        color_text = " ".join(str(_parse_integer(text, 255)) for text in channel_texts)

    ignore_text = cells.get("ignore", str(name.lower() in _IGNORED_CLASS_NAMES)).lower()
    if ignore_text not in _TRUE_STRINGS + _FALSE_STRINGS:
        raise ValueError(f"ignore={ignore_text!r} is invalid; write true or false")

    value = _parse_mask_value(cells["value"]) if cells.get("value") else None
    is_name_list = cells.keys() <= {"name", "ignore"}
    if not color_text and value is None and not is_name_list:
        raise ValueError(f"{name!r} has neither a color nor a value")
    return ClassRow(name, _parse_color(color_text) if color_text else None, value, ignore_text in _TRUE_STRINGS)


def _parse_mask_value(text: str) -> int:
    return SPECIAL_VALUES[text] if text in SPECIAL_VALUES else _parse_integer(text, 65_535)


def _parse_integer(text: str, maximum: int) -> int:
    """Parse ``7``, or a spreadsheet's ``7.0`` or ``7E+00``. ``1,000`` is rejected, as it may mean 1 or 1000."""
    if re.fullmatch(r"\+?\d+([.,]0{1,2})?|\d([.,]\d+)?[eE]\+?\d+", text):
        number = float(text.replace(",", "."))
        if number <= maximum and number.is_integer():
            return int(number)
    raise ValueError(f"{text!r} is not an integer from 0 to {maximum:,}")


def _parse_color(text: str) -> Color:
    """Parse ``#804080``, ``0x804080``, ``128,64,128`` or ``rgb(128, 64, 128)``."""
    if match := re.fullmatch(r"(?:#|0x)?([0-9a-f]{6})", text, re.IGNORECASE):
        red, green, blue = bytes.fromhex(match[1])
        return red, green, blue
    channel_texts = re.split(r"[\s,;]+", text.lower().removeprefix("rgb").strip("()[] "))
    if len(channel_texts) != 3:
        raise ValueError(f"{text!r} is not a color; write #RRGGBB or three integers")
    red, green, blue = (_parse_integer(channel_text, 255) for channel_text in channel_texts)
    return red, green, blue


def _validate_rows(rows: Sequence[ClassRow]) -> None:
    """Check the number of classes, and that no value or color belongs to two classes."""
    class_count = len({row.name for row in rows if not row.ignore})
    if not 2 <= class_count <= MAX_CLASSES:
        raise ValueError(f"it has {class_count} classes, but needs 2 to {MAX_CLASSES}, including the background")
    if not any(row.colour or row.value is not None for row in rows):
        return
    column = "value" if all(row.value is not None for row in rows) else "color"
    first_row_by_key: dict[int | Color, ClassRow] = {}
    for row in rows:
        key = row.value if column == "value" else row.colour
        if key is None:
            raise ValueError(f"either every row must have a value or every row a color; {row.name!r} has no color")
        first_row = first_row_by_key.setdefault(key, row)
        if (first_row.name, first_row.ignore) != (row.name, row.ignore):
            raise ValueError(f"{first_row.name!r} and {row.name!r} have the same {column}, {key}")
