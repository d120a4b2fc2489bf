"""Converts label maps to objects: their counts, and their polygons in the LabelMe and COCO formats."""

from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from segcore.labels import IGNORE_INDEX, IGNORE_NAME, count_pixel_values, find_background_index

# A polygon may deviate this far from its contour, so that it has few enough vertices to edit by hand.
SIMPLIFICATION_TOLERANCE_PIXELS = 0.7
MIN_VERTEX_COUNT = 3


def count_pixels_and_objects(labels: np.ndarray, class_count: int) -> tuple[list[int], list[int]]:
    """Return the pixel count and the number of 8-connected components of each class."""
    areas = count_pixel_values(labels)[:class_count].tolist()
    object_counts = [0] * class_count
    for label, area in enumerate(areas):
        if area:
            component_count, _ = cv2.connectedComponents((labels == label).view(np.uint8))
            object_counts[label] = component_count - 1  # OpenCV counts the remaining pixels as component 0.
    return areas, object_counts


def build_labelme_document(labels: np.ndarray, class_names: Sequence[str], image_name: str) -> dict[str, Any]:
    """Return the content of the LabelMe JSON file for the label map ``labels``.

    LabelMe polygons cannot have holes, and are drawn in order. Shapes are therefore sorted by descending area, and a
    hole is a later shape with the class of the pixels inside it.
    """
    height, width = labels.shape
    polygons = sorted(_iter_labelme_polygons(labels, class_names), key=lambda polygon: -polygon[0])
    if find_background_index(class_names) is None:
        # Without a background class, the pixels that no polygon covers must be read back as ignored.
        corners = [[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]]
        polygons.insert(0, (0, IGNORE_NAME, corners))
    shapes: list[dict[str, Any]] = [
        {"label": class_name, "points": points, "group_id": None, "shape_type": "polygon", "flags": {}}
        for _, class_name, points in polygons
    ]
    return {
        "version": "5.0.0",
        "flags": {},
        "shapes": shapes,
        "imagePath": image_name,
        "imageData": None,
        "imageHeight": height,
        "imageWidth": width,
    }


def _iter_labelme_polygons(labels: np.ndarray, class_names: Sequence[str]) -> Iterator[tuple[float, str, list]]:
    """Yield the area, class name and vertices of each component, except background at the image border."""
    image_height, image_width = labels.shape
    background_index = find_background_index(class_names)
    for label in _list_present_labels(labels):
        # With 8-connectivity, a hole would merge with the exterior wherever its outline is only diagonally connected.
        class_mask = (labels == label).view(np.uint8)
        _, components, statistics, _ = cv2.connectedComponentsWithStats(class_mask, connectivity=4)
        for component_id, (left, top, width, height, _) in enumerate(statistics[1:].tolist(), 1):
            right = left + width
            bottom = top + height
            touches_border = left == 0 or top == 0 or right == image_width or bottom == image_height
            if label == background_index and touches_border:
                continue
            mask = (components[top:bottom, left:right] == component_id).view(np.uint8)
            (contour,), _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))
            yield cv2.contourArea(contour), _get_class_name(label, class_names), _simplify_contour(contour).tolist()


def iter_coco_annotations(labels: np.ndarray, class_names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield a COCO annotation for each 8-connected component, with its class name as ``category``.

    A component is encoded as a polygon, or with run-length encoding if it has holes.
    """
    background_index = find_background_index(class_names)
    for label in _list_present_labels(labels):
        if label == background_index:
            continue
        _, components, statistics, _ = cv2.connectedComponentsWithStats((labels == label).view(np.uint8))
        for component_id, (left, top, width, height, area) in enumerate(statistics[1:].tolist(), 1):
            mask = (components[top : top + height, left : left + width] == component_id).view(np.uint8)
            # COCO polygons follow pixel edges, but OpenCV contours follow pixel centers. Tracing at twice the
            # resolution and halving the coordinates gives the edges.
            upsampled_mask = mask.repeat(2, axis=0).repeat(2, axis=1)
            contours, _ = cv2.findContours(upsampled_mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
            has_holes = len(contours) > 1
            segmentation: list | dict[str, Any]
            if has_holes:
                segmentation = _encode_coco_rle(components[:, left : left + width] == component_id, left, labels.shape)
            else:
                vertices = _simplify_contour((contours[0] + 1) // 2) + np.array([left, top])
                segmentation = [vertices.ravel().tolist()]
            yield {
                "category": _get_class_name(label, class_names),
                "segmentation": segmentation,
                "bbox": [left, top, width, height],
                "area": area,
                "iscrowd": int(has_holes),
            }


def _list_present_labels(labels: np.ndarray) -> list[int]:
    return np.flatnonzero(count_pixel_values(labels)).tolist()


def _get_class_name(label: int, class_names: Sequence[str]) -> str:
    return IGNORE_NAME if label == IGNORE_INDEX else class_names[label]


def _simplify_contour(contour: np.ndarray) -> np.ndarray:
    """Return the vertices of an OpenCV contour, shape ``[N, 2]``. Vertices repeat if there are fewer than three."""
    simplified = cv2.approxPolyDP(contour, SIMPLIFICATION_TOLERANCE_PIXELS, closed=True)
    vertices = (simplified if len(simplified) > MIN_VERTEX_COUNT else contour)[:, 0]
    return np.resize(vertices, (max(len(vertices), MIN_VERTEX_COUNT), 2))


def _encode_coco_rle(column_mask: np.ndarray, left: int, image_size: tuple[int, ...]) -> dict[str, Any]:
    """Run-length encode an object, given its mask in the full-height image columns that start at ``left``."""
    from pycocotools import mask as coco_mask

    height, width = image_size
    transitions = np.flatnonzero(np.diff(column_mask.ravel("F"), prepend=False, append=False)) + left * height
    run_lengths = np.trim_zeros(np.diff(transitions, prepend=0, append=height * width), "b")
    encoded = coco_mask.frPyObjects({"size": image_size, "counts": run_lengths.tolist()}, height, width)
    return {"size": [height, width], "counts": encoded["counts"].decode()}
