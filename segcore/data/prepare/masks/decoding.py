"""Decodes mask files into arrays of raw values or colors. ``encoding`` maps those to classes."""

from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from segcore.data.io import images, tiff
from segcore.errors import ImageDecodeError

NODATA_VALUE = 65_535  # Negative values and NaN are decoded as this value.
BINARY_THRESHOLD = 128  # The lowest gray level that the "threshold" mode treats as white.
_PNG_BIT_DEPTH_OFFSET = 24  # The position of the bits per channel in a PNG file.

# How the labels are extracted from a mask:
#   "raw":                  The stored values or colors are the labels.
#   "alpha":                The alpha channel holds the labels.
#   "transparent_as_black": The colors are the labels, and fully transparent pixels are black.
#   "red", "green", "blue": That channel holds the labels.
#   "threshold":            The mask is binary, and its intermediate grays are rounded to 0 or 255.
MaskMode = Literal["raw", "alpha", "transparent_as_black", "red", "green", "blue", "threshold"]
CHANNEL_MODES: tuple[MaskMode, ...] = ("red", "green", "blue")


class MultichannelMaskError(ImageDecodeError):
    """A file that is not 8-bit color has channels that differ, so it cannot be a mask."""


class RawMask(NamedTuple):
    """A mask as its file stores it."""

    pixels: np.ndarray  # [H, W] values or palette indices, or [H, W, 3] colors.
    palette: np.ndarray | None = None  # [256, 3]
    is_lossy: bool = False
    alpha: np.ndarray | None = None  # [H, W]
    nodata: int | None = None  # The value of the no-data tag, or NODATA_VALUE.
    white_is_zero: bool = False  # The TIFF file asks viewers to display 0 as white.

    def convert(self, mode: MaskMode) -> "RawMask":
        """Return the mask with its labels extracted according to ``mode``."""
        if mode == "raw":
            return self
        pixels = self.pixels if self.palette is None else self.palette[self.pixels]
        if mode == "alpha":
            pixels = np.full(pixels.shape[:2], 255, np.uint8) if self.alpha is None else self.alpha
        elif mode == "transparent_as_black" and self.alpha is not None:
            pixels = pixels.copy()
            pixels[self.alpha == 0] = 0
        elif mode == "threshold":
            pixels = (np.atleast_3d(pixels)[..., 0] >= BINARY_THRESHOLD) * np.uint8(255)
        elif mode in CHANNEL_MODES and pixels.ndim == 3:
            pixels = np.ascontiguousarray(pixels[..., CHANNEL_MODES.index(mode)])
        return RawMask(pixels)

    @property
    def has_varying_alpha(self) -> bool:
        return self.alpha is not None and self.alpha.min() < self.alpha.max()


def decode_mask(content: bytes) -> RawMask:
    """Decode the bytes of a mask file, and apply its EXIF orientation.

    Raises:
        ImageDecodeError: If the file is corrupt, or its values cannot be labels.
    """
    if tiff.is_tiff(content):
        with images.open_single_page_tiff(content) as page:
            mask = read_tiff_mask(page)
            orientation = tiff.read_orientation(content)
    else:
        with images.open_image(content) as image:
            mask = _decode_pillow_mask(image, content)
            orientation = images.get_exif_orientation(image)
    alpha = None if mask.alpha is None else images.apply_orientation(mask.alpha, orientation)
    return mask._replace(pixels=images.apply_orientation(mask.pixels, orientation), alpha=alpha)


def _decode_pillow_mask(image: Image.Image, content: bytes) -> RawMask:
    is_lossy = image.format in ("JPEG", "MPO")
    if image.mode == "P":
        return RawMask(np.asarray(image), _pad_palette(np.array(image.getpalette() or [], np.uint8)), is_lossy)
    if image.mode.startswith(("I", "F")):
        return _convert_numeric_mask(np.asarray(image)[..., None], nodata_tag=None)
    if image.format == "PNG" and image.mode.startswith("RGB") and content[_PNG_BIT_DEPTH_OFFSET] == 16:
        # Pillow would reduce 16-bit color to 8 bits.
        return _convert_numeric_mask(images.decode_with_opencv(content), nodata_tag=None)
    alpha = np.asarray(image.getchannel("A")) if image.mode in ("LA", "RGBA") else None
    target_mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    pixels = np.asarray(image if image.mode == target_mode else image.convert(target_mode))
    return RawMask(pixels, is_lossy=is_lossy, alpha=alpha)


def read_tiff_mask(page: tiff.TiffPage, window: tiff.Window | None = None) -> RawMask:
    """Read ``window`` of a TIFF page as a mask, or the whole page by default."""
    pixels = page.read(window)
    palette = page.palette
    alpha = None
    if page.has_alpha and pixels.dtype == np.uint8:
        alpha = np.ascontiguousarray(pixels[..., -1])
        pixels = pixels[..., :-1]
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return RawMask(np.ascontiguousarray(pixels), is_lossy=page.is_lossy, alpha=alpha)
    mask = _convert_numeric_mask(pixels, page.nodata)
    mask = mask._replace(is_lossy=page.is_lossy, alpha=alpha, white_is_zero=page.is_white_zero)
    if palette is None or mask.white_is_zero or mask.pixels.dtype != np.uint8:
        return mask
    return mask._replace(palette=_pad_palette(palette))


def _pad_palette(palette: np.ndarray) -> np.ndarray:
    """Return ``palette`` with shape ``[256, 3]``, padded with black."""
    colors = palette.reshape(-1, 3)
    return np.pad(colors, ((0, 256 - len(colors)), (0, 0)))


def _convert_numeric_mask(pixels: np.ndarray, nodata_tag: float | None) -> RawMask:
    """Convert ``[H, W, bands]`` pixels that are not 8-bit color to ``[H, W]`` values of type uint8 or uint16."""
    if pixels.shape[2] > 1 and (pixels[..., :1] != pixels[..., 1:]).any():
        raise MultichannelMaskError(
            f"it is a {8 * pixels.itemsize}-bit mask whose {pixels.shape[2]} channels differ; "
            "save the class of each pixel in a single channel"
        )
    values = np.ascontiguousarray(pixels[..., 0])
    nodata = None
    if nodata_tag is not None and 0 <= nodata_tag <= NODATA_VALUE and nodata_tag % 1 == 0:
        nodata = int(nodata_tag)
    if values.dtype in (np.uint8, np.uint16):
        return RawMask(values, nodata=nodata)

    is_valid = values >= 0  # This is false for NaN too.
    if nodata_tag is not None and nodata is None:  # The tagged value does not fit into uint16.
        is_valid &= values != nodata_tag
    valid_values = values[is_valid]
    if valid_values.max(initial=0) > NODATA_VALUE or (valid_values % 1).any():
        raise ImageDecodeError(
            f"mask values must be integers up to {NODATA_VALUE:,}, "
            f"but range from {valid_values.min()} to {valid_values.max()}"
        )
    converted = np.full(values.shape, NODATA_VALUE, np.uint16)
    converted[is_valid] = valid_values
    return RawMask(converted, nodata=nodata if is_valid.all() else NODATA_VALUE)
