"""Selects the attribute that holds the class, for formats whose shapes have arbitrary attributes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from segcore.data.prepare.formats.directories import INSTANCE_CLASS_NAME
from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.masks.rasterization import BOX_LAYER, Shape, sanitize_class_name
from segcore.errors import UserError, format_count, format_list
from segcore.labels import IGNORE_NAME, is_background

MAX_UNIQUE_VALUE_COUNT = 20  # An attribute with more values, none of which repeats, may be an identifier.
MAX_LISTED_ATTRIBUTES = 20
MAX_LISTED_VALUES = 5
MULTIPLE_CLASS_SEPARATOR = " + "

_CLASS_KEY_PATTERN = re.compile(r"(class|classification|label|category)[_ ]?(name)?", re.IGNORECASE)
_METADATA_KEY_PATTERN = re.compile(
    r"(f|g|uu|object|osm_)?id|(shape_+)?(area|perimeter|leng|length)|score|confidence", re.IGNORECASE
)


def normalize_attributes(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Return the attributes whose values could be class names, which are non-empty strings and integers."""
    normalized = {}
    for key, value in attributes.items():
        if isinstance(value, float) and value.is_integer():
            normalized[key] = str(int(value))
        elif isinstance(value, str | int) and str(value).strip():
            normalized[key] = sanitize_class_name(value)
    return normalized


def resolve_class_names(
    attributes: Sequence[Mapping[str, str]], table: ClassTable | None, origin: str, notes: list[str]
) -> list[str]:
    """Return the class name of each shape, which is empty if the shape lacks the class attribute.

    Args:
        attributes: The normalized attributes of each shape.
        table: The user's class table, if there is one.
        origin: Names the label files in messages.
        notes: The list to which the decision is appended.

    Raises:
        UserError: If the class attribute is ambiguous.
    """
    if not attributes:
        return []
    values_by_key: dict[str, list[str]] = defaultdict(list)
    for shape_attributes in attributes:
        for key, value in shape_attributes.items():
            values_by_key[key].append(value)
    names_by_value = _map_values_to_names(table)
    class_key = _select_class_key(values_by_key, names_by_value)
    if class_key is None:
        name = _select_single_class(values_by_key, table, origin)
        notes.append(f"No attribute of the shapes is read as their class, so all have the class {name}.")
        return [name] * len(attributes)

    notes.append(f"The class of each shape is read from its attribute {sanitize_class_name(class_key)}.")
    if missing_count := len(attributes) - len(values_by_key[class_key]):
        notes.append(format_unclassified_note(missing_count))
    values = (shape_attributes.get(class_key, "") for shape_attributes in attributes)
    return [names_by_value.get(value, value) for value in values]


def ignore_if_unclassified(shape: Shape) -> Shape:
    """Return ``shape``, or if its label is empty, an ignored shape below all others."""
    return shape if shape.label else shape._replace(label=IGNORE_NAME, layer=BOX_LAYER)


def format_unclassified_note(shape_count: int) -> str:
    count = format_count(shape_count, "shape")
    return f"Found {count} without a class. Their pixels are ignored, except under other shapes."


def _map_values_to_names(table: ClassTable | None) -> dict[str, str]:
    """Return the class name for each attribute value that ``table`` lists, as a name or in its value column."""
    rows = table.rows if table else ()
    names_by_value = {str(row.value): row.name for row in rows if row.value is not None}
    return names_by_value | {row.name: row.name for row in rows}


def _select_class_key(values_by_key: Mapping[str, list[str]], names_by_value: Mapping[str, str]) -> str | None:
    """Return the only attribute that has the table's names, or its values, or a name such as ``class``."""
    keys = _list_candidate_keys(values_by_key)
    name_keys = [key for key in values_by_key if {*values_by_key[key]} <= {*names_by_value.values(), IGNORE_NAME}]
    value_keys = [key for key in keys if {*values_by_key[key]} <= names_by_value.keys()]
    keys = (name_keys or value_keys or keys) if names_by_value else keys
    conventional_keys = list(filter(_CLASS_KEY_PATTERN.fullmatch, keys))
    if len(conventional_keys) == 1:
        return conventional_keys[0]
    if len(keys) != 1:
        return None
    values = values_by_key[keys[0]]
    may_be_identifier = len(set(values)) == len(values) > MAX_UNIQUE_VALUE_COUNT and not name_keys
    return None if may_be_identifier else keys[0]


def _list_candidate_keys(values_by_key: Mapping[str, list[str]]) -> list[str]:
    return [key for key in values_by_key if not _METADATA_KEY_PATTERN.fullmatch(key)]


def _select_single_class(values_by_key: Mapping[str, list[str]], table: ClassTable | None, origin: str) -> str:
    """Return the class of all shapes when no attribute was selected, or raise ``UserError`` if that is ambiguous."""
    table_names = [name for name in table.names if not is_background(name)] if table else []
    if len(table_names) == 1:
        return table_names[0]
    if not _list_candidate_keys(values_by_key) and not (table and values_by_key):
        return INSTANCE_CLASS_NAME
    lines = []
    for key, values in values_by_key.items():
        distinct_values = list(dict.fromkeys(values))
        examples = ", ".join(distinct_values[:MAX_LISTED_VALUES])
        lines.append(f"{sanitize_class_name(key)}: {format_count(len(distinct_values), 'value')}, such as {examples}")
    raise UserError(
        f"It is not clear which attribute of the shapes in {origin} is their class:"
        f"{format_list(lines, MAX_LISTED_ATTRIBUTES)}\n"
        "Pass --classes with a class table, such as a .txt file with one name per line, that lists all values of "
        "exactly one attribute. To give all shapes the same class, list only background and that name."
    )
