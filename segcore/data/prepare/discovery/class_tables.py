"""Selects the class table: the one that the user names, or one that is found in the source."""

import re
from collections.abc import Sequence
from contextlib import suppress

from segcore.data.io.files import SourceFile
from segcore.data.io.text import TextEncodingError
from segcore.data.prepare.formats import annotation_io, camvid, cityscapes, voc
from segcore.data.prepare.masks.class_table_parser import (
    MAX_TABLE_BYTES,
    ClassTable,
    MalformedTableError,
    parse_class_table,
)
from segcore.data.prepare.source import Source
from segcore.errors import UserError
from segcore.storage import parse_storage_path

BUILTIN_TABLES = {
    "camvid-11": camvid.GROUPED_TABLE,
    "camvid-32": camvid.FULL_TABLE,
    "cityscapes": cityscapes.TABLE,
    "voc": voc.TABLE,
}
# A file with one of these names must parse as a class table. Earlier names take precedence.
STANDARD_FILE_NAMES = (
    "classes.csv",
    "class_dict.csv",
    "class_dict_seg.csv",
    "label_colors.txt",
    "classes.json",
    "labelmap.txt",
    "class_names.txt",
    "classes.txt",
    "_classes.csv",
)
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", *annotation_io.YAML_SUFFIXES)
MAX_CANDIDATE_COUNT = 200

# A file whose name matches is used only if it parses as a plausible class table.
_CANDIDATE_NAME_PATTERN = re.compile(
    r"class|label|categor|colou?r|palette|legend|object|names|^meta\.|^dataset", re.IGNORECASE
)


def load_class_table(classes: str | None) -> ClassTable | None:
    """Return the table that ``classes`` names, which is a key of ``BUILTIN_TABLES`` or a path."""
    if not classes:
        return None
    if classes in BUILTIN_TABLES:
        return BUILTIN_TABLES[classes]
    path = parse_storage_path(classes)
    if not path.is_file():
        raise UserError(f"The class table {classes} does not exist. The built-in ones are {', '.join(BUILTIN_TABLES)}.")
    return parse_class_table(path.read(0, MAX_TABLE_BYTES + 1), classes)


def find_class_table(files: Sequence[SourceFile], source: Source) -> ClassTable | None:
    """Return the class table nearest to the root of the source, and mark its file as handled.

    Raises:
        UserError: If another table at the same depth defines different classes.
    """
    candidates = [file for file in files if file.suffix in TABLE_SUFFIXES and file not in source.handled_files]
    candidates.sort(key=lambda file: len(file.path.parts))
    standard_files = [file for file in candidates if file.path.name.lower() in STANDARD_FILE_NAMES]
    tables: dict[SourceFile, ClassTable] = {}
    if standard_files and not source.annotation_classes:
        tables = _parse_standard_files(standard_files)
    elif not source.layout_table:
        tables = _parse_candidate_files(candidates, source)
    if not tables:
        return None
    _check_tables_agree(tables)
    selected_table = next(iter(tables.values()))
    source.handled_files.update(file for file, table in tables.items() if table.rows == selected_table.rows)
    return selected_table


def find_standard_table(files: Sequence[SourceFile]) -> ClassTable | None:
    """Return the valid class table that has one of ``STANDARD_FILE_NAMES``, for use before the labels are read."""
    standard_files = [file for file in files if file.path.name.lower() in STANDARD_FILE_NAMES]
    with suppress(UserError):
        return next(iter(_parse_standard_files(standard_files).values()), None) if standard_files else None
    return None


def _parse_standard_files(files: Sequence[SourceFile]) -> dict[SourceFile, ClassTable]:
    """Parse the file of the highest precedence, and all others with the same name."""
    best_file = min(files, key=lambda file: (len(file.path.parts), STANDARD_FILE_NAMES.index(file.path.name.lower())))
    same_name_files = [file for file in files[:MAX_CANDIDATE_COUNT] if file.path.name == best_file.path.name]
    return {file: _parse_table_file(file) for file in same_name_files}


def _parse_candidate_files(files: Sequence[SourceFile], source: Source) -> dict[SourceFile, ClassTable]:
    """Return the plausible tables among ``files``. The other files are reported as unused later."""
    candidates = [
        file
        for file in files
        if file.entry.size <= MAX_TABLE_BYTES and (_has_table_name(file) or file.suffix in annotation_io.YAML_SUFFIXES)
    ]
    tables = {}
    for file in candidates[:MAX_CANDIDATE_COUNT]:
        try:
            table = _parse_table_file(file)
        except UserError as error:
            is_undecodable_table = isinstance(error, TextEncodingError) and _has_table_name(file)
            if (is_undecodable_table or isinstance(error, MalformedTableError)) and not source.annotation_classes:
                raise
            continue
        if _is_plausible_class_table(table, source):
            tables[file] = table
    return tables


def _has_table_name(file: SourceFile) -> bool:
    return bool(_CANDIDATE_NAME_PATTERN.search(file.path.name))


def _parse_table_file(file: SourceFile) -> ClassTable:
    return parse_class_table(annotation_io.read_bytes(file), str(file))


def _is_plausible_class_table(table: ClassTable, source: Source) -> bool:
    """Return False for files that also parse as tables: a list of images, or one class for each image."""
    names = [row.name for row in table.rows]
    if source.annotation_classes:
        return {row.name for row in source.annotation_classes} <= set(names)
    image_stems = {pair.file.path.stem for pair in source.pairs}
    has_image_names = any(name.rpartition("/")[2].partition(".")[0] in image_stems for name in names)
    return len(set(names)) == len(names) and not has_image_names


def _check_tables_agree(tables: dict[SourceFile, ClassTable]) -> None:
    (first_file, first_table), *others = tables.items()
    for file, table in others:
        if len(file.path.parts) != len(first_file.path.parts) or table.rows == first_table.rows:
            continue
        if file.path.name == first_file.path.name or table.names != first_table.names:
            raise UserError(
                f"{first_file} and {file} give different classes. If one applies to all masks, pass it as --classes. "
                "If each applies to its own masks, prepare those separately, and then combine the results."
            )
