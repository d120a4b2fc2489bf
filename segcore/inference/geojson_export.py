"""Converts a label map to GeoJSON, with one polygon for each 4-connected component of each class.

The polygons follow the pixel edges and are not simplified, so ``prepare`` reads them back to the same labels. The
background has no polygons, and ignored pixels have the class ``IGNORE_NAME``.
"""

import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from segcore.data.io import georeferencing, tiff
from segcore.errors import ImageDecodeError
from segcore.labels import IGNORE_INDEX, IGNORE_NAME, ClassInfo, find_background_index

DEGREE_DECIMALS = 9  # This is a resolution of about 0.1 mm.
_IGNORE_CLASS = ClassInfo(name=IGNORE_NAME, colour=(0, 0, 0))
# rasterio wraps an array in a dataset inside `warnings.catch_warnings`, which is not thread-safe.
_ARRAY_POLYGONIZATION_LOCK = threading.Lock()


class _Polygon(NamedTuple):
    class_info: ClassInfo
    rings: list[np.ndarray]  # The exterior and then the holes, each closed and of shape [N, 2].


def encode_geojson(labels: np.ndarray, classes: Sequence[ClassInfo]) -> bytes:
    """Return a FeatureCollection of QuPath annotations, in pixels from the image's top left corner.

    Args:
        labels: Class indices or ``IGNORE_INDEX``, as ``uint8 [H, W]``.
        classes: The classes, by index.
    """
    with _ARRAY_POLYGONIZATION_LOCK, tiff.create_gdal_environment():
        polygons = _polygonize_labels(np.ascontiguousarray(labels), classes)
    return _encode_collection(map(_build_qupath_feature, polygons))


def encode_tiff_geojson(mask_content: bytes, classes: Sequence[ClassInfo]) -> bytes:
    """Return a FeatureCollection for a mask in a TIFF file, which is decoded by rows and never as a whole.

    With a geotransform, the coordinates are WGS 84 longitudes and latitudes, as RFC 7946 requires. A scene that has no
    such coordinates, or that crosses the antimeridian, keeps its own CRS, which the ``crs`` member names. Without a
    geotransform, the result is that of ``encode_geojson``.

    Args:
        mask_content: A TIFF file with one ``uint8`` band of class indices or ``IGNORE_INDEX``.
        classes: The classes, by index.

    Raises:
        ImageDecodeError: If the file has several pages.
    """
    import rasterio

    with tiff.open_tiff(mask_content) as page:
        header = page.header
        if header.page_count > 1:
            raise ImageDecodeError(f"it has {header.page_count} pages, and GeoJSON is written only for a single page")
        polygons = _polygonize_labels(rasterio.band(page.dataset, 1), classes)
    if not georeferencing.has_geotransform(header):
        return _encode_collection(map(_build_qupath_feature, polygons))
    if wgs84_polygons := _reproject_to_wgs84(polygons, header.crs):
        return _encode_collection(map(_build_map_feature, wgs84_polygons))
    if not polygons:
        return _encode_collection([])
    crs = {"type": "name", "properties": {"name": header.crs}} if header.crs else None
    return _encode_collection(map(_build_map_feature, polygons), crs=crs)


def _polygonize_labels(labels: Any, classes: Sequence[ClassInfo]) -> list[_Polygon]:
    """Return the polygons of an array in pixel coordinates, or those of a rasterio band in its own coordinates."""
    from rasterio import features

    background_index = find_background_index([class_info.name for class_info in classes])
    # GDAL skips the pixels whose mask is 0. This avoids tracing the background, which has a hole for every object.
    mask = labels if background_index == 0 else None
    return [
        _Polygon(
            _IGNORE_CLASS if label == IGNORE_INDEX else classes[int(label)],
            [np.array(ring) for ring in geometry["coordinates"]],
        )
        for geometry, label in features.shapes(labels, mask=mask, connectivity=4)
        if label != background_index
    ]


def _reproject_to_wgs84(polygons: Sequence[_Polygon], crs: str) -> list[_Polygon] | None:
    """Return None if there are no polygons, ``crs`` cannot be transformed, or the polygons span the antimeridian."""
    if not crs or not polygons:
        return None
    rings = [polygon.rings for polygon in polygons]
    with suppress(georeferencing.ReprojectionError):
        points = georeferencing.reproject_points(georeferencing.concatenate_rings(rings), crs, georeferencing.WGS84)
        if np.ptp(points[:, 0]) <= 180:
            rings = georeferencing.split_into_rings(points.round(DEGREE_DECIMALS), rings)
            return [polygon._replace(rings=item) for polygon, item in zip(polygons, rings, strict=True)]
    return None


def _build_qupath_feature(polygon: _Polygon) -> dict[str, Any]:
    classification = {"name": polygon.class_info.name, "color": polygon.class_info.colour}
    properties = {"objectType": "annotation", "classification": classification}
    return _build_feature((ring.astype(int) for ring in polygon.rings), properties)


def _build_map_feature(polygon: _Polygon) -> dict[str, Any]:
    return _build_feature(_orient_rings(polygon.rings), {"class": polygon.class_info.name})


def _orient_rings(rings: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the exterior counterclockwise and the holes clockwise, as RFC 7946 requires."""
    for index, ring in enumerate(rings):
        is_counterclockwise = georeferencing.compute_signed_area(ring) > 0
        yield ring if is_counterclockwise == (index == 0) else ring[::-1]


def _build_feature(rings: Iterable[np.ndarray], properties: dict[str, Any]) -> dict[str, Any]:
    geometry = {"type": "Polygon", "coordinates": [ring.tolist() for ring in rings]}
    return {"type": "Feature", "properties": properties, "geometry": geometry}


def _encode_collection(features: Iterable[dict[str, Any]], **members: Any) -> bytes:
    """Encode one feature at a time, because coordinates take far more memory as Python lists than as text."""
    header = json.dumps({"type": "FeatureCollection", **members}).removesuffix("}")
    lines = ",\n".join(json.dumps(feature, separators=(",", ":")) for feature in features)
    return f'{header}, "features": [\n{lines}\n]}}\n'.encode()
