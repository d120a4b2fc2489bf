"""Reads YOLO segmentation labels: a text file for each image, with a class index and a polygon on each line."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from segcore.data.io.files import SourceFile
from segcore.data.prepare.discovery import path_tokens
from segcore.data.prepare.formats import annotation_io
from segcore.data.prepare.inputs import ImageFile
from segcore.data.prepare.masks.rasterization import (
    BOX_LAYER,
    Shape,
    ShapeAnnotation,
    convert_box_to_polygon,
    sanitize_class_name,
)
from segcore.data.prepare.source import SamplePair, Source
from segcore.data.subsampling import sample_evenly
from segcore.errors import UserError, format_count
from segcore.labels import IGNORE_NAME, MAX_CLASSES, ClassRow
from segcore.runtime.threads import map_in_threads

_LABEL_LINE_PATTERN = re.compile(rb"\s*\d+(\s+[-+.\deE]+){4,}\s*")
_CLASS_NAME_FILES = ("classes.txt", "obj.names", "labels.txt")
MAX_DATA_YAML_BYTES = 1 << 20
MAX_COORDINATE = 1.5  # Coordinates are fractions of the image size, and a shape may extend past the border.


class _DataYaml(NamedTuple):
    """Ultralytics' ``data.yaml``, under any file name."""

    file: SourceFile
    content: dict[str, Any]


def read(files: Sequence[SourceFile], label_files: Sequence[SourceFile]) -> Source | None:
    text_files = {_get_pairing_key(file): file for file in label_files if file.suffix == ".txt"}
    images = [file for file in files if file.is_image] if text_files else []
    labels_by_image = {image: text_files[key] for image in images if (key := _get_pairing_key(image)) in text_files}
    nonempty_files = [file for file in labels_by_image.values() if file.entry.size]
    # If at most half of the rasters have a text file, the other half may be masks.
    if not nonempty_files and len(labels_by_image) > max(len(images) / 2, 1):
        example = next(iter(labels_by_image.values()))
        raise UserError(f"All {len(labels_by_image):,} YOLO label files are empty, such as {example}.")
    if not any(map(_starts_with_label_line, sample_evenly(nonempty_files, 8))):
        return None

    source = Source("YOLO polygons")
    data_yaml = _find_data_yaml(files)
    if data_yaml and "kpt_shape" in data_yaml.content:
        raise UserError(
            f"{data_yaml.file} has kpt_shape, so the labels are keypoints for pose estimation. "
            f"{annotation_io.SEGMENTATION_EXPORT_HINT}"
        )
    class_names = _read_class_names(data_yaml, files, source)
    # In YOLO's convention, an image without a label file is all background if others in its directory have one.
    labeled_directories = {image.path.parent for image in labels_by_image}
    images = [image for image in images if image.path.parent in labeled_directories]
    splits = _resolve_splits(data_yaml, files, images, source) if data_yaml else {}
    results = map_in_threads(partial(_read_shapes, labels_by_image.get(image), class_names) for image in images)
    all_shapes: list[Shape] = []
    for image, result in zip(images, results, strict=True):
        origin = labels_by_image.get(image, image)
        source.handled_files.add(origin)
        if isinstance(result, str):
            source.problems.append(f"{origin}: {result}")
            continue
        source.pairs.append(SamplePair(ImageFile(image), ShapeAnnotation(str(origin), result, None), splits.get(image)))
        all_shapes += result

    box_count = sum(shape.label == IGNORE_NAME for shape in all_shapes)
    if all_shapes and box_count == len(all_shapes):
        raise UserError(f"{nonempty_files[0]} {annotation_io.BOXES_ONLY_MESSAGE}")
    if box_count:
        source.notes.append(f"Boxes without an outline are ignored: {format_count(box_count, 'object')}.")
    used_names = {shape.label for shape in all_shapes}
    keeps_unused_classes = len(class_names) < MAX_CLASSES - 1
    source.annotation_classes = [
        ClassRow(name) for name in class_names.values() if keeps_unused_classes or name in used_names
    ]
    return source


def apply_data_yaml_splits(source: Source, files: Sequence[SourceFile]) -> None:
    """Assign the splits of Ultralytics' ``data.yaml`` for semantic segmentation to pairs of images and masks."""
    yaml_files = [file for file in files if file.suffix in annotation_io.YAML_SUFFIXES]
    data_yaml = _find_data_yaml([file for file in yaml_files if annotation_io.contains_any_marker(file, b"names")])
    if not data_yaml:
        return
    if splits := _resolve_splits(data_yaml, files, [pair.file for pair in source.pairs], source):
        source.pairs = [replace(pair, split=splits.get(pair.file, pair.split)) for pair in source.pairs]
        source.notes.append(f"The splits are those of {data_yaml.file}.")


def _get_pairing_key(file: SourceFile) -> str:
    """Return a key that an image shares with its label file, which is beside it or under ``labels``."""
    *directories, stem = posixpath.splitext(str(file))[0].split("/")
    return "/".join([*(name for name in directories if name.lower() not in ("images", "labels")), stem])


def _starts_with_label_line(file: SourceFile) -> bool:
    first_line = annotation_io.read_bytes(file).lstrip().partition(b"\n")[0]
    return bool(_LABEL_LINE_PATTERN.fullmatch(first_line))


def _find_data_yaml(files: Sequence[SourceFile]) -> _DataYaml | None:
    candidates = [
        file for file in files if file.suffix in annotation_io.YAML_SUFFIXES and file.entry.size < MAX_DATA_YAML_BYTES
    ]
    for file in sorted(candidates, key=lambda file: (len(file.path.parts), file.path.stem != "data")):
        content = annotation_io.read_yaml(file)
        if isinstance(content, dict) and "names" in content:
            return _DataYaml(file, content)
    return None


def _read_class_names(data_yaml: _DataYaml | None, files: Sequence[SourceFile], source: Source) -> dict[int, str]:
    """Return the class names by index, from ``data_yaml`` or else from a text file with one name on each line."""
    file = data_yaml.file if data_yaml else next((file for file in files if file.path.name in _CLASS_NAME_FILES), None)
    if not file:
        source.notes.append("There is no data.yaml, so the classes have only numbers.")
        return {index: f"class {index}" for index in range(MAX_CLASSES - 1)}
    source.handled_files.add(file)
    if data_yaml:
        names = data_yaml.content["names"]
    else:
        names = [line for line in annotation_io.read_text(file).splitlines() if line.strip()]
    with suppress(ValueError, AttributeError):
        items = list(enumerate(names) if isinstance(names, list) else names.items())
        if all(isinstance(name, str) for _, name in items):
            return dict(sorted((int(index), sanitize_class_name(name)) for index, name in items))
    raise UserError(f"In {file}, names must be a list, or lines such as `0: person`.")


def _resolve_splits(
    data_yaml: _DataYaml, files: Sequence[SourceFile], images: Sequence[SourceFile], source: Source
) -> dict[SourceFile, str]:
    """Return the split of each image that ``data_yaml`` assigns. An image in several splits is train."""
    splits: dict[SourceFile, str] = {}
    for split in ("test", "val", "train"):
        value = data_yaml.content.get(split) or []
        for path in value if isinstance(value, list) else [value]:
            if isinstance(path, str):
                splits |= dict.fromkeys(_find_split_images(path, files, images, source), split)
    return splits


def _find_split_images(
    path: str, files: Sequence[SourceFile], images: Sequence[SourceFile], source: Source
) -> list[SourceFile]:
    """Return the images that ``path``, a directory or a list file, refers to.

    The path is often from another machine, so leading components are dropped until it matches.
    """
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    for start, first_part in enumerate(parts):
        path_suffix = "/" + "/".join(parts[start:])
        list_file = next((file for file in files if file.suffix == ".txt" and f"/{file}".endswith(path_suffix)), None)
        matches = []
        if list_file:
            source.handled_files.add(list_file)
            image_index = annotation_io.FileIndex(images)
            lines = annotation_io.read_text(list_file).splitlines()
            matches = [image for line in lines for image in image_index.find_candidates(line)]
        matches = matches or [image for image in images if f"{path_suffix}/" in f"/{image}"]
        if matches or path_tokens.parse_split_name(first_part):  # Without the split's name, all splits would match.
            return matches
    return []


def _has_keypoints(values: np.ndarray) -> bool:
    """Return whether a box is followed by triples of x, y and a visibility of 0, 1 or 2, of which one is 2."""
    visibilities = values[7::3]
    return len(values) % 3 == 2 and 2 in visibilities and bool(np.isin(visibilities, (0, 1, 2)).all())


def _read_shapes(file: SourceFile | None, class_names: dict[int, str]) -> tuple[Shape, ...] | str:
    """Return the shapes in ``file``, or the description of a problem."""
    if not file:
        return ()
    shapes = []
    for line_number, line in enumerate(annotation_io.read_text(file).splitlines(), 1):
        try:
            values = np.array(line.split(), np.float32)
        except ValueError:
            return f"line {line_number} is not all numbers"
        if not len(values):
            continue
        if _has_keypoints(values):
            return (
                f"line {line_number} is a box with keypoints, for pose estimation. "
                f"{annotation_io.SEGMENTATION_EXPORT_HINT}"
            )
        coordinates = values[1:]
        if (
            float(values[0]) not in class_names
            or len(coordinates) < 4
            or not np.abs(coordinates).max() <= MAX_COORDINATE
        ):
            return f"line {line_number} needs one of the {len(class_names)} classes, and coordinates from 0 to 1"
        if len(coordinates) % 2:  # A prediction ends with its confidence.
            coordinates = coordinates[:-1]
        if len(coordinates) == 4:
            x, y, width, height = coordinates.tolist()
            polygon = convert_box_to_polygon(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            shapes.append(Shape(IGNORE_NAME, "yolo", [polygon], BOX_LAYER))
        else:
            shapes.append(Shape(class_names[int(values[0])], "yolo", [coordinates]))
    return tuple(shapes)
