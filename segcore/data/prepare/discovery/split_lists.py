"""Reads the files that list the images of each split: ``train.txt``, a CSV with a split column, JSON or YAML."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from segcore.data.io.csv_table import parse_csv_rows
from segcore.data.io.files import SourceFile
from segcore.data.prepare.discovery import path_tokens
from segcore.data.prepare.formats import annotation_io
from segcore.data.prepare.options import PrepareOptionError
from segcore.data.prepare.source import Source
from segcore.errors import UserError

MAX_LIST_BYTES = 64 << 20
MAX_LIST_COUNT = 64  # If more files than this have a split in their name, they are per-image files and not lists.
EXPLICIT_SPLITS_HINT = (
    "Give each image its split in a pairs.csv with the columns image, mask and split, or pass --resplit to pool them."
)


class ListEntry(NamedTuple):
    split: str
    fields: list[str]  # The first field that matches a file names the image.


def assign_splits_from_lists(source: Source, files: Sequence[SourceFile]) -> None:
    """Apply the split lists among ``files``. If they list a train split, pairs that no list names are excluded."""
    entries_by_file = _read_split_lists(files)
    if not entries_by_file:
        return
    listed_splits, list_files = _resolve_entries(source, entries_by_file)
    if not list_files:
        return
    source.handled_files.update(list_files)
    source.notes.append(f"The splits are those of {', '.join(map(str, list_files))}.")
    for index, pair in enumerate(source.pairs):
        if pair.split in (None, "train") and pair.file in listed_splits:
            source.pairs[index] = replace(pair, split=listed_splits[pair.file])
    if "train" in listed_splits.values():
        unlisted_pairs = [pair for pair in source.pairs if not pair.split]
        source.exclude_files([pair.file for pair in unlisted_pairs], "pairs that no list names")
        source.handled_files.update(file for pair in unlisted_pairs for file in pair.mask.files)
        source.pairs = [pair for pair in source.pairs if pair.split]


def _resolve_entries(
    source: Source, entries_by_file: dict[SourceFile, list[ListEntry]]
) -> tuple[dict[SourceFile, str], list[SourceFile]]:
    """Return the split of each listed image, and the lists that name at least one image of ``source``."""
    directory_splits = {pair.file: pair.split for pair in source.pairs}
    has_directory_splits = any(directory_splits.values())
    image_index = annotation_io.FileIndex(list(directory_splits))
    listed_splits: dict[SourceFile, str] = {}
    list_files = []
    for file, entries in entries_by_file.items():
        matches = [next(filter(None, map(image_index.find_candidates, entry.fields)), []) for entry in entries]
        if not any(matches):
            continue
        list_files.append(file)
        for row_index, ((split, fields), images) in enumerate(zip(entries, matches, strict=True)):
            name = fields[0] if fields else ""
            if not images:
                if split != "test" and not has_directory_splits and row_index > 0:  # Row 0 may be a header.
                    source.problems.append(f"{file}: {name} has no image and mask")
                continue
            image, *others = [image for image in images if directory_splits[image] == split] or images
            if others:
                raise PrepareOptionError(f"In {file}, {name} could be {image} or {others[0]}.\n{EXPLICIT_SPLITS_HINT}")
            if listed_splits.setdefault(image, split) != split:
                raise PrepareOptionError(
                    f"{file} has {name} for {split}, and another list has it for {listed_splits[image]}. They may be "
                    f"folds.\n{EXPLICIT_SPLITS_HINT}"
                )
            if directory_splits[image] not in (None, "train", split) and "trainval" not in file.path.stem:
                source.problems.append(f"{file}: {name} is listed for {split}, and lies in {directory_splits[image]}")
    return listed_splits, list_files


def _read_split_lists(files: Sequence[SourceFile]) -> dict[SourceFile, list[ListEntry]]:
    candidates = [file for file in files if not file.is_image and file.entry.size < MAX_LIST_BYTES]
    entries_by_file = _read_single_split_lists(candidates)
    suffixes = (".csv", ".json", *annotation_io.YAML_SUFFIXES)
    other_files = [file for file in candidates if file.suffix in suffixes and file not in entries_by_file]
    for file in sorted(other_files, key=lambda file: len(file.path.parts))[:MAX_LIST_COUNT]:
        try:
            entries = list(_iter_csv_entries(file) if file.suffix == ".csv" else _iter_mapping_entries(file))
        except (UserError, csv.Error) as error:
            if re.search(r"(?i)split|fold|partition", file.path.stem):
                raise UserError(f"{file} may give the splits, but cannot be read: {error}") from error
            continue  # It is reported as unused later.
        if entries:
            entries_by_file[file] = entries
    return entries_by_file


def _read_single_split_lists(files: Sequence[SourceFile]) -> dict[SourceFile, list[ListEntry]]:
    """Read the files that are named after a split and have one image on each line."""
    splits_by_file = {
        file: split
        for file in files
        if file.suffix in (".txt", ".lst", ".csv") and (split := path_tokens.parse_split_name(file.path.stem))
    }
    if len(splits_by_file) > MAX_LIST_COUNT:
        return {}
    has_train_list = any(split == "train" and not _is_trainval_list(file) for file, split in splits_by_file.items())
    entries_by_file = {}
    for file, split in splits_by_file.items():
        if not (has_train_list and _is_trainval_list(file)):
            lines = filter(None, map(str.strip, annotation_io.read_text(file).splitlines()))
            entries_by_file[file] = [ListEntry(split, _split_fields(line)) for line in lines]
    # A trainval list stands for train once the images of the val list are removed from it.
    for file in filter(_is_trainval_list, list(entries_by_file)):
        val_names = {
            entry.fields[1] for entries in entries_by_file.values() for entry in entries if entry.split == "val"
        }
        entries_by_file[file] = [entry for entry in entries_by_file[file] if entry.fields[1] not in val_names]
    return entries_by_file


def _split_fields(line: str) -> list[str]:
    """Return the whole line, for names with spaces, and then its first two fields."""
    return [line, *line.replace(",", " ").replace('"', "").split()[:2]]


def _is_trainval_list(file: SourceFile) -> bool:
    return "trainval" in "".join(path_tokens.tokenize_name(file.path.stem))


def _iter_csv_entries(file: SourceFile) -> Iterator[ListEntry]:
    """Yield the rows of a CSV file that has a column of split names."""
    rows = parse_csv_rows(annotation_io.read_text(file))[1:]
    for column in range(min(map(len, rows), default=0)):
        splits = [path_tokens.SPLIT_TOKENS.get(row[column].strip().lower(), "") for row in rows]
        if all(splits):
            for split, row in zip(splits, rows, strict=True):
                fields = row[:column] + row[column + 1 :]
                yield ListEntry(split, sorted(fields, key=lambda field: field.strip().isdigit()))  # Row numbers last.
            return


def _iter_mapping_entries(file: SourceFile) -> Iterator[ListEntry]:
    """Yield the items of JSON or YAML such as ``{"train": [names], "val": [names]}``."""
    if not annotation_io.contains_any_marker(file, b"train", b"val", b"test", "train".encode("utf-16-le")[:-1]):
        return
    content = annotation_io.read_json(file) if file.suffix == ".json" else annotation_io.read_yaml(file)
    if not isinstance(content, dict):
        return
    for key, items in content.items():
        split = path_tokens.parse_strict_split_name(key)
        if split and isinstance(items, list):
            for item in items:
                values = item.values() if isinstance(item, dict) else [item]
                yield ListEntry(split, [str(value) for value in values])
