"""Decodes image files into arrays, with the same rules for ``prepare`` and ``predict``.

An image is rotated upright according to its EXIF orientation, as image viewers do. Grayscale, palette and CMYK images
are converted to RGB. Other images keep their bands, and all images keep their values until ``IntensityScaler`` scales
them. The functions here raise ``ImageDecodeError`` for a file that cannot be used.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps

from segcore.config.fields import MAX_SIDE
from segcore.data.input_record import UNKNOWN_INPUT, InputRecord
from segcore.data.io import tiff
from segcore.errors import ImageDecodeError

MAX_PIXELS = 250_000_000
IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".webp", ".gif", ".ppm", ".pgm", ".pbm", ".jp2", ".avif"}
).union(tiff.TIFF_SUFFIXES)
# GIS tools write these values for no-data pixels, often without a tag. Values of a huge magnitude also mean no data.
NODATA_VALUES = (-9999, -99999, -32768, -32767)
MIN_NODATA_MAGNITUDE = 1e30

_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
_CORRUPTION_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    IndexError,
    Image.DecompressionBombError,
    struct.error,
    cv2.error,
)
# Each EXIF orientation maps to a number of counterclockwise 90-degree rotations, and whether to flip afterward.
_EXIF_TRANSFORMS = {2: (0, True), 3: (2, False), 4: (2, True), 5: (3, True), 6: (3, False), 7: (1, True), 8: (1, False)}


class DecodedImage(NamedTuple):
    """An image and its metadata.

    Attributes:
        pixels: A ``uint8``, ``uint16`` or ``float32`` array of shape ``[H, W, bands]``.
        is_reoriented: Whether an EXIF orientation was applied.
        nodata_mask: A boolean ``[H, W]`` array that marks the no-data pixels, or None if there are none.
        input_record: The band names and the pixel size.
    """

    pixels: np.ndarray
    is_reoriented: bool = False
    nodata_mask: np.ndarray | None = None
    input_record: InputRecord = UNKNOWN_INPUT

    def fill_nodata(self) -> np.ndarray:
        """Return the pixels with NaN, or 0 in an integer image, in place of the file's no-data value."""
        if self.nodata_mask is None:
            return self.pixels
        pixels = self.pixels.copy()
        pixels[self.nodata_mask] = np.nan if pixels.dtype == np.float32 else 0
        return pixels


def _check_size(height: int, width: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ImageDecodeError(
            f"{height}×{width} is past the limit of {MAX_PIXELS:,} pixels in total and {MAX_SIDE:,} per side"
        )


def _open_without_size_limit(content: bytes) -> Image.Image:
    """Open an image without ``Image.open``, whose size limit is below ``MAX_PIXELS`` and is global to the process."""
    Image.init()
    for format_name in _PILLOW_FORMATS:
        factory, accept = Image.OPEN[format_name]
        if accept and accept(content[:16]):
            return factory(io.BytesIO(content), "")
    raise Image.UnidentifiedImageError


@contextmanager
def open_image(content: bytes) -> Iterator[Image.Image]:
    """Open any image other than a TIFF with Pillow. Decoding errors in the block become ``ImageDecodeError``."""
    try:
        with _open_without_size_limit(content) as image:
            _check_size(image.height, image.width)
            # MPO is a JPEG from a phone, whose additional frame is a preview.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise ImageDecodeError("it is an animation; save each frame as a file, or all as the pages of a TIFF")
            yield image
    except Image.UnidentifiedImageError as error:
        raise ImageDecodeError("not an image in a known format" if content else "the file is empty") from error
    except _CORRUPTION_ERRORS as error:
        raise ImageDecodeError(f"truncated or damaged ({error})") from error


@contextmanager
def open_single_page_tiff(content: bytes) -> Iterator[tiff.TiffPage]:
    with tiff.open_tiff(content) as page:
        header = page.header
        _check_size(header.height, header.width)
        if header.page_count > 1:
            raise ImageDecodeError(f"it is a stack of {header.page_count} pages, but a single image is expected")
        yield page


def read_pixel_count(content: bytes) -> int:
    """Return the number of pixels from the header, without decoding the image."""
    if tiff.is_tiff(content):
        with tiff.open_tiff(content) as page:
            header = page.header
            return header.height * header.width
    with open_image(content) as image:
        return image.width * image.height


def get_exif_orientation(image: Image.Image) -> int:
    # Pillow would decode a whole PNG to search for EXIF data after the pixels, where no camera writes it.
    if image.format == "PNG" and "exif" not in image.info:
        return 1
    return image.getexif().get(tiff.ORIENTATION_TAG, 1)


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return ``pixels`` rotated upright according to the EXIF ``orientation``."""
    if orientation not in _EXIF_TRANSFORMS:
        return pixels
    rotation_count, should_flip = _EXIF_TRANSFORMS[orientation]
    pixels = np.rot90(pixels, rotation_count)
    return np.ascontiguousarray(pixels[:, ::-1] if should_flip else pixels)


def decode_image(content: bytes, band_count: int | None = None) -> DecodedImage:
    """Decode an image file. An alpha band is kept only if the image then has the expected ``band_count``."""
    if tiff.is_tiff(content):
        with open_single_page_tiff(content) as page:
            decoded = decode_tiff(page, band_count)
            orientation = tiff.read_orientation(content)
    else:
        with open_image(content) as image:
            decoded = DecodedImage(_decode_opened_image(image, content, keep_alpha=band_count == 4))
            orientation = get_exif_orientation(image)
    if orientation not in _EXIF_TRANSFORMS:
        return decoded
    nodata_mask = None if decoded.nodata_mask is None else apply_orientation(decoded.nodata_mask, orientation)
    pixels = apply_orientation(decoded.pixels, orientation)
    return decoded._replace(pixels=pixels, is_reoriented=True, nodata_mask=nodata_mask)


def _decode_opened_image(image: Image.Image, content: bytes, keep_alpha: bool) -> np.ndarray:
    keep_alpha = keep_alpha and image.mode == "RGBA"
    if image.format != "PNG" and not image.mode.startswith(("I", "F")):
        return np.asarray(image if keep_alpha or image.mode == "RGB" else image.convert("RGB"))
    # OpenCV decodes PNG faster, and Pillow would truncate 16-bit color to 8 bits.
    pixels = decode_with_opencv(content, keep_alpha)
    return pixels if pixels.dtype in (np.uint8, np.uint16) else pixels.astype(np.float32)


def decode_with_opencv(content: bytes, keep_alpha: bool = False) -> np.ndarray:
    """Return RGB or RGBA pixels at the file's bit depth, without applying the EXIF orientation."""
    if keep_alpha:
        flags = cv2.IMREAD_UNCHANGED
    else:
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if pixels is None:
        raise ImageDecodeError("truncated or damaged")
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA) if keep_alpha else pixels


def decode_tiff(
    page: tiff.TiffPage, band_count: int | None, window: tiff.Window | None = None, size: tuple[int, int] | None = None
) -> DecodedImage:
    """Decode a TIFF page, and combine all of its no-data indicators into one mask.

    Args:
        page: The open page.
        band_count: The expected number of bands. An alpha band that would not match it becomes part of the mask.
        window: The rows and columns to read. By default, the whole page is read.
        size: The height and width to subsample to. By default, every pixel is read.
    """
    pixels = page.read(window, size)
    nodata_masks = [page.read_nodata_mask(window, pixels.shape[:2])]
    if page.has_alpha and pixels.shape[2] != band_count:
        nodata_masks.append(pixels[..., -1] == 0)
        pixels = pixels[..., :-1]
    if page.nodata is not None:
        # A valid pixel can be black or white in some of its bands. No other no-data value occurs in valid data.
        can_be_valid = page.nodata == 0 or (page.nodata == 255 and pixels.dtype == np.uint8)
        is_nodata_value = pixels == page.nodata
        nodata_masks.append(is_nodata_value.all(axis=2) if can_be_valid else is_nodata_value.any(axis=2))
    palette = page.palette
    if palette is not None:
        pixels = palette.take(pixels[..., 0], axis=0, mode="clip")
    decoded = convert_array(pixels)
    nodata_masks.append(decoded.nodata_mask)
    nonempty_masks = [mask for mask in nodata_masks if mask is not None and mask.any()]
    return DecodedImage(
        decoded.pixels,
        nodata_mask=np.logical_or.reduce(nonempty_masks) if nonempty_masks else None,
        input_record=page.get_input_record(decoded.pixels.shape[2]),
    )


def convert_array(pixels: np.ndarray) -> DecodedImage:
    """Convert a numeric array of shape ``[H, W]`` or ``[H, W, bands]``, and detect untagged no-data values."""
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "uif":
        raise ImageDecodeError(
            f"it is {pixels.dtype} {list(pixels.shape)}, but must be a numeric array of shape [H, W, bands] or [H, W]"
        )
    pixels = np.atleast_3d(pixels)
    nodata_mask = None
    if pixels.dtype not in (np.uint8, np.uint16):
        with np.errstate(over="ignore"):
            pixels = pixels.astype(np.float32, copy=False)
        is_valid = np.abs(pixels) < MIN_NODATA_MAGNITUDE  # This is false for NaN.
        if np.fmin.reduce(pixels, axis=None) <= max(NODATA_VALUES):
            is_valid &= ~np.isin(pixels, NODATA_VALUES)
        if not is_valid.all():
            nodata_mask = ~is_valid.all(axis=2)
    pixels = pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else np.ascontiguousarray(pixels)
    return DecodedImage(pixels, nodata_mask=nodata_mask)


def convert_pillow_image(image: Image.Image, keep_alpha: bool) -> DecodedImage:
    """Convert an open Pillow image with the same rules as ``decode_image``."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        return convert_array(np.asarray(image).astype(np.uint16))
    should_keep_mode = image.mode in ("I", "F") or (keep_alpha and image.mode == "RGBA")
    return convert_array(np.asarray(image if should_keep_mode else image.convert("RGB")))


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode ``[H, W]`` labels or an ``[H, W, 3]`` RGB image, with OpenCV's fast default compression."""
    if pixels.ndim != 2:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".png", pixels)[1].tobytes()
