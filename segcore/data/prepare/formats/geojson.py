"""Reads GeoJSON labels: in pixels, as QuPath writes them, or in map coordinates for GeoTIFF images.

A file that is named after an image labels that image. Any other file labels every GeoTIFF that its polygons intersect.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from segcore.data.io import georeferencing
from segcore.data.io.files import SourceFile
from segcore.data.io.tiff import TiffHeader
from segcore.data.prepare.discovery import file_classification
from segcore.data.prepare.discovery.pairing import pair_images_with_masks
from segcore.data.prepare.formats import annotation_io, class_attribute
from segcore.data.prepare.formats.geojson_parser import GeoJsonDocument, parse_document
from segcore.data.prepare.formats.shape_source import ShapeSourceBuilder
from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.masks.polygon_annotation import (
    PolygonAnnotation,
    compute_ring_bounds,
    find_intersecting_indices,
    format_extent,
)
from segcore.data.prepare.masks.rasterization import Shape
from segcore.data.prepare.source import Source
from segcore.data.prepare.tiff_tiling import read_tiff_header
from segcore.errors import ImageDecodeError, format_count
from segcore.labels import Color
from segcore.runtime.threads import map_in_threads

MIN_SCENE_POLYGON_FRACTION = 0.9  # A file with more polygons outside a scene also labels other scenes.
MAX_POLYGON_EXTENT_FACTOR = 10  # Relative to a scene. If all polygons are larger, their unit is in doubt.

Polygons = dict[int, list[np.ndarray]]  # The rings in pixel coordinates, by the polygon's index in its document.


def find_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    json_files = annotation_io.find_json_files(files, _has_features)
    return sorted([*json_files, *(file for file in files if file.suffix == ".geojson")], key=str)


def _has_features(content: bytes) -> bool:
    """Exclude STAC items, which describe a scene's footprint and are not labels."""
    has_type = re.search(rb'"type"\s*:\s*"Feature(Collection)?"', content) is not None
    return has_type and b'"stac_version"' not in content


def read(files: Sequence[SourceFile], label_files: Sequence[SourceFile], table: ClassTable | None) -> Source | None:
    geojson_files = find_files(label_files)
    if not geojson_files:
        return None
    builder = ShapeSourceBuilder("GeoJSON polygons")
    builder.source.handled_files.update(geojson_files)
    documents = [parse_document(file) for file in geojson_files]
    attributes = [item for document in documents for item in document.attributes]
    names = iter(class_attribute.resolve_class_names(attributes, table, str(geojson_files[0]), builder.source.notes))

    images = [file for file in files if file.is_image]
    headers = dict(zip(images, map_in_threads(partial(read_tiff_header, image) for image in images), strict=True))
    image_by_file = _pair_by_name(images, geojson_files)
    scenes = {image: header for image, header in headers.items() if header and georeferencing.has_geotransform(header)}
    colors: dict[str, Color] = {}
    for document in documents:
        colors |= document.colors
        builder.skipped_type_counts += document.skipped_type_counts
        reader = _DocumentReader(document, [next(names) for _ in document.polygons], builder)
        image = image_by_file.get(document.file)
        try:
            if image and (document.is_from_qupath or image not in scenes):
                reader.add_pixel_labels(image)
            elif image and reader.is_specific_to_scene(image, scenes[image], len(documents)):
                reader.add_named_scene_labels(image, scenes[image])
            elif scenes and not document.is_from_qupath:
                reader.add_intersecting_scene_labels(scenes)
            else:
                raise ImageDecodeError(
                    "its name matches no single image, and it is not in map coordinates for a GeoTIFF in the source"
                )
        except ImageDecodeError as error:
            builder.source.problems.append(f"{document.file}: {error}")
    return builder.build_source(colors)


def _pair_by_name(images: Sequence[SourceFile], geojson_files: Sequence[SourceFile]) -> dict[SourceFile, SourceFile]:
    """Return the image of each GeoJSON file that has one, by the rules that pair images with masks."""
    candidates = file_classification.classify_by_name([*images, *geojson_files])
    for candidate in candidates:
        candidate.role = "image" if candidate.file.is_image else "mask"
        candidate.stem = candidate.stem.removesuffix(".ome")  # QuPath treats `.ome.tif` as one extension.
    pairing = pair_images_with_masks(candidates)
    image_by_file = {mask.file: image.file for image, masks in pairing.masks_by_image.items() for mask in masks}
    # The remaining files can be in a directory that pairing takes for an identifier, such as `predictions`.
    image_index = annotation_io.FileIndex(images)
    for file in geojson_files:
        if file not in image_by_file and len(matches := image_index.find_nearest(file.path.stem, file)) == 1:
            image_by_file[file] = matches[0]
    return image_by_file


class _DocumentReader:
    """Converts the polygons of one document to pixel coordinates. Its problems are raised as ``ImageDecodeError``."""

    def __init__(self, document: GeoJsonDocument, names: Sequence[str], builder: ShapeSourceBuilder) -> None:
        self._document = document
        self._names = names
        self._builder = builder
        self._bounds = compute_ring_bounds([rings[0] for rings in document.polygons])

    def add_pixel_labels(self, image: SourceFile) -> None:
        document = self._document
        if document.polygons:
            is_subpixel = (self._bounds[:, 2:] - self._bounds[:, :2]).max() < 1
            if is_subpixel or (document.crs and not document.is_from_qupath):
                raise ImageDecodeError(
                    "it has a crs member or only polygons below one pixel, so it is not in pixel coordinates, but "
                    f"{image} is not a GeoTIFF with a geotransform. Convert the image to one, as with gdalwarp"
                )
        self._add_annotation(image, dict(enumerate(document.polygons)))

    def is_specific_to_scene(self, image: SourceFile, header: TiffHeader, document_count: int) -> bool:
        """Return whether the document labels only the image that its name was paired with.

        A name that is only similar, as ``zone1`` is to ``tile1``, does not suffice.
        """
        if self._document.file.path.stem in (image.path.stem, image.path.name):
            return True
        min_count = MIN_SCENE_POLYGON_FRACTION * len(self._document.polygons)
        return document_count > 1 and len(self._project_polygons(image, header)) >= min_count

    def add_named_scene_labels(self, image: SourceFile, header: TiffHeader) -> None:
        polygons = self._project_polygons(image, header)
        if self._document.polygons and not polygons:
            raise self._make_disjoint_error(image, header)
        self._add_annotation(image, polygons)

    def add_intersecting_scene_labels(self, scenes: Mapping[SourceFile, TiffHeader]) -> None:
        document = self._document
        used_indices: set[int] = set()
        for image, header in scenes.items():
            if polygons := self._project_polygons(image, header):
                self._add_annotation(image, polygons)
                used_indices.update(polygons)
        if not document.polygons:
            self._builder.source.notes.append(f"Left out {document.file}: it has no polygons.")
        elif not used_indices:
            raise self._make_disjoint_error(*next(iter(scenes.items())))
        elif unused_count := len(document.polygons) - len(used_indices):
            count = format_count(unused_count, "polygon")
            self._builder.source.notes.append(f"Left out {count} of {document.file} outside all images.")

    def _project_polygons(self, image: SourceFile, header: TiffHeader) -> Polygons:
        """Return the polygons whose bounds intersect the image."""
        crs = self._select_crs(header)
        try:
            min_x, min_y, max_x, max_y = georeferencing.compute_map_bounds(header, crs)
            self._check_not_in_pixels(image, header, image_extent=max_y - min_y)
            # Distant polygons are excluded first, because they can be outside the domain of the image's CRS.
            x_ranges = [(min_x, max_x)] if min_x <= max_x else [(min_x, np.inf), (-np.inf, max_x)]
            windows = [(start, min_y, stop, max_y) for start, stop in x_ranges]
            indices = sorted({index for window in windows for index in find_intersecting_indices(self._bounds, window)})
            polygons = [self._document.polygons[index] for index in indices]
            points = georeferencing.reproject_points(georeferencing.concatenate_rings(polygons), crs, header.crs)
        except georeferencing.ReprojectionError as error:
            raise ImageDecodeError(f"its coordinates cannot be transformed to the CRS of {image}") from error
        polygons = georeferencing.split_into_rings(georeferencing.convert_map_to_pixels(points, header), polygons)
        # A polygon that only touches the image, and so contains no pixel center, belongs to an adjacent scene.
        pixel_center_bounds = (0.5, 0.5, header.width - 0.5, header.height - 0.5)
        pixel_bounds = compute_ring_bounds([rings[0] for rings in polygons])
        return {
            indices[index]: polygons[index] for index in find_intersecting_indices(pixel_bounds, pixel_center_bounds)
        }

    def _check_not_in_pixels(self, image: SourceFile, header: TiffHeader, image_extent: float) -> None:
        """Reject coordinates that fit the image as pixels, and as map units only give implausibly large polygons."""
        if self._document.crs or not self._document.polygons:
            return
        if self._bounds.min() < 0 or (self._bounds[:, 2:] > (header.width, header.height)).any():
            return
        min_extent = (self._bounds[:, 2:] - self._bounds[:, :2]).max(axis=1).min()
        if min_extent >= max(1, MAX_POLYGON_EXTENT_FACTOR * image_extent):
            raise ImageDecodeError(
                f"its coordinates ({format_extent(self._bounds)}) could be pixels of {image} or map coordinates. For "
                'pixels, add the property "objectType": "annotation" to a feature. Otherwise, add a crs member'
            )

    def _select_crs(self, header: TiffHeader) -> str:
        """Return the declared CRS, or WGS 84, or the image's CRS if the coordinates are out of range for degrees."""
        if self._document.crs:
            return self._document.crs
        is_in_degree_range = (np.abs(self._bounds) <= (360, 90, 360, 90)).all()
        return georeferencing.WGS84 if is_in_degree_range else header.crs

    def _add_annotation(self, image: SourceFile, polygons: Polygons) -> None:
        """Order the polygons by their whole area, so that the smaller one is on top in every tile."""
        areas = {index: _compute_polygon_area(rings) for index, rings in polygons.items()}
        shapes = []
        for layer, index in enumerate(sorted(polygons, key=lambda index: -areas[index])):
            shape = Shape(self._names[index], "rings", polygons[index], layer)
            shapes.append(class_attribute.ignore_if_unclassified(shape))
        file = self._document.file
        self._builder.add_annotation(file, image, PolygonAnnotation(str(file), tuple(shapes), None))

    def _make_disjoint_error(self, image: SourceFile, header: TiffHeader) -> ImageDecodeError:
        image_bounds = georeferencing.compute_map_bounds(header, self._select_crs(header))
        return ImageDecodeError(
            f"its polygons intersect no image: they span {format_extent(self._bounds)}, and {image} spans "
            f"{format_extent(np.array([image_bounds]))}. Coordinates must be longitude and then latitude, unless a crs "
            "member names their CRS, or the features have QuPath's objectType property and are in pixels"
        )


def _compute_polygon_area(rings: Sequence[np.ndarray]) -> float:
    exterior_area, *hole_areas = (abs(georeferencing.compute_signed_area(ring)) for ring in rings)
    return exterior_area - sum(hole_areas)
