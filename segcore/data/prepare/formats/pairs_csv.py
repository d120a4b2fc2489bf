"""Reads ``pairs.csv``, which lists each image with its mask, and optionally its split, group and class."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence

from segcore.data.io.csv_table import parse_csv_rows
from segcore.data.io.files import SourceFile
from segcore.data.prepare.discovery import path_tokens
from segcore.data.prepare.formats import annotation_io
from segcore.data.prepare.inputs import BinaryMasks, EmptyAnnotation, ImageFile, MaskFile, NamedAnnotation
from segcore.data.prepare.source import SamplePair, Source
from segcore.errors import UserError
from segcore.labels import ClassRow

REQUIRED_COLUMNS = ("image", "mask")
OPTIONAL_COLUMNS = ("split", "group", "class")
COLUMNS = REQUIRED_COLUMNS + OPTIONAL_COLUMNS


def read(files: Sequence[SourceFile]) -> Source | None:
    tables = [file for file in files if file.suffix == ".csv" and file.path.name.lower() == "pairs.csv"]
    if not tables:
        return None
    source = Source("pairs.csv", handled_files=set(tables))
    image_index = annotation_io.FileIndex.from_images(files)
    for table in tables:
        _add_pairs(source, table, image_index)
    source.has_splits = any(pair.split for pair in source.pairs)
    if source.annotation_classes and any(isinstance(pair.mask, MaskFile) for pair in source.pairs):
        raise UserError(f"{tables[0]} must give a class for every mask, or for none.")
    return source


def _iter_rows(source: Source, table: SourceFile) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the number and the cells of each row below the header. Title rows may precede the header."""
    try:
        rows = parse_csv_rows(annotation_io.read_text(table))
    except csv.Error as error:
        raise UserError(f"Cannot read {table}: {error}.") from error
    numbered_rows = enumerate(rows, 1)
    for _, cells in numbered_rows:
        header = [cell.strip().lower() for cell in cells]
        if set(REQUIRED_COLUMNS) <= set(header):
            break
    else:
        raise UserError(f"{table} needs a first row with image and mask, and optionally {', '.join(OPTIONAL_COLUMNS)}.")
    if unused_columns := [column for column in header if column and column not in COLUMNS]:
        source.notes.append(f"These columns of {table} are not used: {', '.join(unused_columns)}.")
    for row_number, cells in numbered_rows:
        row = dict.fromkeys(COLUMNS, "") | dict(zip(header, map(str.strip, cells), strict=False))
        row |= {column: " ".join(row[column].split()) for column in ("group", "class")}
        if row["split"] and row["split"].lower() not in path_tokens.SPLIT_TOKENS:
            raise UserError(f"{table}, row {row_number}: the split is {row['split']!r}; write train, val or test.")
        yield row_number, row


def _add_pairs(source: Source, table: SourceFile, image_index: annotation_io.FileIndex) -> None:
    def find_file(path: str, row_number: int) -> SourceFile | None:
        matches = image_index.find_nearest(path, table) if path else []
        is_suffix_match = len(matches) == 1 and path.replace("\\", "/").endswith(str(matches[0]))
        if is_suffix_match or image_index.find_exact(path, table):
            return matches[0]
        source.problems.append(f"{table}, row {row_number}: {path or 'the image'} is not an image file in the source")
        return None

    masks_by_sample: dict[tuple, list[tuple[str, SourceFile]]] = defaultdict(list)
    for row_number, row in _iter_rows(source, table):
        image = find_file(row["image"], row_number)
        mask = find_file(row["mask"], row_number) if row["mask"] else None
        if image and (mask or not row["mask"]):  # An empty mask cell means that the image is all background.
            key = (image, path_tokens.SPLIT_TOKENS.get(row["split"].lower()), row["group"] or None)
            masks_by_sample[key] += [(row["class"], mask)] if mask else []

    seen_images = set()
    for (image, split, group), masks in masks_by_sample.items():
        class_names = [name for name, _ in masks]
        annotation: MaskFile | NamedAnnotation = EmptyAnnotation()
        if image in seen_images or (len(masks) > 1 and not all(class_names)):
            source.problems.append(f"{table}: {image} has several rows, which need one split and a class each")
        elif any(class_names):
            annotation = BinaryMasks(tuple(masks))
            new_rows = map(ClassRow, dict.fromkeys(class_names))
            source.annotation_classes += [row for row in new_rows if row not in source.annotation_classes]
        elif masks:
            annotation = MaskFile(masks[0][1])
        seen_images.add(image)
        source.pairs.append(SamplePair(ImageFile(image), annotation, split, group))
