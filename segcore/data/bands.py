"""Scales pixel values to the network's input range, which is 0 to 255 in each band.

8-bit RGB and grayscale images are used unchanged. For any other image, each band is mapped linearly from a range that
was measured on the training images.
"""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from pydantic import BaseModel

from segcore.errors import ImageDecodeError, format_count

# Scaled values are clipped to this range. It preserves moderate outliers, but limits hot pixels and no-data zeros.
SCALED_VALUE_RANGE = (-128, 8 * 255)
# An image is on another scale if all its values are this many times smaller than the range of the training images.
MAX_SCALE_RATIO = 200
# An image is on another scale if more than this fraction of its values exceed the white level.
MAX_SATURATED_FRACTION = 0.25
# A floating-point image with no value above this is taken to be normalized to the range 0 to 1.
MAX_NORMALIZED_VALUE = 1.5
_RANGE_CHECK_SIDE = 128  # The range check subsamples an image to about this many pixels on its shorter side.


class BandRanges(BaseModel, frozen=True):
    """The values of each band that are mapped to 0 and to 255."""

    dtype: Literal["uint8", "uint16", "float32"]
    low: list[float]
    high: list[float]

    @property
    def bounds(self) -> np.ndarray:
        """``low`` and ``high`` as ``float32 [2, bands]``."""
        return np.array([self.low, self.high], np.float32)


def rescale_bands[Array](pixels: Array, bounds: Array) -> Array:
    """Map the ``[2, bands]`` ``bounds`` to 0 and 255. ``pixels`` is an array or a tensor of shape ``[..., bands]``."""
    low, high = bounds  # type: ignore[misc]
    return ((pixels - low) * (255 / (high - low))).clip(*SCALED_VALUE_RANGE)  # type: ignore[has-type]


def compute_white_level(max_value: int) -> int:
    """Return the maximum of the smallest bit depth, at least 8, that can represent ``max_value``, such as 4095."""
    return 2 ** max(8, max_value.bit_length()) - 1


@dataclass(frozen=True)
class IntensityScaler:
    """Scales images in the same way as the training images.

    Attributes:
        white_level: The result of ``compute_white_level`` for 16-bit training images, and otherwise None.
        bands: The range of each band, or None if images are converted to 8-bit RGB.
    """

    white_level: int | None = None
    bands: BandRanges | None = None

    @property
    def band_count(self) -> int:
        return len(self.bands.low) if self.bands else 3

    @property
    def dtype(self) -> np.dtype:
        """The dtype of scaled images."""
        return np.dtype(np.float32 if self.bands else np.uint8)

    @property
    def is_float(self) -> bool:
        """Whether the training images had floating-point or signed values."""
        return bool(self.bands and self.bands.dtype == "float32")

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        if not self.bands:
            return pixels if pixels.dtype == np.uint8 else self._convert_to_uint8(pixels)
        values = pixels.astype(np.float32)
        if pixels.dtype == np.uint8 and self.white_level:
            values *= self.white_level / 255
        return np.nan_to_num(rescale_bands(values, self.bands.bounds), copy=False)

    def _convert_to_uint8(self, pixels: np.ndarray) -> np.ndarray:
        white_level = self.white_level or compute_white_level(int(pixels.max()))
        return cv2.convertScaleAbs(pixels, alpha=255 / white_level)

    def check_and_scale(self, pixels: np.ndarray) -> np.ndarray:
        self.check_image(pixels)
        return self(pixels)

    def check_image(self, pixels: np.ndarray) -> None:
        """Raise ``ImageDecodeError`` if the band count, dtype or value range does not match the training images."""
        band_count = pixels.shape[2]
        if band_count != self.band_count:
            description = "is grayscale or RGB" if band_count == 3 else f"has {band_count} bands"
            raise ImageDecodeError(
                f"it {description}, but the training images had {format_count(self.band_count, 'band')}"
            )
        if self.bands and self.is_float:
            if pixels.dtype == np.uint8:
                raise ImageDecodeError(
                    "it has 8 bits per band, but the training images had floating-point or signed values"
                )
            _check_float_range(pixels, self.bands)
        elif pixels.dtype == np.float32 and (not self.bands or _is_normalized(pixels)):
            raise ImageDecodeError("it has floating-point values on another scale than the training images' integers")
        if pixels.dtype != np.uint8:
            self._check_saturation(pixels)

    def _check_saturation(self, pixels: np.ndarray) -> None:
        white_level = self.white_level
        if not white_level and self.bands and self.bands.dtype == "uint8":
            white_level = 255
        max_fraction = MAX_SATURATED_FRACTION if self.bands else 0
        if white_level and np.mean(pixels > white_level) > max_fraction:
            raise ImageDecodeError(
                f"its values reach {np.nanmax(pixels):g}, but the training images went up to {white_level}"
            )


def _is_normalized(pixels: np.ndarray) -> bool:
    return bool(np.nanmax(pixels, initial=0) <= MAX_NORMALIZED_VALUE and np.any(pixels % 1 > 0))


def _check_float_range(pixels: np.ndarray, bands: BandRanges) -> None:
    """Raise ``ImageDecodeError`` if most values of a band are far outside its range, or if all values are tiny."""
    stride = max(min(pixels.shape[:2]) // _RANGE_CHECK_SIDE, 1)
    values = pixels[::stride, ::stride].reshape(-1, pixels.shape[2]).astype(np.float32)
    has_data = np.isfinite(values).all(axis=1) & values.any(axis=1)
    values = values[has_data]
    if not len(values):
        return
    low, high = bands.bounds
    margin = SCALED_VALUE_RANGE[1] / 255 * (high - low)
    is_outlier = (values < low - margin) | (values > high + margin)
    is_too_large = is_outlier.mean(axis=0).max() > 0.5
    is_too_small = (np.abs(values) < (high - low) / MAX_SCALE_RATIO).all()
    if is_too_large or is_too_small:
        raise ImageDecodeError(
            f"its values range from {values.min():g} to {values.max():g}, which is another scale than the training "
            f"images' {low.min():g} to {high.max():g}"
        )
