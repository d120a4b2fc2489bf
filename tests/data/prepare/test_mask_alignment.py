"""Checking a mask's map position when its CRS differs from that of its image."""

import pytest
import rasterio

import segcore
from segcore import UserError
from tests.fixtures.band_images import write_five_band_dataset, write_geotiff
from tests.fixtures.samples import make_block_mask


def prepare_with_mask_georeference(**georeference):
    write_five_band_dataset("in", count=2)
    write_geotiff("in/masks/1.tif", make_block_mask(1, classes=2), **georeference)
    return segcore.prepare("in", "out")


def test_mask_with_untransformable_crs_is_accepted_with_note():
    manifest = prepare_with_mask_georeference(crs='LOCAL_CS["site",UNIT["metre",1]]')
    assert any("such as masks/1.tif, was not checked" in note for note in manifest.notes)


def test_mask_outside_domain_of_image_crs_is_rejected():
    with pytest.raises(UserError, match="its mask lies elsewhere on the map"):
        prepare_with_mask_georeference(crs="EPSG:4326", transform=rasterio.Affine(1e-4, 0, 105, 0, -1e-4, 0))
