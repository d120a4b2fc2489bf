"""An annotation that consists only of polygons with holes, and that can be split into the tiles of a large scene."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from segcore.data.prepare.masks.painting import RasterizedLabels
from segcore.data.prepare.masks.rasterization import ShapeAnnotation
from segcore.errors import ImageDecodeError


def compute_ring_bounds(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Return ``(min_x, min_y, max_x, max_y)`` for each of the non-empty ``rings``, with shape ``[N, 4]``."""
    if not rings:
        return np.empty((0, 4))
    points = np.concatenate(rings)
    start_indices = np.cumsum([0, *map(len, rings[:-1])])
    return np.hstack([np.minimum.reduceat(points, start_indices), np.maximum.reduceat(points, start_indices)])


def find_intersecting_indices(ring_bounds: np.ndarray, bounds: Sequence[float]) -> list[int]:
    """Return the indices of the rows of ``ring_bounds`` that intersect ``(min_x, min_y, max_x, max_y)``."""
    is_intersecting = (ring_bounds[:, :2] < bounds[2:]) & (ring_bounds[:, 2:] > bounds[:2])
    return np.flatnonzero(is_intersecting.all(axis=1)).tolist()


def format_extent(ring_bounds: np.ndarray) -> str:
    """Return the union of ``ring_bounds`` as text such as ``x 0 to 640, y 0 to 480``."""
    min_x, min_y = ring_bounds[:, :2].min(axis=0)
    max_x, max_y = ring_bounds[:, 2:].max(axis=0)
    return f"x {min_x:.8g} to {max_x:.8g}, y {min_y:.8g} to {max_y:.8g}"


@dataclass(frozen=True, slots=True)
class PolygonAnnotation(ShapeAnnotation):
    """Shapes of the kind "rings". Their layers must be distinct for all tiles to draw them in the same order."""

    offset: tuple[int, int] | None = None  # The (x, y) of a tile in its scene. The tiles share the scene's arrays.

    def find_extent_problem(self, size: tuple[int, int]) -> str | None:
        """Return a description if there are polygons and all of them are outside an image of ``size``."""
        ring_bounds = compute_ring_bounds([shape.data[0] for shape in self.shapes])
        if not self.shapes or find_intersecting_indices(ring_bounds, (0, 0, size[1], size[0])):
            return None
        return (
            f"all polygons are outside the image: they span {format_extent(ring_bounds)}, and the image has a width "
            f"of {size[1]} and a height of {size[0]} pixels"
        )

    def rasterize(self, size: tuple[int, int], labels: Mapping[str, int]) -> RasterizedLabels:
        if self.offset is None and (problem := self.find_extent_problem(size)):
            raise ImageDecodeError(problem)
        offset = np.array(self.offset or (0, 0))
        shapes = tuple(shape._replace(data=[ring - offset for ring in shape.data]) for shape in self.shapes)
        return ShapeAnnotation(self.origin, shapes, None).rasterize(size, labels)

    def split_into_tiles(self, tiles: Sequence[tuple[int, int, int, int]]) -> list["PolygonAnnotation"]:
        """Return an annotation for each ``(top, left, height, width)``, with only the rings that can affect it."""
        rings = [ring for shape in self.shapes for ring in shape.data]
        shape_indices = [index for index, shape in enumerate(self.shapes) for _ in shape.data]
        ring_bounds = compute_ring_bounds(rings)
        annotations = []
        for top, left, height, width in tiles:
            rings_by_shape_index = defaultdict(list)
            for index in find_intersecting_indices(ring_bounds, (left, top, left + width, top + height)):
                rings_by_shape_index[shape_indices[index]].append(rings[index])
            shapes = tuple(self.shapes[index]._replace(data=data) for index, data in rings_by_shape_index.items())
            annotations.append(replace(self, shapes=shapes, offset=(left, top)))
        return annotations
