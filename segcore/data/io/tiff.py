"""Reads TIFF files through rasterio, with any bands and dtype, multiple pages, windows, no-data and georeferencing.

rasterio is imported on first use.
"""

import io
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from segcore.data.input_record import InputRecord
from segcore.errors import ImageDecodeError, SegcoreError

TIFF_SUFFIXES = (".tif", ".tiff")
ORIENTATION_TAG = 274  # EXIF uses the same tag.
MAX_BANDS = 512
MAX_VALUES_PER_READ = 2_000_000_000
METERS_PER_DEGREE = 111_320
GDAL_CACHE_BYTES = 320 << 20  # This holds one row of windows of a large image that is stored in strips.
_GDAL_OPTIONS = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": "NO"}
_CLASSIC_TIFF_MAGIC = (b"II*\0", b"MM\0*")
_BIG_TIFF_MAGIC = (b"II+\0", b"MM\0+")

Opener = Path | Callable[[], BinaryIO]  # This is a local path, or a function that opens a seekable stream.
Window = tuple[slice, slice]  # These are the rows and the columns.


class TiffHeader(NamedTuple):
    page_count: int
    height: int
    width: int
    is_georeferenced: bool
    crs: str  # The coordinate reference system as WKT, or an empty string.
    transform: tuple[float, ...]  # The 2×3 matrix from pixel to map coordinates, in row-major order.


def is_tiff(content: bytes) -> bool:
    return content.startswith(_CLASSIC_TIFF_MAGIC + _BIG_TIFF_MAGIC)


def read_orientation(content: bytes) -> int:
    """Return the EXIF orientation, which GDAL ignores. For a BigTIFF, return 1, which means upright."""
    if not content.startswith(_CLASSIC_TIFF_MAGIC):
        return 1
    tags = ImageFileDirectory_v2(content[:8])
    file = io.BytesIO(content)
    file.seek(tags.next)
    tags.load(file)
    return tags.get(ORIENTATION_TAG, 1)


class _ScopedWarningType(type):
    def __subclasscheck__(cls, category: type) -> bool:
        if category.__name__ != "NotGeoreferencedWarning":
            return False
        from rasterio import env

        return env.hasenv() and _GDAL_OPTIONS.items() <= env.getenv().items()


class _ScopedNotGeoreferencedWarning(Warning, metaclass=_ScopedWarningType):
    """A filter category that matches rasterio's warning only in a thread that is inside ``create_gdal_environment``.

    ``warnings.catch_warnings`` is not thread-safe, and a filter for rasterio's own category would also hide the
    warning from the application that uses segcore.
    """


def create_gdal_environment() -> Any:
    """Return a context in which GDAL ignores sidecar files, and a TIFF without georeferencing causes no warning."""
    import rasterio

    warnings.filterwarnings("ignore", category=_ScopedNotGeoreferencedWarning)
    return rasterio.Env(**_GDAL_OPTIONS, GDAL_CACHEMAX=GDAL_CACHE_BYTES)


@contextmanager
def open_tiff(source: bytes | Opener, page: int = 0) -> Iterator["TiffPage"]:
    """Open one page of a TIFF file. GDAL's errors, including those in the block, become ``ImageDecodeError``.

    Only the GTiff driver is allowed, because other drivers can follow references to further files or hosts.
    """
    import rasterio

    read_errors: list[Exception] = []
    with (
        _raise_first_read_error(read_errors),
        translate_rasterio_errors(),
        create_gdal_environment(),
        ExitStack() as stack,
    ):
        if isinstance(source, bytes):
            dataset = stack.enter_context(rasterio.MemoryFile(source)).open(driver="GTiff")
        elif isinstance(source, Path):
            dataset = rasterio.open(source, driver="GTiff")
        else:
            name = f"scene-{threading.get_ident()}-{id(source)}.tif"
            dataset = rasterio.open(name, driver="GTiff", opener=_make_single_file_opener(name, source, read_errors))
        stack.enter_context(dataset)
        if page:
            dataset = stack.enter_context(rasterio.open(dataset.subdatasets[page], driver="GTiff"))
        yield TiffPage(dataset)


@contextmanager
def translate_rasterio_errors() -> Iterator[None]:
    """Convert the errors of rasterio and GDAL in the block to ``ImageDecodeError``."""
    import rasterio

    try:
        yield
    except (rasterio.errors.RasterioError, rasterio._err.CPLE_BaseError) as error:
        reason = str(error.__cause__ or error).rpartition(": ")[2]
        raise ImageDecodeError(f"truncated or damaged ({reason})") from error


@contextmanager
def _raise_first_read_error(read_errors: list[Exception]) -> Iterator[None]:
    """Raise the first recorded storage error, which GDAL would report as a corrupt file or not at all."""
    try:
        yield
    except ImageDecodeError:
        if not read_errors:
            raise
    if read_errors:
        raise read_errors[0]


class _ErrorRecordingStream(io.RawIOBase):
    """Appends storage errors to ``errors``, because they cannot propagate through GDAL."""

    def __init__(self, stream: BinaryIO, errors: list[Exception]) -> None:
        self._stream = stream
        self._errors = errors

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        try:
            return b"" if self._errors else self._stream.read(size)
        except SegcoreError as error:
            self._errors.append(error)
            return b""

    def close(self) -> None:
        self._stream.close()
        super().close()


def _make_single_file_opener(
    name: str, open_stream: Callable[[], BinaryIO], errors: list[Exception]
) -> Callable[..., io.RawIOBase]:
    """Return a rasterio opener for which no file other than ``name`` exists."""

    def open_file(path: str, mode: str = "rb") -> io.RawIOBase:
        if path != name:
            raise FileNotFoundError(path)
        return _ErrorRecordingStream(open_stream(), errors)

    return open_file


class TiffPage:
    """One page of an open TIFF file. ``dataset`` is its rasterio dataset."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        if dataset.count > MAX_BANDS or "complex" in dataset.dtypes[0]:
            raise ImageDecodeError(f"it has complex values, or more than {MAX_BANDS} bands")

    @property
    def header(self) -> TiffHeader:
        dataset = self.dataset
        return TiffHeader(
            page_count=max(len(dataset.subdatasets), 1),
            height=dataset.height,
            width=dataset.width,
            is_georeferenced=bool(dataset.crs or not dataset.transform.is_identity or dataset.gcps[0] or dataset.rpcs),
            crs=dataset.crs.to_wkt() if dataset.crs else "",
            transform=tuple(dataset.transform)[:6],
        )

    @property
    def nodata(self) -> float | None:
        return self.dataset.nodata

    @property
    def has_alpha(self) -> bool:
        return self.dataset.colorinterp[-1].name == "alpha"

    @property
    def is_white_zero(self) -> bool:
        return self.dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES"

    @property
    def is_lossy(self) -> bool:
        return "JPEG" in self.dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "")

    @property
    def palette(self) -> np.ndarray | None:
        """The colors as ``uint8 [N, 3]``, or None. GDAL also reports a palette for 1-bit and white-is-zero files."""
        if self.dataset.colorinterp[0].name != "palette":
            return None
        colors = self.dataset.colormap(1)
        return np.array([colors[index][:3] for index in range(len(colors))], np.uint8)

    def get_input_record(self, band_count: int) -> InputRecord:
        """Return the pixel size, and the names of the first ``band_count`` bands if they all have distinct names."""
        names = tuple(" ".join((name or "").split()) for name in self.dataset.descriptions[:band_count])
        has_names = all(names) and len({name.casefold() for name in names}) == band_count
        size = self._compute_pixel_size()
        return InputRecord(band_names=names if has_names else None, pixel_size=(size, size) if size else None)

    def _compute_pixel_size(self) -> float | None:
        """Return a pixel's height in meters. Unlike a degree of longitude, a degree of latitude has a fixed length."""
        crs = self.dataset.crs
        transform = self.dataset.transform
        if not crs or transform.is_identity or not (crs.is_geographic or crs.is_projected):
            return None
        meters_per_unit = METERS_PER_DEGREE if crs.is_geographic else crs.linear_units_factor[1]
        return meters_per_unit * math.hypot(transform.b, transform.e)

    def read(self, window: Window | None = None, size: tuple[int, int] | None = None) -> np.ndarray:
        """Return the stored values in ``window``, shape ``[H, W, bands]``, subsampled to ``size`` if that is given."""
        from rasterio import windows

        dataset = self.dataset
        row_slice, column_slice = window or (slice(None), slice(None))
        rows = range(dataset.height)[row_slice]
        columns = range(dataset.width)[column_slice]
        height, width = size or (len(rows), len(columns))
        if height * width * dataset.count > MAX_VALUES_PER_READ:
            raise ImageDecodeError(
                f"{height}×{width} with {dataset.count} bands is past the limit of {MAX_VALUES_PER_READ:,} values"
            )
        pixels = np.empty((height, width, dataset.count), dataset.dtypes[0])
        region = windows.Window(columns.start, rows.start, len(columns), len(rows))
        dataset.read(out=pixels.transpose(2, 0, 1), window=region)
        return pixels

    def read_nodata_mask(self, window: Window | None, size: tuple[int, int]) -> np.ndarray | None:
        """Return the pixels in ``window`` that the file's mask band marks as no data, or None without that band."""
        from rasterio import windows

        dataset = self.dataset
        if [flag.name for flag in dataset.mask_flag_enums[0]] != ["per_dataset"]:
            return None
        region = None
        if window:
            region = windows.Window.from_slices(*window, height=dataset.height, width=dataset.width)
            region = region.crop(dataset.height, dataset.width)
        return dataset.read_masks(1, window=region, out_shape=size) == 0
