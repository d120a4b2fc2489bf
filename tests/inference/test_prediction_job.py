"""Tests of the confidence columns, ``min_area`` and GeoJSON output, for plain images and for scenes."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image

import segcore
from segcore.inference import confidence, prediction_writer, tiff_predictor
from segcore.inference.confidence import ConfidenceAccumulator
from segcore.inference.thresholding import LabelDecoder
from tests.fixtures.samples import make_block_mask, make_image_from_mask, save_image

SIZE = (96, 80)


@pytest.fixture
def image():
    save_image(Path("images/a.png"), make_image_from_mask(make_block_mask(0, SIZE)))
    return "images/a.png"


@pytest.fixture
def scene(monkeypatch):
    """A GeoTIFF with a no-data corner, which is predicted in strips."""
    monkeypatch.setattr(tiff_predictor, "MAX_IN_MEMORY_PIXELS", 0)
    pixels = make_image_from_mask(make_block_mask(0, SIZE))
    pixels[:40, :45] = 0
    transform = rasterio.Affine(1, 0, 500_000, 0, -1, 5_000_000)
    profile = {"height": SIZE[0], "width": SIZE[1], "count": 3, "dtype": "uint8", "nodata": 0}
    with rasterio.open("scene.tif", "w", crs="EPSG:32632", transform=transform, **profile) as dataset:
        dataset.write(pixels.transpose(2, 0, 1))
    return "scene.tif"


def read_statistics():
    (row,) = csv.DictReader(Path("out/areas.csv").read_text().splitlines())
    return [float(value) for name, value in row.items() if name.startswith(("confidence", "max probability"))]


def compute_statistics(probabilities):
    probabilities = probabilities[:, ~np.isnan(probabilities[0])]
    labels = probabilities.argmax(axis=0)
    mean_probability = np.mean([probabilities[label, labels == label].mean() for label in np.unique(labels)])
    return [mean_probability, *probabilities.max(axis=1)]


def test_small_uncertain_object_lowers_confidence():
    probabilities = torch.zeros(2, 100, 100)
    probabilities[0] = 1
    probabilities[:, 0, 0] = torch.tensor([0.4, 0.6])
    accumulator = ConfidenceAccumulator()
    accumulator.update(probabilities)
    assert accumulator.compute() == (0.8, [1, 0.6])


@pytest.mark.parametrize("options", [{}, {"tile": 32}, {"flip": True}], ids=str)
@pytest.mark.parametrize("threshold", [None, 0.9])
def test_columns_match_probabilities(trained, image, options, threshold):
    segcore.predict(trained["run"], image, "out", threshold=threshold, **options)
    expected = compute_statistics(segcore.load(trained["run"]).probabilities(image, **options))
    assert read_statistics() == pytest.approx(expected, abs=1e-3)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("is_georeferenced", [True, False])
def test_nodata_pixels_are_excluded(trained, scene, is_georeferenced, monkeypatch):
    monkeypatch.setattr(confidence, "_MAX_BLOCK_VALUES", 500)
    if not is_georeferenced:
        pixels = np.array(Image.open(scene))
        Image.fromarray(pixels).save(scene, tiffinfo={42113: "0"})  # This is GDAL's no-data tag.
    segcore.predict(trained["run"], scene, "out", tile=32)
    expected = compute_statistics(segcore.load(trained["run"]).probabilities(scene, tile=32))
    assert read_statistics() == pytest.approx(expected, abs=1e-3)


def test_outputs_of_earlier_release_are_kept_and_table_is_replaced(trained, image, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(prediction_writer, "embed_confidence", lambda content, _: content)
        segcore.predict(trained["run"], image, "out")
    Path("out/areas.csv").write_text("image,mask,pixels a,objects a\na.png,a.png,1,1\n")
    assert segcore.predict(trained["run"], image, "out")["kept"] == 1
    assert next(csv.DictReader(Path("out/areas.csv").read_text().splitlines()))["confidence"] == ""


def test_min_area_invalidates_outputs(trained, image):
    segcore.predict(trained["run"], image, "out")
    assert segcore.predict(trained["run"], image, "out", min_area=70)["kept"] == 0


def test_min_area_is_exact_across_strips_of_a_scene(trained, scene, run_cli):
    segcore.predict(trained["run"], scene, "unfiltered", tile=32)
    run_cli("predict", trained["run"], scene, "--out", "out", "--tile", 32, "--min-area", 200)
    unfiltered = np.array(Image.open("unfiltered/scene.tif"))
    expected = LabelDecoder.from_spec(segcore.load(trained["run"]).spec, min_area=200).postprocess(unfiltered.copy())
    assert (expected != unfiltered).any()
    np.testing.assert_array_equal(Image.open("out/scene.tif"), expected)


def test_geojson_is_written_for_images_and_scenes(trained, image, scene):
    result = segcore.predict(trained["run"], [image, scene], "out", format="geojson")
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == [
        "a.geojson",
        "a.png",
        "areas.csv",
        "scene.geojson",
    ]
    assert all(json.loads(Path(path).read_text())["features"] for path in result["masks"].values())
    assert segcore.predict(trained["run"], [image, scene], "out", format="geojson")["kept"] == 2
