"""Reads Label Studio's JSON export: a list of tasks, each with an image and its annotations."""

import base64
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from segcore.data.io.files import SourceFile
from segcore.data.io.images import IMAGE_SUFFIXES
from segcore.data.prepare.formats import annotation_io, class_attribute
from segcore.data.prepare.formats.directories import INSTANCE_CLASS_NAME
from segcore.data.prepare.formats.shape_source import STRUCTURE_ERRORS, ShapeSourceBuilder
from segcore.data.prepare.masks.rasterization import (
    Shape,
    ShapeAnnotation,
    convert_box_to_polygon,
    convert_ellipse_to_points,
    rotate_points,
    sanitize_class_name,
)
from segcore.data.prepare.source import Source
from segcore.errors import UserError, format_count

# A result has an area if its value has one of these keys. Of the others, only a rectangle has a height.
_AREA_KEYS = frozenset(["points", "rle", "imageDataURL", "radiusX", "height"])
_UPLOAD_PATH_PATTERN = re.compile(r"(?:.*/)?upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)")


class _InvalidTaskError(Exception):
    """One task cannot be read. The message is a lowercase clause."""


def find_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    return annotation_io.find_json_files(files, _has_regions)


def _has_regions(content: bytes) -> bool:
    """Require two keys, because other formats, such as some COCO files, also record an original width."""
    has_region_key = any(key in content for key in (b'"original_width"', b'"was_cancelled"', b'"from_name"'))
    return has_region_key and any(key in content for key in (b'"result"', b'"to_name"', b'"annotator"'))


def read(files: Sequence[SourceFile], label_files: Sequence[SourceFile]) -> Source | None:
    json_files = find_files(label_files)
    if not json_files:
        return None
    reader = _TaskReader(files)
    for file in json_files:
        reader.read_file(file)
    return reader.build_source()


class _TaskReader:
    def __init__(self, files: Sequence[SourceFile]) -> None:
        self._builder = ShapeSourceBuilder("Label Studio regions")
        self._image_index = annotation_io.FileIndex.from_images(files)
        self._images_by_upload_name = defaultdict(list)
        for file in files:
            if file.is_image:
                self._images_by_upload_name[_convert_to_upload_name(file.path.name)].append(file)
        self._annotations: list[tuple[SourceFile, SourceFile, ShapeAnnotation]] = []
        self._counts: Counter[str] = Counter()

    def read_file(self, file: SourceFile) -> None:
        source = self._builder.source
        source.handled_files.add(file)
        content = annotation_io.read_json(file, _compress_brush)
        for index, task in enumerate(content if isinstance(content, list) else [content]):
            if not isinstance(task, dict) or "data" not in task:
                raise UserError(
                    f"{file} is not a list of Label Studio tasks with a data field. Export as JSON, not as JSON-MIN."
                )
            origin = f"{file}, task {sanitize_class_name(task.get('id', index + 1))}"
            try:
                self._read_task(file, task, origin)
            except _InvalidTaskError as error:
                source.problems.append(f"{origin}: {error}")
            except STRUCTURE_ERRORS as error:
                source.problems.append(f"{origin}: its annotation is invalid ({error!r})")

    def build_source(self) -> Source | None:
        notes = self._builder.source.notes
        shapes = [shape for _, _, annotation in self._annotations for shape in annotation.shapes]
        unclassified_count = sum(not shape.label for shape in shapes)
        has_classes = unclassified_count < len(shapes)
        if has_classes and unclassified_count:
            notes.append(class_attribute.format_unclassified_note(unclassified_count))
        for file, image, annotation in self._annotations:
            if has_classes:
                named_shapes = tuple(map(class_attribute.ignore_if_unclassified, annotation.shapes))
            else:
                named_shapes = tuple(shape._replace(label=INSTANCE_CLASS_NAME) for shape in annotation.shapes)
            self._builder.add_annotation(file, image, replace(annotation, shapes=named_shapes))
        if count := self._counts["cancelled"]:
            notes.append(f"Left out {format_count(count, 'cancelled annotation')}.")
        if count := self._counts["multiple"]:
            notes.append(
                f"Found {format_count(count, 'task')} with several annotations. The one that is marked as ground truth "
                "is used, or else the most recently updated one."
            )
        if count := self._counts["rectangle"]:
            notes.append(f"Filled {format_count(count, 'rectangle')}. Delete any that are only bounding boxes.")
        return self._builder.build_source()

    def _read_task(self, file: SourceFile, task: Mapping[str, Any], origin: str) -> None:
        all_annotations = task.get("annotations") or task.get("completions") or []
        annotations = [item for item in all_annotations if not (item.get("was_cancelled") or item.get("skipped"))]
        self._counts["cancelled"] += len(all_annotations) - len(annotations)
        self._counts["multiple"] += len(annotations) > 1
        if not annotations:
            return
        # Of equal keys, `max` returns the first, so the reversal makes the last annotation win a tie.
        selected = max(reversed(annotations), key=_get_annotation_priority)
        regions = self._merge_results(selected["result"])
        sizes = {(int(region["original_height"]), int(region["original_width"])) for region in regions}
        targets = {(region.get("to_name"), region.get("item_index")) for region in regions}
        if len(sizes) > 1 or len(targets) > 1:
            raise _InvalidTaskError("its regions belong to several images, but only one image per task is supported")
        size = next(iter(sizes), None)
        shapes = tuple(self._parse_shape(region) for region in regions)
        image = self._find_image(file, _get_image_path(task["data"], regions[0].get("to_name") if regions else None))
        self._annotations.append((file, image, ShapeAnnotation(origin, shapes, size)))

    def _merge_results(self, results: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return one result per region with an area. A region has one result for each control tag, with one id."""
        regions: dict[Any, dict[str, Any]] = {}
        for index, result in enumerate(results):
            value = result.get("value", {})
            if value.get("closed") and "vertices" in value:
                raise _InvalidTaskError("it has a closed vector region, which is not supported; use PolygonLabels")
            if _AREA_KEYS.isdisjoint(value):
                self._builder.skipped_type_counts[sanitize_class_name(result.get("type"))] += 1
                continue
            region = regions.setdefault(result.get("id") or index, result | {"labels": set()})
            region["labels"].update(name for key, names in value.items() if key.endswith("labels") for name in names)
        return list(regions.values())

    def _parse_shape(self, region: Mapping[str, Any]) -> Shape:
        """Return the shape of ``region``. Its label is empty if the region has none."""
        label = class_attribute.MULTIPLE_CLASS_SEPARATOR.join(sorted(map(sanitize_class_name, region["labels"])))
        value = region["value"]
        if "rle" in value:
            return Shape(label, "brush runs", [np.asarray(value["rle"], np.uint8)])
        if "imageDataURL" in value:
            content = base64.b64decode(value["imageDataURL"].partition(",")[2])
            return Shape(label, "brush png", [np.frombuffer(content, np.uint8)])

        image_size = np.array([region["original_width"], region["original_height"]], float)

        def convert_to_pixels(percentages: Sequence[Any]) -> np.ndarray:
            return np.array(percentages, float) * image_size / 100

        if "points" in value:
            return Shape(label, "rings", [convert_to_pixels(value["points"]).reshape(-1, 2)])
        # A shape rotates about (x, y), which is the center of an ellipse but the top left corner of a rectangle.
        anchor = convert_to_pixels([value["x"], value["y"]])
        if "radiusX" in value:
            points = convert_ellipse_to_points(anchor, convert_to_pixels([value["radiusX"], value["radiusY"]]))
        else:
            self._counts["rectangle"] += 1
            opposite_corner = anchor + convert_to_pixels([value["width"], value["height"]])
            points = convert_box_to_polygon(*anchor, *opposite_corner).reshape(-1, 2)
        return Shape(label, "rings", [rotate_points(points, np.radians(float(value.get("rotation") or 0)), anchor)])

    def _find_image(self, file: SourceFile, path: str) -> SourceFile:
        """Resolve ``path``. An upload may be in the source under its stored name, or under its original one."""
        matches = self._image_index.find_nearest(path, file)
        if not matches and (match := _UPLOAD_PATH_PATTERN.fullmatch(path)):
            path = match[1]
            matches = self._images_by_upload_name.get(path) or self._image_index.find_candidates(path)
        if len(matches) != 1:
            raise _InvalidTaskError(annotation_io.format_lookup_error(matches, path))
        return matches[0]


def _compress_brush(item: dict) -> dict:
    """Convert a brush to an array while the file is parsed. As a Python list, it takes eight times the memory."""
    if isinstance(item.get("rle"), list):
        with suppress(*STRUCTURE_ERRORS):  # The error recurs, and is reported, when the task is read.
            item["rle"] = np.array(item["rle"], np.uint8)
    return item


def _get_annotation_priority(annotation: Mapping[str, Any]) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), str(annotation.get("updated_at") or annotation.get("created_at") or "")


def _convert_to_upload_name(name: str) -> str:
    """Return a file name as Label Studio stores it, without spaces and special characters."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))


def _get_image_path(data: Mapping[str, Any], tag_name: str | None) -> str:
    """Return the path of the only image in a task's ``data``, or of the one whose key is the image tag's name."""
    paths = {key: _convert_url_to_path(value) for key, value in data.items() if isinstance(value, str)}
    paths = {key: path for key, path in paths.items() if posixpath.splitext(path)[1].lower() in IMAGE_SUFFIXES}
    if len(paths) == 1:
        return next(iter(paths.values()))
    if path := paths.get(tag_name or "image"):
        return path
    raise _InvalidTaskError(f"its data field has {len(paths)} image paths, but must have exactly one")


def _convert_url_to_path(url: str) -> str:
    """Return the file path in a URL of an upload, of local storage or of a web server. Nothing is downloaded."""
    if not url.startswith(("/data/", "http://", "https://")):
        return url
    parts = urlsplit(url)
    local_paths = parse_qs(parts.query.replace("+", "%2B")).get("d") if "/local-files" in parts.path else None
    return local_paths[0] if local_paths else unquote(parts.path)
