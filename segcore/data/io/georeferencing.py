"""Converts ``[N, 2]`` arrays of ``(x, y)`` points between pixel coordinates and coordinate reference systems (CRS).

A CRS is WKT or an authority code such as ``EPSG:32633``. In a geographic CRS, x is always the longitude.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from segcore.data.io import tiff
from segcore.errors import ImageDecodeError

WGS84 = "EPSG:4326"
_IDENTITY_TRANSFORM = (1, 0, 0, 0, 1, 0)


class ReprojectionError(ImageDecodeError):
    """There is no transformation between two CRSs, or the coordinates are outside its domain."""


def has_geotransform(header: tiff.TiffHeader) -> bool:
    """Return whether an affine transform maps pixels to map coordinates. Control points and RPCs do not count."""
    return header.transform != _IDENTITY_TRANSFORM


def convert_pixels_to_map(points: np.ndarray, header: tiff.TiffHeader) -> np.ndarray:
    matrix = np.reshape(header.transform, (2, 3))
    return points @ matrix[:, :2].T + matrix[:, 2]


def convert_map_to_pixels(points: np.ndarray, header: tiff.TiffHeader) -> np.ndarray:
    matrix = np.reshape(header.transform, (2, 3))
    return (points - matrix[:, 2]) @ np.linalg.pinv(matrix[:, :2]).T


@contextmanager
def _translate_reprojection_errors() -> Iterator[None]:
    from rasterio.errors import CRSError

    try:
        with tiff.translate_rasterio_errors(), tiff.create_gdal_environment():
            yield
    except (ImageDecodeError, CRSError) as error:
        raise ReprojectionError("the coordinates cannot be transformed between the two CRSs") from error


def _requires_reprojection(source_crs: str, target_crs: str) -> bool:
    return bool(source_crs and target_crs and source_crs != target_crs)


def reproject_points(points: np.ndarray, source_crs: str, target_crs: str) -> np.ndarray:
    """Return ``points`` in ``target_crs``, or raise ``ReprojectionError``. An empty CRS equals any other."""
    from rasterio import warp

    if not len(points) or not _requires_reprojection(source_crs, target_crs):
        return points
    with _translate_reprojection_errors():
        reprojected = np.column_stack(warp.transform(source_crs, target_crs, *points.T))
    if not np.isfinite(reprojected).all():
        raise ReprojectionError("the coordinates are outside the domain of the CRS")
    return reprojected


def compute_map_bounds(header: tiff.TiffHeader, crs: str) -> tuple[float, ...]:
    """Return the image's ``(min_x, min_y, max_x, max_y)`` in ``crs``. Across the antimeridian, ``min_x > max_x``."""
    from rasterio import warp

    corners = np.array([(0, 0), (header.width, 0), (0, header.height), (header.width, header.height)])
    corners = convert_pixels_to_map(corners, header)
    bounds = (*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist())
    if not _requires_reprojection(header.crs, crs):
        return bounds
    with _translate_reprojection_errors():
        return tuple(warp.transform_bounds(header.crs, crs, *bounds))


def split_into_rings(points: np.ndarray, polygons: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
    """Return ``points`` grouped like the vertices of ``polygons``. This is the inverse of ``concatenate_rings``."""
    rings = iter(np.split(points, np.cumsum([len(ring) for polygon in polygons for ring in polygon], dtype=int)))
    return [[next(rings) for _ in polygon] for polygon in polygons]


def concatenate_rings(polygons: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Return all vertices of ``polygons`` as one array, so that one call can transform them."""
    return np.concatenate([np.empty((0, 2)), *(ring for polygon in polygons for ring in polygon)])


def compute_signed_area(ring: np.ndarray) -> float:
    """Return the area of ``ring``, which is positive if it is counterclockwise with the y axis pointing up."""
    x, y = (ring - ring[0]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2
