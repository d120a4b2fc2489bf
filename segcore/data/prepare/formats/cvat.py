"""Reads CVAT's XML export format, "CVAT for images"."""

import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from segcore.data.io.files import SourceFile
from segcore.data.prepare.discovery import path_tokens
from segcore.data.prepare.formats import annotation_io
from segcore.data.prepare.inputs import ImageFile
from segcore.data.prepare.masks.rasterization import (
    Shape,
    ShapeAnnotation,
    convert_box_to_polygon,
    convert_ellipse_to_points,
    rotate_points,
    sanitize_class_name,
)
from segcore.data.prepare.source import SamplePair, Source
from segcore.errors import UserError
from segcore.labels import ClassRow

MAX_XML_DEPTH = 32
AREA_SHAPE_TAGS = ("polygon", "box", "ellipse", "mask")


def read(files: Sequence[SourceFile], label_files: Sequence[SourceFile]) -> Source | None:
    xml_files = annotation_io.find_annotation_files(label_files, ".xml", b"<annotations")
    if not xml_files:
        return None
    source = Source("CVAT polygons", handled_files=set(xml_files))
    image_index = annotation_io.FileIndex.from_images(files)
    skipped_tag_counts: Counter[str] = Counter()
    hex_colors: dict[str, str] = {}
    for file in xml_files:
        for element in _iter_root_children(file):
            if element.tag == "meta":
                for label in element.iterfind(".//labels/label"):
                    hex_colors.setdefault(sanitize_class_name(label.findtext("name")), label.findtext("color") or "")
            elif element.tag == "track":
                raise UserError(f"{file} is CVAT's format for video. Export as CVAT for images, including the images.")
            elif element.tag == "image":
                skipped_tag_counts.update(shape.tag for shape in element if shape.tag not in AREA_SHAPE_TAGS)
                _add_image(source, file, element, image_index)
    for name in dict.fromkeys([*hex_colors, *annotation_io.list_shape_labels(source)]):
        source.annotation_classes.append(ClassRow(name, _parse_hex_color(hex_colors.get(name, ""))))
    if skipped_tag_counts:
        counts = ", ".join(f"{count:,} {tag}" for tag, count in skipped_tag_counts.items())
        source.notes.append(f"Left out the shapes that have no area, as CVAT's mask export does: {counts}.")
    return source


def _parse_hex_color(text: str) -> tuple[int, int, int] | None:
    if not re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return None
    red, green, blue = bytes.fromhex(text[1:])
    return red, green, blue


def _iter_root_children(file: SourceFile) -> Iterator[Element]:
    """Yield the children of the root element one at a time, freeing each after use."""
    content = annotation_io.read_bytes(file)
    if b"<!ENTITY" in content:
        raise UserError(f"{file} defines XML entities, which CVAT never does.")
    depth = 0
    try:
        for event, element in ElementTree.iterparse(io.BytesIO(content), ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_XML_DEPTH:
                raise UserError(f"{file} is nested too deeply to be an annotation file.")
            if event == "end" and depth == 1:
                yield element
                element.clear()
    except ElementTree.ParseError as error:
        raise UserError(f"{file} is not valid XML: {error}") from error


def _add_image(source: Source, file: SourceFile, element: Element, image_index: annotation_io.FileIndex) -> None:
    name = element.get("name", "")
    subset = element.get("subset", "")
    try:
        shapes = tuple(_parse_shape(child) for child in element if child.tag in AREA_SHAPE_TAGS)
        size = (int(element.attrib["height"]), int(element.attrib["width"]))
    except (KeyError, ValueError, OverflowError) as error:
        source.problems.append(f"{file}: the labels of {name} are damaged ({error!r})")
        return
    matches = image_index.find_nearest(f"{subset}/{name}" if subset else name, file)
    if len(matches) != 1:
        source.problems.append(f"{file}: {annotation_io.format_lookup_error(matches, name)}")
        return
    annotation = ShapeAnnotation(f"{file}, for {name}", shapes, size)
    source.pairs.append(SamplePair(ImageFile(matches[0]), annotation, path_tokens.parse_strict_split_name(subset)))


def _parse_shape(element: Element) -> Shape:
    def get_floats(*keys: str) -> list[float]:
        return [float(element.attrib[key]) for key in keys]

    label = sanitize_class_name(element.attrib["label"])
    layer = int(element.get("z_order", 0))
    if element.tag == "mask":
        left, top, height, width = map(int, get_floats("left", "top", "height", "width"))
        run_lengths = np.array(element.attrib["rle"].split(","), np.int64)
        return Shape(label, "row runs", [left, top, run_lengths, height, width], layer)
    if element.tag == "polygon":
        return Shape(label, "coco", [np.array(re.split("[,;]", element.attrib["points"]), float)], layer)
    if element.tag == "box":
        points = convert_box_to_polygon(*get_floats("xtl", "ytl", "xbr", "ybr")).reshape(-1, 2)
    else:
        points = convert_ellipse_to_points(get_floats("cx", "cy"), get_floats("rx", "ry"))
    points = rotate_points(points, np.radians(float(element.get("rotation", 0))), points.mean(axis=0))
    return Shape(label, "coco", [points.ravel()], layer)
