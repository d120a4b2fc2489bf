"""Exporting labels as GeoJSON, and reading them back with ``prepare``."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import segcore
from segcore.data.io.georeferencing import compute_signed_area
from segcore.inference import tiff_predictor
from segcore.inference.geojson_export import encode_geojson, encode_tiff_geojson
from segcore.labels import IGNORE_INDEX, IGNORE_NAME, ClassInfo
from tests.fixtures.band_images import GEOREFERENCE, write_geotiff
from tests.fixtures.samples import make_block_mask, make_image_from_mask, read_prepared_samples, save_image

GEOREFERENCES = {
    "utm": {},
    "rotated": {"transform": GEOREFERENCE["transform"] @ rasterio.Affine.rotation(33) @ rasterio.Affine.scale(0.001)},
    "geographic": {"crs": "EPSG:4326", "transform": rasterio.Affine(1e-5, 0, -70, 0, -1e-5, -33)},
    "other-datum": {"crs": "EPSG:27700", "transform": rasterio.Affine(0.25, 0, 400_000, 0, -0.25, 300_000)},
    "antimeridian": {"crs": "EPSG:32660", "transform": rasterio.Affine(100, 0, 833_500, 0, -100, 2000)},
    "local-crs": {"crs": 'LOCAL_CS["site",UNIT["metre",1]]'},
    "no-crs": {"crs": None, "transform": rasterio.Affine(0.5, 0, 10, 0, -0.5, 40)},
    "control-points": {"transform": None, "gcps": [rasterio.control.GroundControlPoint(0, 0, 10, 10)]},
}
CLASS_NAME_LISTS = st.sampled_from([["background", "b", "a"], ["a", "background", "é"], ["road", "sky", "car"]])


def make_classes(names):
    return [ClassInfo(name=name, colour=(index, 2, 3)) for index, name in enumerate(names)]


def make_random_labels(seed):
    """Return noise, which has holes, nested components and diagonal contacts."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(np.uint8([0, 1, 2, IGNORE_INDEX]), (12, 16), p=rng.dirichlet([1, 1, 1, 0.3]))
    labels[0, :3] = range(3)
    return labels


def convert_labels_to_names(labels, names):
    return np.array([*names, IGNORE_NAME])[np.minimum(labels, len(names))]


def prepare_pixel_names(source, output_directory):
    manifest = segcore.prepare(source, output_directory)
    (sample,) = read_prepared_samples(output_directory).values()
    return convert_labels_to_names(sample.mask, manifest.names)


@settings(max_examples=15)
@given(seed=st.integers(0, 2**32), names=CLASS_NAME_LISTS)
def test_pixel_export_round_trips(tmp_path_factory, seed, names):
    root = tmp_path_factory.mktemp("pixels")
    labels = make_random_labels(seed)
    save_image(root / "in/a.png", make_image_from_mask(labels))
    (root / "in/a.geojson").write_bytes(encode_geojson(labels, make_classes(names)))
    pixel_names = prepare_pixel_names(root / "in", root / "out")
    np.testing.assert_array_equal(pixel_names, convert_labels_to_names(labels, names))


@pytest.mark.parametrize("georeference", GEOREFERENCES.values(), ids=GEOREFERENCES)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32), names=CLASS_NAME_LISTS)
def test_map_export_round_trips(tmp_path_factory, georeference, seed, names):
    root = tmp_path_factory.mktemp("map")
    labels = make_random_labels(seed)
    write_geotiff(root / "in/a.tif", make_image_from_mask(labels), **georeference)
    mask_content = write_geotiff(root / "mask.tif", labels, nodata=IGNORE_INDEX, **georeference).read_bytes()
    (root / "in/a.geojson").write_bytes(encode_tiff_geojson(mask_content, make_classes(names)))
    pixel_names = prepare_pixel_names(root / "in", root / "out")
    np.testing.assert_array_equal(pixel_names, convert_labels_to_names(labels, names))


def test_pixel_export_has_qupath_properties():
    (feature,) = json.loads(encode_geojson(np.uint8([[0, 1]]), make_classes(["background", "cell"])))["features"]
    assert feature["properties"] == {"objectType": "annotation", "classification": {"name": "cell", "color": [1, 2, 3]}}


def test_map_export_follows_rfc_7946():
    labels = np.pad(np.uint8([[0]]), 1, constant_values=1)
    content = encode_tiff_geojson(write_geotiff("mask.tif", labels).read_bytes(), make_classes(["background", "roof"]))
    document = json.loads(content)
    exterior, hole = map(np.array, document["features"][0]["geometry"]["coordinates"])
    assert "crs" not in document
    np.testing.assert_allclose(exterior[0], (15, 36.1447), atol=1e-3)
    assert compute_signed_area(exterior) > 0
    assert compute_signed_area(hole) < 0


@pytest.mark.parametrize(
    ("image_name", "source"), [("a.png", "polygons"), ("a.tif", ["images", "polygons"])], ids=["image", "scene"]
)
def test_predict_command_round_trips(trained, run_cli, monkeypatch, image_name, source):
    monkeypatch.setattr(tiff_predictor, "MAX_IN_MEMORY_PIXELS", 1000)  # The scene is then predicted in strips.
    write_image = save_image if image_name == "a.png" else write_geotiff
    write_image(Path("images", image_name), make_image_from_mask(make_block_mask(0)))
    run_cli("predict", trained["run"], "images", "--out", "masks")
    run_cli("predict", trained["run"], "images", "--out", "polygons", "--format", "geojson")
    expected_names = convert_labels_to_names(
        np.asarray(Image.open(f"masks/{image_name}")), segcore.load(trained["run"]).classes
    )
    np.testing.assert_array_equal(prepare_pixel_names(source, "out"), expected_names)
