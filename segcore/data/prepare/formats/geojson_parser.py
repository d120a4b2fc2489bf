"""Parses a GeoJSON file into polygons with attributes, without interpreting their coordinates."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from segcore.data.io.files import SourceFile
from segcore.data.io.georeferencing import WGS84
from segcore.data.io.tiff import create_gdal_environment
from segcore.data.prepare.formats import annotation_io, class_attribute
from segcore.data.prepare.formats.shape_source import translate_structure_errors
from segcore.data.prepare.masks.rasterization import MAX_COORDINATE, sanitize_class_name
from segcore.errors import UserError
from segcore.labels import Color

QUPATH_CLASS_KEY = "classification"
_QUPATH_TYPE_KEYS = frozenset(["objectType", "object_type", "isLocked"])
_QUPATH_OTHER_KEYS = _QUPATH_TYPE_KEYS | {"name", "color", "isMissing"}
# Only these forms are passed to GDAL, which would open any other name as a file or a URL.
_CRS_CODE_PATTERN = re.compile(r"(?:.*[:/])?(EPSG|ESRI)[:/](?:[\d.]*[:/])?(\d+)", re.IGNORECASE)
_WKT_PATTERN = re.compile(r"[A-Z_]+\[.*]", re.DOTALL)


@dataclass
class GeoJsonDocument:
    """The content of one file. Each part of a MultiPolygon is a separate polygon.

    Attributes:
        crs: The CRS that the ``crs`` member names, or an empty string.
        is_from_qupath: Whether the features have QuPath's properties, which implies pixel coordinates.
        polygons: The rings of each polygon, exterior first, as ``[N, 2]`` arrays.
        attributes: The normalized properties of each polygon.
        colors: The color of each QuPath classification.
        skipped_type_counts: By type, the number of geometries that are not read.
    """

    file: SourceFile
    crs: str = ""
    is_from_qupath: bool = False
    polygons: list[list[np.ndarray]] = field(default_factory=list)
    attributes: list[dict[str, str]] = field(default_factory=list)
    colors: dict[str, Color] = field(default_factory=dict)
    skipped_type_counts: Counter[str] = field(default_factory=Counter)


def parse_document(file: SourceFile) -> GeoJsonDocument:
    """Parse a FeatureCollection, a Feature, a geometry or a list of them. Raise ``UserError`` if it is invalid."""
    document = GeoJsonDocument(file)
    with translate_structure_errors(file, "GeoJSON"):
        content = annotation_io.read_json(file, _compress_polygons)
        if isinstance(content, dict) and content.get("crs"):
            document.crs = _parse_crs(content["crs"], file)
        for feature in _iter_features(content):
            _add_feature(document, feature)
    return document


def _compress_polygons(item: dict) -> dict:
    """Convert coordinates to arrays while the file is parsed. As Python lists, they can take gigabytes."""
    if item.get("type") in ("Polygon", "MultiPolygon") and "coordinates" in item:
        polygons = [item["coordinates"]] if item["type"] == "Polygon" else item["coordinates"]
        item["coordinates"] = [[_parse_ring(ring) for ring in polygon if ring] for polygon in polygons if any(polygon)]
    return item


def _parse_ring(positions: list[list[float]]) -> np.ndarray:
    ring = np.array(positions, float)[:, [0, 1]]  # A third coordinate is the elevation.
    if ring.ndim != 2 or not np.abs(ring).max() <= MAX_COORDINATE:
        raise ValueError(f"a position is not a pair of finite numbers up to {MAX_COORDINATE:g}")
    return ring


def _parse_crs(member: Mapping[str, Any] | str, file: SourceFile) -> str:
    """Return the CRS of the ``crs`` member, which the GeoJSON specification of 2008 defines."""
    from rasterio.crs import CRS
    from rasterio.errors import CRSError

    if isinstance(member, str):
        name = member
    else:
        properties = member["properties"]
        name = f"EPSG:{properties['code']}" if "code" in properties else str(properties.get("name", member))
    if name.upper().endswith("CRS84"):
        return WGS84
    with suppress(CRSError), create_gdal_environment():
        if _WKT_PATTERN.fullmatch(name):
            return CRS.from_wkt(name).to_wkt()
        if match := _CRS_CODE_PATTERN.fullmatch(name):
            return CRS.from_authority(match[1].upper(), match[2]).to_wkt()
    raise UserError(
        f"{file} has the crs {sanitize_class_name(name)}, which is neither a known EPSG code nor valid WKT."
    )


def _iter_features(item: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(item, list):
        for child in item:
            yield from _iter_features(child)
    elif item["type"] == "FeatureCollection":
        yield from _iter_features(item["features"])
    elif item["type"] == "Feature":
        yield item
        yield from _iter_features((item.get("properties") or {}).get("childObjects", []))  # QuPath's hierarchy.
    else:
        yield {"geometry": item}


def _iter_geometries(geometry: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if geometry and geometry["type"] == "GeometryCollection":
        for child in geometry["geometries"]:
            yield from _iter_geometries(child)
    elif geometry:
        yield geometry


def _add_feature(document: GeoJsonDocument, feature: Mapping[str, Any]) -> None:
    properties = feature.get("properties") or {}
    classification = properties.get(QUPATH_CLASS_KEY)
    if isinstance(classification, dict) or not _QUPATH_TYPE_KEYS.isdisjoint(properties):
        document.is_from_qupath = True
        if properties.get("objectType") == "root":
            return
        # QuPath's `name` is that of the object, and not its class.
        properties = {key: value for key, value in properties.items() if key not in _QUPATH_OTHER_KEYS}
        properties[QUPATH_CLASS_KEY] = _parse_classification(classification, document.colors)
    attributes = class_attribute.normalize_attributes(properties)
    if "nucleusGeometry" in feature:
        document.skipped_type_counts["nucleusGeometry"] += 1
    for geometry in _iter_geometries(feature.get("geometry")):
        if geometry["type"] in ("Polygon", "MultiPolygon"):
            document.polygons += geometry["coordinates"]
            document.attributes += [attributes] * len(geometry["coordinates"])
        else:
            document.skipped_type_counts[sanitize_class_name(geometry["type"])] += 1


def _parse_classification(classification: Any, colors: dict[str, Color]) -> Any:
    """Return the name of a QuPath classification, such as ``Tumor: Positive``, and add its color to ``colors``."""
    if not isinstance(classification, dict):
        return ": ".join(classification) if isinstance(classification, list) else classification
    name = classification.get("name") or ": ".join(classification.get("names", ()))
    if "colorRGB" in classification:  # Before version 0.4, the color is a signed ARGB integer.
        red, green, blue = (classification["colorRGB"] & 0xFFFFFF).to_bytes(3)
        colors.setdefault(sanitize_class_name(name), (red, green, blue))
    elif isinstance(classification.get("color"), list):
        red, green, blue = bytes(classification["color"][:3])
        colors.setdefault(sanitize_class_name(name), (red, green, blue))
    return name
