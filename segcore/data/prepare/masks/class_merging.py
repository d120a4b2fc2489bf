"""Merges lists of classes by name: those of annotations with a class table, and new ones with prepared data."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from segcore.data.io.csv_table import is_total_row_name
from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.masks.encoding import MaskEncoding, build_encoding
from segcore.errors import UserError
from segcore.labels import IGNORE_INDEX, MAX_CLASSES, ClassInfo, ClassRow, is_background

MAX_LISTED_CLASSES = 20


def build_name_encoding(
    annotation_classes: Sequence[ClassRow], table: ClassTable | None, add_background: bool = True
) -> MaskEncoding:
    """Return the encoding for annotations that name their classes, such as polygons. The background is class 0.

    Args:
        annotation_classes: The classes that the annotations use.
        table: If set, it defines the order and colors of the classes, and which of them are ignored.
        add_background: Whether to add a background class if there is none. Otherwise, uncovered pixels are ignored.
    """
    annotation_names = [row.name for row in annotation_classes]
    rows = _select_table_rows(table, annotation_names) if table else list(annotation_classes)
    background = next((row for row in rows if is_background(row.name)), None)
    if not background and table and rows[0].value == 0 and rows[0].name not in annotation_names:
        background = rows[0]
    background = background or ClassRow("background", ignore=not add_background)
    merged_table = ClassTable("", (background, *(row for row in rows if row != background)))
    row_count = len(merged_table.rows)
    if not 2 <= len(merged_table.names) <= MAX_CLASSES:
        raise UserError(
            f"The annotations have {row_count - 1} classes besides the background, but need 1 to {MAX_CLASSES - 1}."
        )

    notes = [f"The classes are read from {table.origin}."] if table else []
    if variants := _find_case_variants(merged_table.rows):
        notes.append(f"{' and '.join(variants)} differ only in case, and are separate classes.")
    encoding = build_encoding(merged_table, "index", range(row_count))
    labels_by_name = encoding.labels_by_name
    aliases = {}
    if background.ignore:
        notes.append("There is no background class, so pixels outside all shapes are ignored.")
        aliases[""] = IGNORE_INDEX
    # The only annotation names that the table may lack are other spellings of the background.
    background_label = labels_by_name.get("", IGNORE_INDEX)
    aliases |= {name: background_label for name in annotation_names if name not in labels_by_name}
    return replace(encoding, aliases=tuple(aliases.items())).with_notes(*notes)


def _select_table_rows(table: ClassTable, annotation_names: Collection[str]) -> list[ClassRow]:
    """Return the rows of ``table`` without a spreadsheet's sum row, and check that they cover the annotations."""
    rows = list(table.rows)
    if is_total_row_name(rows[-1].name) and rows[-1].name not in annotation_names:
        rows.pop()
    table_names = {row.name for row in rows}
    missing_names = [name for name in annotation_names if name not in table_names and not is_background(name)]
    if missing_names:
        listed_names = ", ".join(missing_names[:MAX_LISTED_CLASSES])
        raise UserError(f"The annotations have classes that {table.origin} lacks: {listed_names}.")
    return rows


def _find_case_variants(rows: Sequence[ClassRow]) -> list[str]:
    """Return the first group of names that differ only in case, or an empty list."""
    spellings = defaultdict(set)
    for row in rows:
        spellings[row.name.lower()].add(row.name)
    return next((sorted(names) for _, names in sorted(spellings.items()) if len(names) > 1), [])


def merge_existing_classes(existing_classes: Sequence[ClassInfo], encoding: MaskEncoding) -> MaskEncoding:
    """Return ``encoding`` with the classes of already prepared data first, so that those keep their labels."""
    existing_names = {class_info.name for class_info in existing_classes}
    new_classes = [class_info for class_info in encoding.classes if class_info.name not in existing_names]
    classes = (*existing_classes, *new_classes)
    if len(classes) > MAX_CLASSES:
        raise UserError(f"The prepared and the new data have {len(classes)} classes; the limit is {MAX_CLASSES}.")
    label_by_name = {class_info.name: label for label, class_info in enumerate(classes)}
    new_labels = {label: label_by_name[class_info.name] for label, class_info in enumerate(encoding.classes)}
    new_labels[IGNORE_INDEX] = IGNORE_INDEX
    encoding = replace(
        encoding,
        classes=classes,
        code_labels=tuple((code, new_labels[label]) for code, label in encoding.code_labels),
        aliases=tuple((name, new_labels[label]) for name, label in encoding.aliases),
    )
    if new_classes:
        return encoding.with_notes(f"New classes: {', '.join(class_info.name for class_info in new_classes)}.")
    return encoding
