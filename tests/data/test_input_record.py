"""Tests that a model checks each input against the band names, pixel size and value range of its training images."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import rasterio
from rasterio.control import GroundControlPoint
from rasterio.transform import from_origin

import segcore
from segcore import UserError
from tests.fixtures.samples import FAST_SETTINGS, make_block_mask

BAND_NAMES = ("blue", "green", "red", "nir")


def write_scene(path, bands, pixel_size=0.5, names=None, crs="EPSG:32633", origin=(500_000, 5_000_000), gcps=None):
    """Write ``[bands, H, W]`` pixels as a GeoTIFF. ``gcps`` replaces the transform with ground control points."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    band_count, height, width = bands.shape
    georeference = {"gcps": gcps} if gcps else {"transform": from_origin(*origin, pixel_size, pixel_size)}
    with rasterio.open(
        path, "w", "GTiff", width, height, band_count, crs, dtype=bands.dtype, **georeference
    ) as dataset:
        dataset.write(bands)
        dataset.descriptions = names or [None] * band_count
    return path


def make_scene(seed):
    """Return ``[4, H, W]`` reflectances, with a different spectrum for each of two classes."""
    spectra = np.float32([[0.09, 0.1, 0.08, 0.3], [0.12, 0.09, 0.24, 0.08]])
    noise = np.random.default_rng(seed).random((4, 40, 48), np.float32) / 50
    return spectra[make_block_mask(seed, classes=2)].transpose(2, 0, 1) + noise


def write_scene_dataset(directory, band_order=slice(None), pixel_size=0.5):
    for seed in range(6):
        write_scene(f"{directory}/images/{seed}.tif", make_scene(seed)[band_order], pixel_size, BAND_NAMES[band_order])
        write_scene(f"{directory}/masks/{seed}.tif", make_block_mask(seed, classes=2)[None], pixel_size)
    return directory


def read_control_points(path):
    with rasterio.open(path) as dataset:
        return [(point.row, point.col, point.x, point.y) for point in dataset.gcps[0]]


@pytest.fixture(scope="module")
def scene_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    data = write_scene_dataset(directory / "data")
    return segcore.train(data=data, storage=directory, steps=40, lr=0.02, **FAST_SETTINGS)["run"]


def test_named_bands_are_reordered(scene_run):
    write_scene("new/a.tif", make_scene(50), names=BAND_NAMES)
    write_scene("new/b.tif", make_scene(50)[::-1], names=[name.upper() for name in BAND_NAMES[::-1]])
    segcore.predict(scene_run, "new", "out")
    with rasterio.open("out/a.tif") as expected, rasterio.open("out/b.tif") as actual:
        assert set(expected.read().ravel()) == {0, 1}
        np.testing.assert_array_equal(actual.read(), expected.read())
    np.testing.assert_array_equal(*segcore.load(scene_run).predict(["new/a.tif", "new/b.tif"]))


@pytest.mark.parametrize(
    ("value_scale", "options", "message"),
    [
        (1, {"pixel_size": 10}, "training images' were 0.5 m"),
        (1, {"pixel_size": 1e-4, "crs": "EPSG:4326", "origin": (15, 45)}, "11.1 m wide"),
        (1, {"names": ("red", "green", "blue", "swir")}, "in that order"),
        (10_000, {}, "another scale"),
        (1 / 10_000, {}, "another scale"),
    ],
)
def test_predict_rejects_incompatible_image(scene_run, value_scale, options, message):
    path = write_scene("new/a.tif", make_scene(50) * np.float32(value_scale), **options)
    (failure,) = segcore.predict(scene_run, "new", "out")["failed"].values()
    assert message in failure
    with pytest.raises(UserError, match=message):
        segcore.load(scene_run).predict(path)


@pytest.mark.parametrize(
    ("options", "message"), [({"pixel_size": 10}, "0.5 m"), ({"band_order": slice(None, None, -1)}, "order")]
)
def test_evaluate_rejects_incompatible_dataset(scene_run, options, message):
    data = write_scene_dataset("other", **options)
    with pytest.raises(UserError, match=message):
        segcore.evaluate(scene_run, data=data, split="all")


def test_prepare_rejects_mixed_band_orders():
    write_scene_dataset("data")
    write_scene("data/images/3.tif", make_scene(3)[::-1], names=BAND_NAMES[::-1])
    with pytest.raises(UserError, match="unlike the other images"):
        segcore.prepare("data", "shards")


def test_onnx_metadata_has_input_record(scene_run):
    segcore.export(scene_run, "model.onnx", device="cpu")
    metadata = {item.key: json.loads(item.value) for item in onnx.load("model.onnx").metadata_props}
    assert metadata["band_names"] == list(BAND_NAMES)
    assert metadata["pixel_size"] == [0.5, 0.5]
    assert metadata["positive_class"] == 1


@pytest.mark.parametrize("crs", [rasterio.CRS(), rasterio.CRS.from_epsg(32633)])
def test_prediction_keeps_ground_control_points(scene_run, crs):
    points = [GroundControlPoint(row, column, 2 * column, -2 * row) for row, column in ((0, 0), (0, 48), (40, 0))]
    write_scene("new/a.tif", make_scene(50), gcps=points, crs=crs)
    with rasterio.open("new/a.tif", "r+") as dataset:
        dataset.update_tags(AREA_OR_POINT="Point")
    assert not segcore.predict(scene_run, "new", "out")["failed"]
    assert read_control_points("out/a.tif") == read_control_points("new/a.tif")
