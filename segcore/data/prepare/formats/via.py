"""Reads the JSON exports and the project files of the VGG Image Annotator (VIA), versions 1 and 2."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from segcore.data.io.files import SourceFile
from segcore.data.prepare.formats import annotation_io, class_attribute
from segcore.data.prepare.formats.shape_source import ShapeSourceBuilder, translate_structure_errors
from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.masks.rasterization import (
    Shape,
    ShapeAnnotation,
    convert_box_to_polygon,
    convert_ellipse_to_points,
    rotate_points,
    sanitize_class_name,
)
from segcore.data.prepare.source import Source

AREA_SHAPE_NAMES = ("polygon", "rect", "circle", "ellipse")


class _Region(NamedTuple):
    points: np.ndarray
    attributes: dict[str, str]


class _ImageRecord(NamedTuple):
    file: SourceFile
    image_name: str
    regions: list[_Region]


def find_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    return annotation_io.find_json_files(files, lambda content: b'"shape_attributes"' in content)


def read(files: Sequence[SourceFile], label_files: Sequence[SourceFile], table: ClassTable | None) -> Source | None:
    json_files = find_files(label_files)
    if not json_files:
        return None
    builder = ShapeSourceBuilder("VIA polygons")
    builder.source.handled_files.update(json_files)
    records = []
    for file in json_files:
        with translate_structure_errors(file, "VIA JSON"):
            records += _read_records(file, builder)
    attributes = [region.attributes for record in records for region in record.regions]
    names = iter(class_attribute.resolve_class_names(attributes, table, str(json_files[0]), builder.source.notes))

    image_index = annotation_io.FileIndex.from_images(files)
    for file, image_name, regions in records:
        shapes = tuple(
            class_attribute.ignore_if_unclassified(Shape(next(names), "rings", [region.points])) for region in regions
        )
        matches = image_index.find_nearest(image_name, file)
        if len(matches) == 1:
            builder.add_annotation(file, matches[0], ShapeAnnotation(f"{file}, for {image_name}", shapes, None))
        else:
            builder.source.problems.append(f"{file}: {annotation_io.format_lookup_error(matches, image_name)}")
    return builder.build_source()


def _list_items(container: list | dict) -> list:
    """VIA stores images and regions in objects or in arrays, depending on its version."""
    return list(container.values()) if isinstance(container, dict) else container


def _read_records(file: SourceFile, builder: ShapeSourceBuilder) -> list[_ImageRecord]:
    """Return the images that have a shape with an area. VIA also lists the images that were never opened."""
    content = annotation_io.read_json(file)
    is_project = "_via_img_metadata" in content
    definitions = content.get("_via_attributes", {}).get("region", {}) if is_project else {}
    records = []
    for image in _list_items(content["_via_img_metadata"] if is_project else content):
        regions = []
        for region in filter(None, _list_items(image["regions"])):
            shape = region["shape_attributes"]
            if shape.get("name") in AREA_SHAPE_NAMES:
                attributes = _parse_attributes(region.get("region_attributes") or {}, definitions)
                regions.append(_Region(_parse_points(shape), attributes))
            else:
                builder.skipped_type_counts[sanitize_class_name(shape.get("name"))] += 1
        if regions:
            records.append(_ImageRecord(file, str(image["filename"]), regions))
    return records


def _parse_attributes(attributes: Mapping[str, Any], definitions: Mapping[str, Any]) -> dict[str, str]:
    """Return each attribute as text. A numbered option is replaced with its description, which only projects have."""
    values = {}
    for key, value in attributes.items():
        descriptions = definitions.get(key, {}).get("options", {})
        is_checkbox = isinstance(value, dict)
        options = sorted(option for option, is_checked in value.items() if is_checked) if is_checkbox else [value]
        names = [(str(option).isdigit() and descriptions.get(str(option))) or option for option in options]
        values[key] = class_attribute.MULTIPLE_CLASS_SEPARATOR.join(names) if is_checkbox else names[0]
    return class_attribute.normalize_attributes(values)


def _parse_points(shape: Mapping[str, Any]) -> np.ndarray:
    if shape["name"] == "polygon":
        return np.array([shape["all_points_x"], shape["all_points_y"]], float).T
    if shape["name"] == "rect":
        left, top, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        return convert_box_to_polygon(left, top, left + width, top + height).reshape(-1, 2)
    center = np.array([shape["cx"], shape["cy"]], float)
    radii = [shape["r"]] * 2 if shape["name"] == "circle" else [shape["rx"], shape["ry"]]
    return rotate_points(convert_ellipse_to_points(center, radii), float(shape.get("theta") or 0), center)
