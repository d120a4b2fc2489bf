"""Per-band intensity statistics, which exclude no-data pixels and are robust to a few hot pixels."""

import math
from itertools import combinations
from typing import NamedTuple

import cv2
import numpy as np
from pydantic import BaseModel, Field

from segcore.data.bands import BandRanges, compute_white_level
from segcore.data.io.images import DecodedImage
from segcore.errors import UserError

SAMPLED_PIXEL_COUNT = 30_000  # Per image.
TAIL_FRACTION = 0.001  # The fraction of an image's values below its `low` percentile, and above its `high` one.
# The data set's range of a band runs between these quantiles of the images' `low` and `high` percentiles.
LOW_QUANTILE = 0.1
HIGH_QUANTILE = 0.9
MIN_STD = 1e-3


class ImageStatistics(BaseModel, serialize_by_alias=True, validate_by_name=True):
    """The intensity statistics of one image. Each list has one entry per band."""

    dtype: str
    pixel_count: int = Field(alias="count")  # Without the no-data pixels.
    mean: list[float]
    std: list[float]
    # The remaining fields are not computed for 8-bit RGB images, whose range is fixed.
    low: list[float] = []
    high: list[float] = []
    max_value: float = Field(default=0, alias="brightest")


class PixelFormat(NamedTuple):
    band_count: int
    dtype: str

    def __str__(self) -> str:
        return f"{self.band_count} bands of {self.dtype}"


_RGB8_FORMAT = PixelFormat(3, "uint8")


def compute_image_statistics(image: DecodedImage) -> ImageStatistics:
    pixels = image.pixels
    nodata_mask = image.nodata_mask
    height, width, band_count = pixels.shape
    dtype = pixels.dtype.name
    pixel_count = height * width - (0 if nodata_mask is None else int(nodata_mask.sum()))
    if not pixel_count:
        return ImageStatistics(dtype=dtype, pixel_count=0, mean=[0] * band_count, std=[0] * band_count)
    if PixelFormat(band_count, dtype) == _RGB8_FORMAT:
        mean, std = cv2.meanStdDev(pixels, mask=None if nodata_mask is None else (~nodata_mask).view(np.uint8))
        return ImageStatistics(
            dtype=dtype, pixel_count=pixel_count, mean=mean.ravel().tolist(), std=std.ravel().tolist()
        )

    valid_pixels = pixels.reshape(-1, band_count) if nodata_mask is None else pixels[~nodata_mask]
    stride = (pixel_count // SAMPLED_PIXEL_COUNT) | 1  # Rounded up to an odd number, and so at least 1.
    sorted_values = np.sort(valid_pixels[::stride].T.copy(), axis=1).astype(float)  # [bands, samples]
    sample_count = sorted_values.shape[1]
    tail_length = math.ceil(TAIL_FRACTION * sample_count) if sample_count > 2 else 0
    low = sorted_values[:, tail_length]
    high = sorted_values[:, -1 - tail_length]
    # Outliers are clipped at a distance of `high - low` beyond either percentile.
    clipped_values = sorted_values.clip((2 * low - high)[:, None], (2 * high - low)[:, None])
    return ImageStatistics(
        dtype=dtype,
        pixel_count=pixel_count,
        mean=clipped_values.mean(axis=1).tolist(),
        std=clipped_values.std(axis=1).tolist(),
        low=low.tolist(),
        high=high.tolist(),
        max_value=sorted_values.max(),
    )


class StatisticsAccumulator:
    """Combines the statistics of individual images into those of the data set."""

    def __init__(self) -> None:
        self.max_value = 0.0  # Of the 16-bit images.
        self._max_high_percentile = 0.0
        self._train_statistics: list[ImageStatistics] = []
        self._example_by_format: dict[PixelFormat, str] = {}

    def add(self, statistics: ImageStatistics, image_name: str, is_train: bool) -> None:
        self._example_by_format.setdefault(PixelFormat(len(statistics.mean), statistics.dtype), image_name)
        if statistics.dtype == "uint16":
            high_percentile = max(statistics.high, default=statistics.max_value)
            self._max_high_percentile = max(self._max_high_percentile, high_percentile)
            self.max_value = max(self.max_value, statistics.max_value)
        if is_train and statistics.pixel_count:
            self._train_statistics.append(statistics)

    @property
    def pixel_format(self) -> PixelFormat:
        """The format that can hold every image. Raises ``UserError`` if the images are incompatible."""
        examples = self._example_by_format
        for first, second in combinations(examples, 2):
            if first.band_count != second.band_count or {first.dtype, second.dtype} == {"uint8", "float32"}:
                raise UserError(
                    f"The images have incompatible pixel formats: {examples[first]} has {first}, and "
                    f"{examples[second]} has {second}. A grayscale image counts as 3 bands."
                )
        return max(examples, key=lambda pixel_format: np.dtype(pixel_format.dtype).itemsize)

    @property
    def white_level(self) -> int | None:
        """The value that counts as white in 16-bit data, or None for other data."""
        return compute_white_level(int(self._max_high_percentile)) if self.pixel_format.dtype == "uint16" else None

    def compute_mean_and_std(self) -> tuple[list[float], list[float]]:
        """Return the per-band mean and standard deviation of the train split, with white as 1 for integer images."""
        band_count, dtype = self.pixel_format
        images = self._train_statistics
        if not images:
            return [0] * band_count, [MIN_STD] * band_count
        white_level = 1 if dtype == "float32" else self.white_level or 255
        factors = self._compute_scale_factors(images)
        means = np.array([image.mean for image in images]) * factors / white_level
        stds = np.array([image.std for image in images]) * factors / white_level
        pixel_counts = [image.pixel_count for image in images]
        mean = np.average(means, axis=0, weights=pixel_counts)
        std = np.sqrt(np.average(stds**2 + (means - mean) ** 2, axis=0, weights=pixel_counts))
        if white_level == 1:  # The values can have any magnitude, so they are rounded to significant digits.
            return [float(f"{value:.7g}") for value in mean], [float(f"{value:.7g}") for value in std]
        return mean.round(6).tolist(), std.clip(min=MIN_STD).round(6).tolist()

    def compute_band_ranges(self) -> BandRanges | None:
        """Return the per-band ranges by which images are scaled, or None for 8-bit RGB."""
        pixel_format = self.pixel_format
        images = [image for image in self._train_statistics if image.high]
        if pixel_format == _RGB8_FORMAT or not images:
            return None
        factors = self._compute_scale_factors(images)
        lows = np.array([image.low for image in images]) * factors
        highs = np.array([image.high for image in images]) * factors
        low = np.quantile(lows, LOW_QUANTILE, axis=0, method="lower")
        high = np.quantile(highs, HIGH_QUANTILE, axis=0, method="higher")
        high = np.where(high > low, high, low + np.maximum(np.abs(low), 1))  # A constant band needs a nonzero range.
        return BandRanges(dtype=pixel_format.dtype, low=low.tolist(), high=high.tolist())

    def _compute_scale_factors(self, images: list[ImageStatistics]) -> np.ndarray:
        """Return factors of shape ``[images, 1]`` that map 255 in an 8-bit image to the 16-bit white level."""
        uint8_factor = (self.white_level or 255) / 255
        return np.array([uint8_factor if image.dtype == "uint8" else 1 for image in images])[:, None]
