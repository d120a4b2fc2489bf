"""Splits the text of a class table into records, whichever file format it has.

The cells stay strings. ``class_table_parser`` converts and validates them.
"""

import json
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from segcore.data.io.csv_table import detect_delimiter, is_total_row_name, iter_csv_rows
from segcore.data.io.yaml_text import parse_yaml

_CSV_DELIMITERS = ",;\t|:"
_COLUMN_ALIASES = {
    "name": ("name", "class", "classname", "classnames", "label", "labelname", "title"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
    "color": ("color", "colour", "hex", "rgb", "colorrgb"),
    "value": ("value", "pixelvalue", "index", "idx", "id", "labelid", "classid"),
    "ignore": ("ignore", "ignored"),
}
# The keys under which Supervisely, nnU-Net, Hugging Face and OpenVINO's tools store their classes.
_JSON_KEYS = ("classes", "labels", "label_map", "id2label", "categories", "class_names", "names")
_COLOR_LINE_PATTERN = re.compile(r"(?P<color>\d+\s+\d+\s+\d+)\s+(?P<name>.+)")
# A delimiter, or a leading or trailing number, shows that a line holds more than a class name.
_MULTI_COLUMN_PATTERN = re.compile(r"[,;:\t]|^\d+\s|\s\d+$")


class TableRecord(NamedTuple):
    location: str  # For error messages, such as "line 3".
    cells: dict[str, str]  # The keys are those of _COLUMN_ALIASES.


class OverlappingRegionsError(ValueError):
    """An nnU-Net data set defines overlapping regions, which one label per pixel cannot represent."""


def parse_table_records(text: str, origin: str) -> list[TableRecord]:
    """Detect the format from ``text`` and the file name ``origin``, and return one record per table row."""
    file_name = origin.lower()
    if file_name.endswith((".yaml", ".yml")):
        return list(_iter_yaml_records(parse_yaml(text, f"The class table {origin}")))
    if text.lstrip().startswith(("{", "[")):
        return list(_iter_json_records(json.loads(text)))
    return list(_iter_csv_records(text)) or _parse_line_records(text, allow_name_list=file_name.endswith(".txt"))


def _normalize_column_name(heading: str) -> str | None:
    letters = re.sub(r"[^a-z]", "", heading.lower())
    return next((column for column, aliases in _COLUMN_ALIASES.items() if letters in aliases), None)


def _is_header(cells: list[str]) -> bool:
    columns = set(map(_normalize_column_name, cells))
    return "name" in columns and ("color" in columns or "value" in columns or {"r", "g", "b"} <= columns)


def _iter_csv_records(text: str) -> Iterator[TableRecord]:
    """Yield the rows below the header. Titles above it, repeated headers, comments and sum rows are skipped."""
    delimiter = detect_delimiter(text, _CSV_DELIMITERS, _is_header)
    header: list[str | None] = []
    for line_number, cells in iter_csv_rows(text, delimiter):
        location = f"line {line_number}"
        columns = [_normalize_column_name(cell) for cell in cells]
        if not header:
            if _is_header(cells):
                header = columns
                _check_unique_columns(header, location)
            continue
        is_comment = cells[0].startswith("# ") and not any(cell.strip() for cell in cells[1:])
        if is_comment or columns == header:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(f"{location} has more cells than the header; quote any cell that contains `{delimiter}`")
        cell_by_column = {column: cell for column, cell in zip_longest(header, cells, fillvalue="") if column}
        if not is_total_row_name("".join(cell_by_column.values())):
            yield TableRecord(location, cell_by_column)


def _check_unique_columns(header: list[str | None], location: str) -> None:
    for column in _COLUMN_ALIASES:
        if header.count(column) > 1:
            raise ValueError(f"{location} has two headings that both name the `{column}` column")


def _parse_line_records(text: str, allow_name_list: bool) -> list[TableRecord]:
    """Parse lines of ``R G B name`` or, if ``allow_name_list`` is set, one class name per line."""
    lines = {
        f"line {line_number}": line
        for line_number, line in enumerate(map(str.strip, text.splitlines()), 1)
        if line and not line.startswith("#")
    }
    if any(map(_COLOR_LINE_PATTERN.fullmatch, lines.values())):
        records = []
        for location, line in lines.items():
            match = _COLOR_LINE_PATTERN.fullmatch(line)
            if not match:
                raise ValueError(f"{location} does not have the format `R G B name` of the other lines")
            records.append(TableRecord(location, match.groupdict()))
        return records
    if allow_name_list and not any(map(_MULTI_COLUMN_PATTERN.search, lines.values())):
        return [TableRecord(location, {"name": line}) for location, line in lines.items()]
    raise ValueError("it needs a header with `name` and either `r,g,b`, `color` or `value`, and rows below it")


def _iter_json_records(document: Any) -> Iterator[TableRecord]:
    """Yield the records of a list of names, a list of objects, or a mapping between names and values or colors."""
    entries = _extract_json_entries(document) if isinstance(document, dict) else document
    if not isinstance(entries, list) or not all(isinstance(entry, dict | str) for entry in entries):
        raise ValueError('JSON must be a list of objects such as {"name": "road", "color": "#804080"}')
    for entry_number, entry in enumerate(entries, 1):
        fields = entry if isinstance(entry, dict) else {"name": entry}
        cells = {column: str(value) for key, value in fields.items() if (column := _normalize_column_name(key))}
        yield TableRecord(f"entry {entry_number}", cells)


def _extract_json_entries(document: dict[str, Any]) -> list[Any]:
    """Return the class entries of a JSON object, which holds them at its top level or under one of ``_JSON_KEYS``."""
    if "regions_class_order" in document:
        raise OverlappingRegionsError(
            "it defines nnU-Net's overlapping regions. Pass --classes with a `name,value` table that names each "
            "mask value"
        )
    classes = next((document[key] for key in _JSON_KEYS if isinstance(document.get(key), list | dict)), document)
    if document.get("type") in ("rgb", "grayscale") and isinstance(document.get("colors"), dict):
        # X-AnyLabeling's color map may omit the background.
        classes = document["colors"]
        background = [0, 0, 0] if document["type"] == "rgb" else 0
        if background not in classes.values():
            classes = {"background": background} | classes
    if isinstance(classes, list):
        return classes
    entries = [_convert_mapping_item(key, value) for key, value in classes.items()]
    colors = document.get("segmentation_colors") or ()
    if len(colors) == len(entries):
        return [entry | {"color": color} for entry, color in zip(entries, colors, strict=True)]
    return entries


def _convert_mapping_item(key: str, value: object) -> dict[str, object]:
    """Convert an item such as ``"road": 1``, ``"1": "road"`` or ``"road": "#804080"`` to a dict of columns."""
    if isinstance(value, dict):
        key_column = "value" if key.isdigit() else "name"
        return {key_column: key} | value
    if key.isdigit() and isinstance(value, str):
        return {"name": value, "value": key}
    value_column = "value" if isinstance(value, int) or str(value).isdigit() else "color"
    return {"name": key, value_column: value}


def _iter_yaml_records(document: Any) -> Iterator[TableRecord]:
    """Yield the records of an Ultralytics data file, in the order of its ``names``.

    Its optional ``label_mapping`` maps a mask value to a class ID or to ``ignore_label``.
    """
    names = document.get("names") if isinstance(document, dict) else None
    if not isinstance(names, list | dict):
        raise ValueError("YAML must have the key `names`")
    items = enumerate(names) if isinstance(names, list) else names.items()
    name_by_id = {str(class_id): str(name) for class_id, name in items}
    if len(name_by_id) == 1:  # Single-class masks use 0 for the background.
        name_by_id = {"0": "background", "1": next(iter(name_by_id.values()))}

    id_by_value: dict[str, str] = {}
    if isinstance(document.get("label_mapping"), dict):
        id_by_value = {value: str(class_id) for value, class_id in document["label_mapping"].items()}
    remapped = {*id_by_value, *id_by_value.values()}
    id_by_value |= {class_id: class_id for class_id in name_by_id if class_id not in remapped}

    rank_by_id = {class_id: rank for rank, class_id in enumerate(name_by_id)}
    for value, class_id in sorted(id_by_value.items(), key=lambda item: rank_by_id.get(item[1], len(rank_by_id))):
        is_ignored = class_id in ("ignore_label", "255") and class_id not in name_by_id
        name = "ignore" if is_ignored else name_by_id.get(class_id, "")
        yield TableRecord(f"the value {value}", {"name": name, "value": value, "ignore": str(is_ignored)})
