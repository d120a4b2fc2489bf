"""Records the band names and the pixel size of the training images, and checks new images against them."""

import numpy as np
from pydantic import BaseModel

from segcore.errors import ImageDecodeError

PIXEL_SIZE_TOLERANCE = 2  # A pixel size may be outside the range of the training images by this factor.


class InputRecord(BaseModel, frozen=True):
    """The metadata of one image, or of all images of a dataset. A field is None if the files do not specify it."""

    band_names: tuple[str, ...] | None = None
    pixel_size: tuple[float, float] | None = None  # These are the minimum and the maximum, in meters.

    def merge(self, other: "InputRecord") -> "InputRecord":
        """Return the record of both sets of images. Raise ``ImageDecodeError`` if their band orders differ."""
        if self.find_band_order(other):
            raise self._make_band_mismatch_error(other)
        sizes = [*(self.pixel_size or ()), *(other.pixel_size or ())]
        pixel_size = (min(sizes), max(sizes)) if sizes else None
        return InputRecord(band_names=self.band_names or other.band_names, pixel_size=pixel_size)

    def find_band_order(self, actual: "InputRecord") -> list[int] | None:
        """Return the indices that put the bands of ``actual`` into this record's order, or None if they already are.

        A name that this record lacks, such as ``B4`` for ``red``, is taken as another naming scheme and is ignored.

        Raises:
            ImageDecodeError: If a band is at the wrong index, and the two sets of names differ.
        """
        expected_names = [name.casefold() for name in self.band_names or ()]
        actual_names = [name.casefold() for name in actual.band_names or ()]
        if all(
            expected_names.index(name) == index for index, name in enumerate(actual_names) if name in expected_names
        ):
            return None
        if sorted(expected_names) != sorted(actual_names):
            raise self._make_band_mismatch_error(actual)
        return [actual_names.index(name) for name in expected_names]

    def check_pixel_size(self, actual: "InputRecord") -> None:
        """Raise ``ImageDecodeError`` if the pixel size of ``actual`` is too far outside this record's range."""
        if not (self.pixel_size and actual.pixel_size):
            return
        min_size, max_size = self.pixel_size
        for size in actual.pixel_size:
            if not min_size / PIXEL_SIZE_TOLERANCE <= size <= max_size * PIXEL_SIZE_TOLERANCE:
                distinct_bounds = dict.fromkeys([f"{min_size:.3g}", f"{max_size:.3g}"])
                raise ImageDecodeError(
                    f"its pixels are {size:.3g} m wide, but the training images' were "
                    f"{' to '.join(distinct_bounds)} m. Resample it to that size, for example with gdalwarp -tr"
                )

    def adapt_pixels(self, pixels: np.ndarray, actual: "InputRecord") -> np.ndarray:
        """Return ``pixels``, which ``actual`` describes, with the bands in this record's order.

        Raises:
            ImageDecodeError: If the pixel size or the band names are incompatible with this record.
        """
        self.check_pixel_size(actual)
        order = self.find_band_order(actual)
        return np.ascontiguousarray(pixels[..., order]) if order else pixels

    def _make_band_mismatch_error(self, actual: "InputRecord") -> ImageDecodeError:
        actual_names = ", ".join(actual.band_names or ())
        expected_names = ", ".join(self.band_names or ())
        return ImageDecodeError(
            f"its bands are {actual_names}, but the expected bands are {expected_names}, in that order"
        )


UNKNOWN_INPUT = InputRecord()
