"""Tests of TIFF decoding and of no-data detection."""

import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.errors import NotGeoreferencedWarning

from segcore import Failure
from segcore.data.io import tiff
from segcore.data.io.images import convert_array, decode_image
from tests.fixtures.band_images import write_geotiff


@pytest.mark.parametrize(
    ("dtype", "band_count"), [("uint16", 3), ("uint16", 4), ("int16", 2), ("float64", 9), ("uint8", 5)]
)
@pytest.mark.parametrize("layout", [{}, {"interleave": "band", "compress": "lzw", "tiled": True}])
def test_pixels_are_decoded_exactly_without_warnings(dtype, band_count, layout, capfd):
    pixels = np.random.default_rng(0).integers(0, 250, (40, 48, band_count)).astype(dtype)
    content = write_geotiff("a.tif", pixels, **layout).read_bytes()
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(decode_image(content).pixels, pixels)
    assert not capfd.readouterr().err


def test_georeference_warning_is_suppressed_only_for_segcore(tmp_path):
    path = tmp_path / "plain.tif"
    Image.new("L", (4, 4)).save(path)
    with warnings.catch_warnings(action="error", category=NotGeoreferencedWarning):
        with tiff.open_tiff(path), ThreadPoolExecutor(1) as pool:
            error_in_other_thread = pool.submit(rasterio.open, path).exception()
        assert isinstance(error_in_other_thread, NotGeoreferencedWarning)
        with pytest.raises(NotGeoreferencedWarning):
            rasterio.open(path)


@pytest.mark.parametrize("fill_value", [-9999, -3.4e38, np.int16(-32768)])
def test_untagged_fill_value_is_nodata(fill_value):
    pixels = np.full((4, 4, 2), -20, np.asarray(fill_value).dtype)
    pixels[0] = fill_value
    assert convert_array(pixels).nodata_mask.sum(axis=1).tolist() == [4, 0, 0, 0]


def test_storage_error_is_not_reported_as_corruption():
    pixels = np.random.default_rng(0).random((300, 300, 4), np.float32)
    content = write_geotiff("a.tif", pixels).read_bytes()

    class FailingStream(io.BytesIO):
        def read(self, size):
            if 500_000 < self.tell() < 900_000:
                raise Failure("S3 is unavailable")
            return super().read(size)

    with pytest.raises(Failure, match="S3 is unavailable"), tiff.open_tiff(lambda: FailingStream(content)) as page:
        page.read()
