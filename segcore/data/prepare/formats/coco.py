"""Reads COCO's JSON (Lin et al., 2014), as COCO, Roboflow, CVAT, Label Studio and other tools write it."""

from collections import defaultdict
from collections.abc import Sequence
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
from segcore.data.prepare.options import PrepareOptionError
from segcore.data.prepare.source import SamplePair, Source
from segcore.errors import UserError, format_count
from segcore.labels import IGNORE_NAME, ClassRow

MIN_POLYGON_COORDINATE_COUNT = 6


class _Annotation(NamedTuple):
    image_id: Any
    category_id: Any
    kind: str  # The kind of a `Shape`, or "box" for an object without a segmentation.
    data: list[Any]


def read(files: Sequence[SourceFile], label_files: Sequence[SourceFile]) -> Source | None:
    json_files = annotation_io.find_annotation_files(label_files, ".json", b'"category_id"', b'"categories"')
    # COCO itself also ships keypoint and stuff files for the same images.
    json_files = [file for file in json_files if file.path.name.startswith("instances")] or json_files
    source = Source("COCO polygons")
    image_index = annotation_io.FileIndex.from_images(files)
    json_file_by_image: dict[SourceFile, SourceFile] = {}
    for file in json_files:
        try:
            pairs = _read_pairs(file, image_index, source)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UserError(f"{file} is not COCO's JSON, or is damaged ({error!r}).") from error
        for pair in pairs:
            first_file = json_file_by_image.setdefault(pair.file, file)
            if first_file != file:
                raise PrepareOptionError(
                    f"{first_file} and {file} both label {pair.file}. Choose one, as with --masks '{first_file}'."
                )
        source.pairs += pairs
    return source if source.handled_files else None


def _compress_annotation(item: dict) -> dict | _Annotation:
    """Convert an annotation to arrays while the file is parsed. As Python lists, polygons can take gigabytes."""
    if "category_id" not in item or "image_id" not in item:
        return item
    ids = (item["image_id"], item["category_id"])
    segmentation = item.get("segmentation") or []
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        counts = counts if isinstance(counts, str) else np.array(counts, np.int64)
        return _Annotation(*ids, "coco runs", [segmentation["size"], counts])
    if segmentation and not isinstance(segmentation[0], list):  # Some tools write a single polygon without nesting.
        segmentation = [segmentation]
    polygons = [np.array(polygon, float).ravel() for polygon in segmentation]
    polygons = [polygon for polygon in polygons if len(polygon) >= MIN_POLYGON_COORDINATE_COUNT]
    if polygons:
        return _Annotation(*ids, "coco", polygons)
    left, top, width, height = item.get("bbox") or (0, 0, 0, 0)
    return _Annotation(*ids, "box", [convert_box_to_polygon(left, top, left + width, top + height)])


def _read_pairs(file: SourceFile, image_index: annotation_io.FileIndex, source: Source) -> list[SamplePair]:
    content = annotation_io.read_json(file, _compress_annotation)
    if not isinstance(content, dict) or not {"images", "categories", "annotations"} <= content.keys():
        return []
    source.handled_files.add(file)
    annotations = content["annotations"]
    if not annotations:
        source.notes.append(f"Left out {file}: it has no labels.")
        return []
    if isinstance(annotations[0], dict) and "segments_info" in annotations[0]:
        raise UserError(f"{file} has panoptic labels, which are not supported. Use the instances file, or class masks.")
    names_by_id = {category["id"]: sanitize_class_name(category["name"]) for category in content["categories"]}
    shapes_by_image_id = _group_shapes(file, annotations, names_by_id, source)
    _add_classes(source, content["categories"], names_by_id, {annotation.category_id for annotation in annotations})

    split = path_tokens.parse_split_name(file.path.stem)
    pairs = []
    problems = []
    for image in content["images"]:
        matches = image_index.find_nearest(image["file_name"], file)
        if len(matches) != 1:
            problems.append(f"{file}: {annotation_io.format_lookup_error(matches, image['file_name'])}")
            continue
        size = (int(image["height"]), int(image["width"])) if image.get("height") else None
        shapes = tuple(shapes_by_image_id.pop(image["id"], ()))
        annotation = ShapeAnnotation(f"{file}, for {matches[0].path.name}", shapes, size)
        pairs.append(SamplePair(ImageFile(matches[0]), annotation, split))
    if split and not pairs:
        source.notes.append(f"Left out {file}: none of its images is in the source.")
        return []
    if len(shapes_by_image_id) > len(problems):
        raise UserError(f"{file} has objects for images that it does not list.")
    source.problems += problems
    return pairs


def _group_shapes(
    file: SourceFile, annotations: Sequence[_Annotation], names_by_id: dict[Any, str], source: Source
) -> dict[Any, list[Shape]]:
    """Return the shapes by image id. A box without a segmentation marks its pixels as ignored."""
    box_count = sum(annotation.kind == "box" for annotation in annotations)
    if box_count == len(annotations):
        raise UserError(f"{file} {annotation_io.BOXES_ONLY_MESSAGE}")
    if box_count:
        source.notes.append(f"Boxes without an outline are ignored: {format_count(box_count, 'object')} in {file}.")
    shapes_by_image_id = defaultdict(list)
    for image_id, category_id, kind, data in annotations:
        if category_id not in names_by_id:
            raise UserError(f"{file} has objects of the category {category_id!r}, which it does not list.")
        if kind == "box":
            shapes_by_image_id[image_id].append(Shape(IGNORE_NAME, "coco", data, BOX_LAYER))
        else:
            shapes_by_image_id[image_id].append(Shape(names_by_id[category_id], kind, data))
    return shapes_by_image_id


def _add_classes(source: Source, categories: Sequence[dict], names_by_id: dict[Any, str], used_ids: set[Any]) -> None:
    # Roboflow lists the project itself as an unused category that is the supercategory of all others.
    supercategories = {category.get("supercategory") for category in categories if category["id"] in used_ids}
    for category_id, name in sorted(names_by_id.items()):
        is_class = name != IGNORE_NAME and (category_id in used_ids or name not in supercategories)
        if is_class and ClassRow(name) not in source.annotation_classes:
            source.annotation_classes.append(ClassRow(name))
