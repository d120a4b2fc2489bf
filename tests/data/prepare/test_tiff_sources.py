"""Tests of preparing TIFF files: alpha bands, no-data, tiling, georeferencing and multi-page stacks."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image

import segcore
from segcore import UserError
from segcore.data.prepare import tiff_tiling
from tests.fixtures.band_images import make_five_band_image, write_five_band_dataset, write_geotiff
from tests.fixtures.samples import make_block_mask, read_prepared_samples, save_image


def write_stack(path, pages):
    other_pages = [Image.fromarray(page) for page in pages[1:]]
    return save_image(Path(path), pages[0], save_all=True, append_images=other_pages)


@pytest.mark.parametrize(("is_binary", "expected_band_count"), [(False, 4), (True, 3)])
def test_fourth_band_is_alpha_only_if_binary(is_binary, expected_band_count):
    for index in range(4):
        pixels = np.random.default_rng(index).integers(0, 256, (40, 48, 4), np.uint8)
        if is_binary:
            pixels[..., 3] = np.where(pixels[..., 3] > 50, 255, 0)
        write_geotiff(f"in/images/{index}.tif", pixels)
        save_image(Path(f"in/masks/{index}.png"), make_block_mask(index))
    manifest = segcore.prepare("in", "out")
    assert len(manifest.mean) == expected_band_count
    assert bool(manifest.splits["train"].ignored) == is_binary


def test_nodata_pixels_are_excluded_regardless_of_value():
    with_zero = segcore.prepare(write_five_band_dataset("in-zero", nodata=0), "out-zero")
    with_maximum = segcore.prepare(write_five_band_dataset("in-maximum", nodata=65535), "out-maximum")
    assert with_zero.fingerprint == with_maximum.fingerprint
    assert with_zero.bands == with_maximum.bands
    assert with_zero.mean == with_maximum.mean
    assert with_zero.bands.low[4] >= 30_000
    assert with_zero.bands.high[4] < 30_100
    for sample in read_prepared_samples("out-zero").values():
        assert (sample.mask[:, :8] == 255).all()


def test_large_image_is_split_into_tiles(monkeypatch):
    monkeypatch.setattr(tiff_tiling, "MAX_UNTILED_PIXELS", 1000)
    monkeypatch.setattr(tiff_tiling, "TILE_SIZE", 40)
    mask = make_block_mask(0, (120, 110), classes=2)
    pixels = make_five_band_image(mask, 0).astype(np.uint16)
    pixels[:40] = 0  # The top row of tiles has no data, and is dropped.
    write_geotiff("in/scene.tif", pixels, nodata=0)
    write_geotiff("in/scene_labels.tif", mask)
    segcore.prepare("in", "out")
    samples = read_prepared_samples("out")
    assert len(samples) == 6
    np.testing.assert_array_equal(samples["scene.tif#80,36"].mask, mask[80:, 36:73])


@pytest.mark.parametrize(
    "georeference",
    [
        {"transform": rasterio.Affine(10, 0, 500_090, 0, -10, 4_000_000)},
        {"crs": "EPSG:32634"},
        {"crs": None, "transform": rasterio.Affine(10, 0, 0, 0, -10, 100)},
    ],
    ids=["shifted", "other-crs", "no-crs"],
)
def test_misaligned_mask_is_rejected(georeference):
    write_five_band_dataset("in", count=3)
    write_geotiff("in/masks/1.tif", make_block_mask(1, classes=2), **georeference)
    with pytest.raises(UserError, match=r"1\.tif: its mask lies elsewhere on the map"):
        segcore.prepare("in", "out")


def test_pages_of_stack_are_samples_of_one_group():
    for index in range(6):
        masks = [make_block_mask(3 * index + page) for page in range(3)]
        write_stack(f"in/images/{index}.tif", [60 * mask + 1 for mask in masks])
        write_stack(f"in/masks/{index}.tif", masks)
    manifest = segcore.prepare("in", "shards")
    np.testing.assert_array_equal(read_prepared_samples("shards")["images/1.tif#3"].mask, make_block_mask(5))
    assert set(manifest.get_groups("train")).isdisjoint(manifest.get_groups("val"))


def test_stack_is_predicted_page_by_page(trained):
    stack = write_stack("in/0.tif", [60 * make_block_mask(page) + 1 for page in range(3)])
    segcore.predict(trained["run"], stack, "out")
    assert Image.open("out/0.tif").n_frames == 3
