"""Rasterizes polygons and other shapes, each by the convention of its annotation tool."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from segcore.data.prepare.inputs import NamedAnnotation, format_size
from segcore.data.prepare.masks.brush_rle import decode_brush_alpha
from segcore.data.prepare.masks.decoding import decode_mask
from segcore.data.prepare.masks.painting import (
    EMPTY_REGION,
    LabeledRegion,
    PackedRegion,
    RasterizedLabels,
    compose_regions,
)
from segcore.errors import ImageDecodeError
from segcore.labels import IGNORE_INDEX, IGNORE_NAME

# LabelMe's defaults, in pixels.
LINE_WIDTH = 10
POINT_RADIUS = 5
# Filling a polygon takes memory in proportion to its outline, including any part outside the image.
MAX_COORDINATE_FACTOR = 20  # Relative to the image's longer side.
MAX_OUTLINE_LENGTH = 5_000_000  # In pixels.
MAX_PATCH_AREA_FACTOR = 4  # Relative to the image's area.
MAX_CLASS_NAME_LENGTH = 200
MAX_COORDINATE = 1e12  # The limit for rings, which are clipped to the image before they are filled.
ELLIPSE_VERTEX_COUNT = 360
BOX_LAYER = -1  # An object that has only a bounding box is ignored, and lies below all other shapes.


class SizeMismatchError(ImageDecodeError):
    """The annotation was drawn on an image of another size."""


class Shape(NamedTuple):
    """One annotated object. ``kind`` determines the content of ``data``:

    - "coco": one flat array ``[x0, y0, x1, y1, ...]`` per polygon, in pixels.
    - "coco runs": ``[(height, width), counts]``, a COCO run-length encoding whose counts may be compressed.
    - "yolo": one flat array, in fractions of the image size.
    - "png" and "row runs": ``[left, top, content, height, width]``, a mask patch from LabelMe or CVAT.
    - "rings": one ``[N, 2]`` array for the exterior and for each hole, in pixels from the image's top left corner.
    - "brush runs" and "brush png": ``[content]``, the bytes of a Label Studio brush or bitmask region.
    - A LabelMe shape type, such as "polygon" or "circle": one array of points, in pixels.
    """

    label: str  # The class name, or IGNORE_NAME.
    kind: str
    data: Any
    layer: int = 0  # The format's explicit z-order. Within a layer, smaller shapes lie on top.


@dataclass(frozen=True, slots=True)
class ShapeAnnotation(NamedAnnotation):
    """The shapes of one image."""

    origin: str  # Names the annotation in messages.
    shapes: tuple[Shape, ...]
    image_size: tuple[int, int] | None  # The (height, width) that the annotation tool recorded.

    def __str__(self) -> str:
        return self.origin

    @property
    def content_tag(self) -> str:
        digest = hashlib.sha256(repr(self.image_size).encode())
        for shape in self.shapes:
            digest.update(ascii((shape.label, shape.kind, len(shape.data), shape.layer)).encode())
            for item in shape.data:
                digest.update(item.tobytes() if isinstance(item, np.ndarray) else ascii(item).encode())
        return digest.hexdigest()[:32]

    def rasterize(self, size: tuple[int, int], labels: Mapping[str, int]) -> RasterizedLabels:
        if self.image_size is not None and self.image_size != size:
            raise SizeMismatchError(
                f"it was drawn on {format_size(self.image_size)} pixels, but its image is {format_size(size)}"
            )
        regions = []
        for shape in self.shapes:
            try:
                region = _RASTERIZERS.get(shape.kind, _rasterize_with_pillow)(shape, size)
            except (ValueError, TypeError, IndexError, OverflowError) as error:
                raise ImageDecodeError(f"a shape of class {shape.label} cannot be rasterized ({error})") from error
            label = IGNORE_INDEX if shape.label == IGNORE_NAME else labels[shape.label]
            regions.append(LabeledRegion(region, label, shape.layer))
        return compose_regions(size, labels[""], regions)


def _validate_points(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return ``points``, or raise ``ValueError`` if they contain NaN or would take too much memory to fill."""
    if not np.abs(points).max(initial=0) <= MAX_COORDINATE_FACTOR * max(size):
        raise ValueError("it lies far outside the image")
    vertices = points.ravel()[: points.size // 2 * 2].reshape(-1, 2)
    if np.abs(np.diff(vertices, axis=0)).sum() > MAX_OUTLINE_LENGTH:
        raise ValueError(f"its outline is longer than the limit of {MAX_OUTLINE_LENGTH:,} pixels")
    return points


def _rasterize_coco_polygons(shape: Shape, size: tuple[int, int]) -> PackedRegion:
    from pycocotools import mask as coco_mask

    polygons = [_validate_points(polygon, size).tolist() for polygon in shape.data]
    rle = coco_mask.merge(coco_mask.frPyObjects(polygons, *size))
    return _expand_column_runs(_decompress_coco_counts(rle["counts"]), size)


def _rasterize_coco_rle(shape: Shape, size: tuple[int, int]) -> PackedRegion:
    rle_size, counts = shape.data
    if tuple(rle_size) != size:
        raise ValueError(f"its run-length encoding is for {format_size(rle_size)} pixels")
    run_lengths = _decompress_coco_counts(counts.encode()) if isinstance(counts, str) else counts
    return _expand_column_runs(run_lengths, size)


def _decompress_coco_counts(counts: bytes) -> np.ndarray:
    """Return the run lengths of a compressed COCO RLE. pycocotools can only decode it to a full-size mask.

    Each signed number is stored in 5-bit groups, least significant first, one group per character. From the fourth
    number on, each is the difference from the number two positions earlier.
    """
    continuation_bit = 0x20
    sign_bit = 0x10
    groups = np.frombuffer(counts, np.uint8).astype(np.int64) - ord("0")
    last_indices = np.flatnonzero(groups & continuation_bit == 0)
    group_counts = np.diff(last_indices, prepend=-1)
    first_indices = last_indices - group_counts + 1
    groups[last_indices] -= 2 * (groups[last_indices] & sign_bit)
    groups[groups >= continuation_bit] -= continuation_bit
    shifts = 5 * (np.arange(len(groups)) - first_indices.repeat(group_counts))
    run_lengths = np.add.reduceat(groups << shifts, first_indices)
    for start in (1, 2):
        run_lengths[start::2] = run_lengths[start::2].cumsum()
    return run_lengths


def _expand_runs(run_lengths: np.ndarray) -> np.ndarray:
    """Expand alternating background and foreground runs to a flat boolean array."""
    return (np.arange(len(run_lengths)) % 2).astype(bool).repeat(run_lengths)


def _expand_column_runs(run_lengths: np.ndarray, size: tuple[int, int]) -> PackedRegion:
    """Expand column-major runs, but only from the first to the last column that contains foreground."""
    pixel_count = math.prod(size)
    if run_lengths.sum() != pixel_count or run_lengths.min() < 0 or run_lengths.max() > pixel_count:
        raise ValueError("its run lengths do not add up to the image size")
    height = size[0]
    run_lengths = run_lengths[: len(run_lengths) // 2 * 2].astype(np.int64)  # Drop a final background run.
    if not len(run_lengths):
        return EMPTY_REGION
    left = int(run_lengths[0] // height)
    run_lengths[0] %= height
    run_lengths = np.append(run_lengths, -run_lengths.sum() % height)  # Fill the last column with background.
    return PackedRegion.from_mask(_expand_runs(run_lengths).reshape(-1, height).T, left=left)


def _rasterize_yolo_polygon(shape: Shape, size: tuple[int, int]) -> PackedRegion:
    height, width = size
    points = shape.data[0].reshape(-1, 2) * np.array([width, height], np.float32)
    points = _validate_points(points, size).astype(np.int32)
    left, top = points.min(axis=0).clip(0, (width, height)).tolist()
    right, bottom = (points.max(axis=0) + 1).clip(0, (width, height)).tolist()
    mask = np.zeros((bottom - top, right - left), np.uint8)
    if mask.size:
        cv2.fillPoly(mask, [points - np.int32([left, top])], 1)
    return PackedRegion.from_mask(mask.view(bool), top, left)


def _rasterize_mask_patch(shape: Shape, size: tuple[int, int]) -> PackedRegion:
    """Rasterize a patch that LabelMe stores as a PNG, which may need cropping, or CVAT as row-major runs."""
    left, top, content, height, width = shape.data
    if shape.kind == "png":
        mask = np.atleast_3d(decode_mask(content).pixels).max(axis=2)[:height, :width] > 0
    else:
        area = height * width
        if content.min() < 0 or content.sum() != area or area > MAX_PATCH_AREA_FACTOR * math.prod(size):
            raise ValueError("its run lengths do not add up to its size")
        mask = _expand_runs(content).reshape(height, width)
    visible_rows = slice(max(-top, 0), max(size[0] - top, 0))
    visible_columns = slice(max(-left, 0), max(size[1] - left, 0))
    return PackedRegion.from_mask(mask[visible_rows, visible_columns], max(top, 0), max(left, 0))


def _rasterize_rings(shape: Shape, size: tuple[int, int]) -> PackedRegion:
    """Select the pixels whose centers are inside the rings, by the even-odd rule."""
    height, width = size
    starts = np.concatenate(shape.data)
    ends = np.concatenate([part for ring in shape.data for part in (ring[1:], ring[:1])])
    if not np.abs(starts).max() <= MAX_COORDINATE:
        raise ValueError("it lies far outside the image")

    # An edge crosses each row whose center is between the y coordinates of its end points.
    start_rows = np.ceil(starts[:, 1] - 0.5).clip(0, height).astype(int)
    end_rows = np.ceil(ends[:, 1] - 0.5).clip(0, height).astype(int)
    row_counts = np.abs(end_rows - start_rows)
    if row_counts.sum() > MAX_OUTLINE_LENGTH:
        raise ValueError(f"its outline is longer than the limit of {MAX_OUTLINE_LENGTH:,} pixels")
    edge_indices = np.arange(len(starts)).repeat(row_counts)
    if not len(edge_indices):
        return EMPTY_REGION
    row_offsets = np.minimum(start_rows, end_rows) - (row_counts.cumsum() - row_counts)
    rows = np.arange(len(edge_indices)) + row_offsets[edge_indices]
    start_x, start_y = starts[edge_indices].T
    delta_x, delta_y = (ends - starts)[edge_indices].T
    crossing_x = start_x + (rows + 0.5 - start_y) * delta_x / delta_y
    columns = np.floor(crossing_x + 0.5).clip(0, width).astype(int)

    # Each crossing inverts the pixels to its right.
    top = int(rows.min())
    left = int(columns.min())
    crossings = np.zeros((rows.max() + 1 - top, columns.max() + 1 - left), bool)
    np.logical_xor.at(crossings, (rows - top, columns - left), True)
    return PackedRegion.from_mask(np.logical_xor.accumulate(crossings[:, :-1], axis=1), top, left)


def _rasterize_brush(shape: Shape, size: tuple[int, int]) -> PackedRegion:
    """Select the pixels that have at least half of the maximum alpha, because brush strokes are antialiased."""
    content = shape.data[0].tobytes()
    alpha = decode_brush_alpha(content, size) if shape.kind == "brush runs" else decode_mask(content).alpha
    if alpha is None or alpha.shape != size:
        raise ValueError(f"its PNG has no alpha channel of {format_size(size)} pixels")
    return PackedRegion.from_mask(alpha >= max(math.ceil(alpha.max() / 2), 1))


def _rasterize_with_pillow(shape: Shape, size: tuple[int, int]) -> PackedRegion:
    vertices = _validate_points(shape.data[0], size).reshape(-1, 2)
    points = [(x, y) for x, y in vertices.tolist()]
    radius = math.dist(*points) if shape.kind == "circle" else POINT_RADIUS
    bounds = np.array([vertices.min(axis=0) - radius - LINE_WIDTH, vertices.max(axis=0) + radius + LINE_WIDTH])
    left, top, right, bottom = bounds.clip(0, size[::-1]).astype(int).ravel().tolist()
    # The shape is drawn at its original coordinates and then cropped, as translating it could change the rounding.
    canvas = Image.new("1", (right, bottom))
    _draw_shape(ImageDraw.Draw(canvas), shape.kind, points, radius)
    if left == right or top == bottom:
        return EMPTY_REGION
    window = Image.new("1", (right - left, bottom - top))
    window.paste(canvas, (-left, -top))  # `Image.crop` would apply Pillow's limit on the image size.
    return PackedRegion.from_mask(np.asarray(window), top, left)


def _draw_shape(draw: ImageDraw.ImageDraw, kind: str, points: list[tuple[float, float]], radius: float) -> None:
    if kind in ("line", "linestrip"):
        draw.line(points, fill=1, width=LINE_WIDTH, joint="curve")
    elif kind == "rectangle":
        xs, ys = zip(*points, strict=True)
        draw.rectangle((min(xs), min(ys), max(xs), max(ys)), fill=1, outline=1)
    elif kind in ("circle", "point", "points"):
        centers = points[:1] if kind == "circle" else points
        for x, y in centers:
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=1, outline=1)
    elif kind in ("polygon", "oriented_rectangle", "rotation"):
        draw.polygon(points, fill=1, outline=1)
    else:
        raise ValueError(f"the shape type {kind!r} is not supported")


_RASTERIZERS = {
    "coco": _rasterize_coco_polygons,
    "coco runs": _rasterize_coco_rle,
    "yolo": _rasterize_yolo_polygon,
    "png": _rasterize_mask_patch,
    "row runs": _rasterize_mask_patch,
    "rings": _rasterize_rings,
    "brush runs": _rasterize_brush,
    "brush png": _rasterize_brush,
}


def convert_box_to_polygon(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    """Return the four corners of a box as a flat array ``[x0, y0, x1, y1, ...]``."""
    return np.array([left, top, right, top, right, bottom, left, bottom], float)


def convert_ellipse_to_points(center: ArrayLike, radii: ArrayLike) -> np.ndarray:
    """Return the ``[N, 2]`` vertices of a polygon that approximates an axis-aligned ellipse."""
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
    return np.column_stack([np.cos(angles), np.sin(angles)]) * np.array(radii, float) + np.array(center, float)


def rotate_points(points: np.ndarray, radians: float, center: np.ndarray) -> np.ndarray:
    """Rotate ``[N, 2]`` points about ``center``, clockwise as the image is displayed."""
    if not radians:
        return points
    rotation = [[np.cos(radians), np.sin(radians)], [-np.sin(radians), np.cos(radians)]]
    return (points - center) @ rotation + center


def sanitize_class_name(value: object) -> str:
    """Return ``value`` as a class name of limited length, without control characters or redundant whitespace."""
    printable = "".join(character if character.isprintable() else " " for character in str(value))
    return " ".join(printable.split())[:MAX_CLASS_NAME_LENGTH] or "unnamed"
