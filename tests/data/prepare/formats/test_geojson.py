"""Reading GeoJSON in pixel coordinates and in map coordinates."""

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from rasterio import features, warp

import segcore
from segcore import UserError
from segcore.data.prepare import tiff_tiling
from segcore.data.prepare.masks.rasterization import Shape, ShapeAnnotation
from segcore.labels import IGNORE_INDEX
from tests.fixtures.band_images import GEOREFERENCE, write_geotiff
from tests.fixtures.samples import make_block_mask, make_image_from_mask, read_prepared_samples
from tests.fixtures.source_files import assert_masks_equal, write_file, write_images, write_pairs

SIZE = (40, 48)
CRS = GEOREFERENCE["crs"]
TRANSFORM = GEOREFERENCE["transform"]
TRIANGLE = [(3.2, 4.1), (44.7, 9.3), (20.4, 36.8), (3.2, 4.1)]


def make_ring(left, top, right, bottom):
    return [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]


def make_polygon(*rings):
    return {"type": "Polygon", "coordinates": rings}


def make_feature(geometry, **properties):
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def make_qupath_feature(geometry, name="Tumor"):
    return make_feature(geometry, objectType="annotation", classification={"name": name, "color": [200, 0, 0]})


def make_collection(*items, **members):
    return {"type": "FeatureCollection", "features": items, **members}


def make_map_feature(ring=TRIANGLE, crs="EPSG:4326", transform=TRANSFORM, scene_crs=CRS, **properties):
    """Return a feature in ``crs`` for a ring in the pixel coordinates of a scene."""
    geometry = make_polygon([transform @ point for point in ring])
    return make_feature(warp.transform_geom(scene_crs, crs, geometry), **properties)


def write_scene(name="a.tif", seed=0, **georeference):
    write_geotiff(f"in/{name}", make_image_from_mask(make_block_mask(seed), seed), **georeference)


def rasterize_with_gdal(*rings):
    return features.rasterize([make_polygon(*rings)], SIZE, dtype=np.uint8)


def prepare_pixel_document(document, name="a.geojson"):
    write_images("a.png")
    write_file(name, document)
    return segcore.prepare("in", "out")


@given(seed=st.integers(0, 2**32), vertex_count=st.integers(3, 12), ring_count=st.integers(1, 3))
def test_rings_are_filled_like_gdal(seed, vertex_count, ring_count):
    rings = np.random.default_rng(seed).uniform(-20, 70, (ring_count, vertex_count, 2))
    annotation = ShapeAnnotation("", (Shape("a", "rings", list(rings)),), None)
    expected_mask = rasterize_with_gdal(*([*ring.tolist(), ring[0].tolist()] for ring in rings))
    np.testing.assert_array_equal(annotation.rasterize(SIZE, {"": 0, "a": 1}).labels, expected_mask)


@pytest.mark.parametrize("name", ["a.geojson", "a.png.geojson", "annotations/a_labels.json"])
@pytest.mark.parametrize("build_document", [make_collection, lambda item: [item], lambda item: item])
def test_qupath_containers_and_file_names_are_read(name, build_document):
    prepare_pixel_document(build_document(make_qupath_feature(make_polygon(TRIANGLE))), name)
    assert_masks_equal({"a.png": rasterize_with_gdal(TRIANGLE)})


def test_multipolygon_with_hole_is_read():
    parts = [[make_ring(2, 2, 12, 12), make_ring(4, 4, 8, 8)], [make_ring(20, 5, 30, 9)]]
    prepare_pixel_document(make_qupath_feature({"type": "MultiPolygon", "coordinates": parts}))
    assert_masks_equal({"a.png": rasterize_with_gdal(*parts[0], *parts[1])})


@pytest.mark.parametrize(
    ("classification", "expected_name"),
    [
        ({"name": "Tumor", "color": [200, 0, 0]}, "Tumor"),
        ({"name": "Tumor", "colorRGB": -3670016}, "Tumor"),
        ({"names": ["Tumor", "Positive"], "color": [200, 0, 0]}, "Tumor: Positive"),
    ],
)
def test_qupath_classification_is_read(classification, expected_name):
    feature = make_feature(make_polygon(TRIANGLE), classification=classification, name="Annotation 1")
    class_info = prepare_pixel_document([feature]).classes[1]
    assert (class_info.name, class_info.colour) == (expected_name, (200, 0, 0))


def test_unclassified_parent_is_ignored_below_child():
    child = make_qupath_feature(make_polygon(make_ring(1, 0, 2, 4)))
    prepare_pixel_document(make_feature(make_polygon(make_ring(0, 0, 3, 4)), objectType="tile", childObjects=[child]))
    assert read_prepared_samples("out")["a.png"].mask[0, :4].tolist() == [IGNORE_INDEX, 1, IGNORE_INDEX, 0]


def test_qupath_features_on_geotiff_are_in_pixels():
    write_scene("a.ome.tif")
    write_file("a.geojson", [make_qupath_feature(make_polygon(TRIANGLE))])
    segcore.prepare("in", "out")
    assert_masks_equal({"a.ome.tif": rasterize_with_gdal(TRIANGLE)})


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (make_qupath_feature(make_polygon(make_ring(900, 900, 950, 950))), "outside the image: they span x 900 to 950"),
        (make_map_feature(), "a.png is not a GeoTIFF"),
        (make_feature({"type": "LineString", "coordinates": TRIANGLE}), "not read: 1 LineString"),
        (make_feature(make_polygon([(0, 0), (1, float("nan")), (5, 5)])), "is not valid"),
        (make_feature(make_polygon([1, 2, 3])), "is not valid"),
        ({"features": []}, "is not valid GeoJSON"),
        (make_collection(crs={"type": "link", "properties": {"href": "a.prj"}}), "neither a known EPSG code"),
        (make_collection(crs={"type": "name", "properties": {"name": "EPSG:1"}}), "neither a known EPSG code"),
    ],
)
def test_unusable_document_is_rejected(document, message):
    with pytest.raises(UserError, match=rf"a\.geojson.*{message}"):
        prepare_pixel_document(document)


def test_pixel_document_without_image_is_rejected():
    write_images("a.png", "b.png")
    with pytest.raises(UserError, match=r"c\.geojson: its name matches no single image"):
        prepare_pixel_document(make_qupath_feature(make_polygon(TRIANGLE)), "c.geojson")


@pytest.mark.parametrize(
    ("crs", "crs_member"),
    [
        ("EPSG:4326", None),
        ("EPSG:4326", {"type": "name", "properties": {"name": "urn:ogc:def:crs:OGC:1.3:CRS84"}}),
        ("EPSG:4326", {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::4326"}}),
        ("EPSG:3857", {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::3857"}}),
        ("EPSG:32634", {"type": "EPSG", "properties": {"code": 32634}}),
        (CRS, None),
    ],
)
def test_map_coordinates_are_reprojected(crs, crs_member):
    transform = TRANSFORM @ rasterio.Affine.rotation(20)
    write_scene(transform=transform)
    write_file("a.geojson", make_collection(make_map_feature(crs=crs, transform=transform), crs=crs_member))
    segcore.prepare("in", "out")
    assert_masks_equal({"a.tif": rasterize_with_gdal(TRIANGLE)})


def test_one_file_labels_all_intersecting_scenes():
    for index in range(3):
        write_scene(f"{index}.tif", index, transform=TRANSFORM @ rasterio.Affine.translation(48 * index, 0))
    distant_feature = make_feature(make_polygon(make_ring(104, 0, 106, 1)), landuse="field")
    write_file(
        "fields.geojson", make_collection(make_map_feature(make_ring(40, 5, 96, 9), landuse="field"), distant_feature)
    )
    manifest = segcore.prepare("in", "out")
    assert_masks_equal(
        {"0.tif": rasterize_with_gdal(make_ring(40, 5, 48, 9)), "1.tif": rasterize_with_gdal(make_ring(0, 5, 48, 9))}
    )
    assert "Left out 1 polygon of fields.geojson outside all images." in manifest.notes


def test_overlapping_scenes_use_separate_files():
    rings = [TRIANGLE, make_ring(1, 1, 9, 9)]
    for index, ring in enumerate(rings):
        write_scene(f"rgb/pansharpened_{index}.tif", index)
        write_file(f"geojson/buildings_{index}.geojson", make_collection(make_map_feature(ring)))
    segcore.prepare("in", "out")
    assert_masks_equal({f"rgb/pansharpened_{index}.tif": rasterize_with_gdal(ring) for index, ring in enumerate(rings)})


def test_two_files_for_one_scene_are_rejected():
    write_scene()
    write_file("roads.geojson", make_map_feature())
    write_file("roofs.geojson", make_map_feature(make_ring(1, 1, 9, 9)))
    with pytest.raises(UserError, match=r"roads\.geojson and roofs\.geojson both label a\.tif"):
        segcore.prepare("in", "out")


@pytest.mark.parametrize("name", ["a.geojson", "fields.geojson"])
def test_swapped_axes_are_reported_with_both_extents(name):
    write_scene()
    write_file(name, make_feature(make_polygon(make_ring(36.143, 15.001, 36.144, 15.002))))
    with pytest.raises(UserError, match=r"intersect no image: they span x 36\.143 .* a\.tif spans x 15 to"):
        segcore.prepare("in", "out")


def test_tiles_have_same_labels_as_whole_scene(monkeypatch):
    write_scene()
    items = [make_map_feature(TRIANGLE, label="large"), make_map_feature(make_ring(0, 0, 21, 20), label="small")]
    write_file("a.geojson", make_collection(*items))
    segcore.prepare("in", "whole")
    monkeypatch.setattr(tiff_tiling, "MAX_UNTILED_PIXELS", 1000)
    monkeypatch.setattr(tiff_tiling, "TILE_SIZE", 20)
    segcore.prepare("in", "out")
    mask = read_prepared_samples("whole")["a.tif"].mask
    assert_masks_equal(
        {f"a.tif#{top},{left}": mask[top : top + 20, left : left + 16] for top in (0, 20) for left in (0, 16, 32)}
    )


def test_masks_take_precedence_over_area_of_interest():
    masks = write_pairs("scans/{index}.png", "drawn/{index}.png")
    write_file("area.geojson", make_map_feature())
    segcore.prepare("in", "out")
    assert_masks_equal(masks)


def test_stac_item_is_not_read_as_labels():
    write_scene()
    write_file("a.json", make_map_feature() | {"stac_version": "1.0.0"})
    with pytest.raises(UserError, match="Found no pairs"):
        segcore.prepare("in", "out")


def test_pixel_coordinates_on_geotiff_must_be_declared():
    write_scene()
    write_file("a.geojson", make_feature(make_polygon(TRIANGLE), label="roof"))
    with pytest.raises(UserError, match=r"could be pixels of a\.tif or map coordinates"):
        segcore.prepare("in", "out")
    write_file("a.geojson", make_feature(make_polygon(TRIANGLE), label="roof", objectType="annotation"))
    assert segcore.prepare("in", "out").names == ["background", "roof"]


def test_only_unconverted_shapefile_is_rejected():
    write_file("a.shp", b"")
    write_file("roads.shp", b"")
    with pytest.raises(UserError, match=r"roads\.shp may hold labels"):
        prepare_pixel_document(make_feature(make_polygon(TRIANGLE)))


def test_tiles_without_data_are_dropped(monkeypatch):
    monkeypatch.setattr(tiff_tiling, "MAX_UNTILED_PIXELS", 1000)
    monkeypatch.setattr(tiff_tiling, "TILE_SIZE", 24)
    pixels = make_image_from_mask(make_block_mask(0))
    pixels[:20] = 0
    write_geotiff("in/a.tif", pixels, nodata=0)
    write_file("a.geojson", make_map_feature())
    segcore.prepare("in", "out")
    assert read_prepared_samples("out").keys() == {"a.tif#20,0", "a.tif#20,24"}
