"""A part of a TIFF file that is one sample, and the cache that keeps such files open."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

from segcore.data.io import tiff
from segcore.data.io.files import SourceFile

# Inside `cache_open_tiffs`, this holds the function that returns an open page for a file and a page index.
_CACHED_PAGE_OPENER: ContextVar[Callable[[SourceFile, int], tiff.TiffPage] | None] = ContextVar(
    "cached_page_opener", default=None
)


@contextmanager
def cache_open_tiffs() -> Iterator[None]:
    """Keep tiled scenes open within the block. Adjacent tiles share strips, which GDAL caches only while open."""
    with ExitStack() as stack:

        @cache
        def open_page(file: SourceFile, page_index: int) -> tiff.TiffPage:
            return stack.enter_context(tiff.open_tiff(file.opener, page_index))

        token = _CACHED_PAGE_OPENER.set(open_page)
        stack.callback(_CACHED_PAGE_OPENER.reset, token)
        yield


@dataclass(frozen=True, slots=True)
class TiffRegion:
    """A page of a TIFF stack, or a tile of a large scene."""

    page_index: int = 0
    tile: tuple[int, int, int, int] | None = None  # (top, left, height, width) in pixels.
    file_fraction: float = 1  # The fraction of the file's pixels that the region covers.

    def __str__(self) -> str:
        """Return the suffix of the sample's name: ``#top,left`` for a tile, or else the 1-based page number."""
        return f"#{self.tile[0]},{self.tile[1]}" if self.tile else f"#{self.page_index + 1}"

    @property
    def window(self) -> tiff.Window | None:
        if not self.tile:
            return None
        top, left, height, width = self.tile
        return slice(top, top + height), slice(left, left + width)

    @contextmanager
    def open(self, file: SourceFile) -> Iterator[tiff.TiffPage]:
        """Open the page of ``file`` that contains this region."""
        open_cached_page = _CACHED_PAGE_OPENER.get()
        if self.tile and open_cached_page:
            page = open_cached_page(file, self.page_index)
            with tiff.translate_rasterio_errors():
                yield page
        else:
            with tiff.open_tiff(file.opener, self.page_index) as page:
                yield page
