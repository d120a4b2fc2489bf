"""Images decode to what Pillow displays, whatever their mode or EXIF orientation."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from segcore.data.io.images import decode_image
from tests.fixtures.samples import make_block_mask, make_image_from_mask, save_image

PIXELS = make_image_from_mask(make_block_mask(0))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_image(tmp_path / f"image{suffix}", PIXELS, exif=exif)
    np.testing.assert_array_equal(decode_image(path.read_bytes()).pixels, ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", ".png"),
        ("P", ".png"),
        ("RGBA", ".png"),
        ("LA", ".png"),
        ("1", ".png"),
        ("CMYK", ".jpg"),
        ("L", ".bmp"),
        ("RGBA", ".tif"),
    ],
)
def test_image_mode_is_converted_to_rgb(tmp_path, mode, suffix):
    path = save_image(tmp_path / f"image{suffix}", Image.fromarray(PIXELS).convert(mode))
    np.testing.assert_array_equal(decode_image(path.read_bytes()).pixels, Image.open(path).convert("RGB"))
