"""References to the image and the labels of one sample. They load on demand, so they are cheap to pickle."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from segcore.data.io import images, tiff
from segcore.data.io.files import SourceFile
from segcore.data.io.images import DecodedImage
from segcore.data.prepare.masks.binary_masks import is_antialiased_binary
from segcore.data.prepare.masks.decoding import RawMask, decode_mask, read_tiff_mask
from segcore.data.prepare.masks.painting import LabeledRegion, PackedRegion, RasterizedLabels, compose_regions
from segcore.data.prepare.tiff_region import TiffRegion
from segcore.errors import ImageDecodeError


def format_size(size: Sequence[int]) -> str:
    """Return ``(height, width)`` as text such as ``480×640``."""
    return f"{size[0]}×{size[1]}"


class SampleInput:
    """The base class of images and labels. ``str`` returns the name that messages and shards use."""

    __slots__ = ()

    @property
    def files(self) -> tuple[SourceFile, ...]:
        """The files that this input is read from."""
        return ()

    @property
    def content_tag(self) -> str:
        """Text that, together with the checksums of ``files``, identifies the content."""
        return ""

    @property
    def size_bytes(self) -> float:
        """The approximate encoded size, which determines how samples are divided among shards."""
        return sum(file.entry.size for file in self.files)

    def __str__(self) -> str:
        return str(self.files[0])


class ImageInput(SampleInput, ABC):
    """The image of a sample."""

    __slots__ = ()

    @abstractmethod
    def load(self, bands: int | None) -> tuple[DecodedImage, bytes]:
        """Return the decoded image and its encoded bytes, which are empty unless the image is one whole file.

        Args:
            bands: The expected number of bands. An alpha channel is kept only if the count includes it.
        """


class NamedAnnotation(SampleInput, ABC):
    """Labels that name their classes, and so need no class table."""

    __slots__ = ()

    @abstractmethod
    def rasterize(self, size: tuple[int, int], labels: Mapping[str, int]) -> RasterizedLabels:
        """Return the label map of the annotation.

        Args:
            size: The ``(height, width)`` of the image.
            labels: The label of each class name. The name "" stands for the background.
        """


@dataclass(frozen=True, slots=True)
class _FileInput(SampleInput):
    """A whole file, or one region of it."""

    file: SourceFile
    region: TiffRegion | None = None

    @property
    def files(self) -> tuple[SourceFile, ...]:
        return (self.file,)

    @property
    def content_tag(self) -> str:
        return str(self.region or "")

    @property
    def size_bytes(self) -> float:
        return self.file.entry.size * (self.region.file_fraction if self.region else 1)

    def __str__(self) -> str:
        return f"{self.file}{self.content_tag}"


class ImageFile(_FileInput, ImageInput):
    __slots__ = ()

    def load(self, bands: int | None) -> tuple[DecodedImage, bytes]:
        if not self.region:
            content = self.file.read()
            return images.decode_image(content, bands), content
        with self.region.open(self.file) as page:
            return images.decode_tiff(page, bands, self.region.window), b""


class MaskFile(_FileInput):
    """A mask whose values or colors a ``MaskEncoding`` maps to labels."""

    __slots__ = ()

    def load(self) -> RawMask:
        if not self.region:
            return decode_mask(self.file.read())
        window = self.region.window
        if self.file.suffix in tiff.TIFF_SUFFIXES:
            with self.region.open(self.file) as page:
                return read_tiff_mask(page, window)
        full_mask = _load_full_mask(self.file)
        alpha = None if full_mask.alpha is None else full_mask.alpha[window]
        return full_mask._replace(pixels=np.ascontiguousarray(full_mask.pixels[window]), alpha=alpha)


@lru_cache(maxsize=2)
def _load_full_mask(file: SourceFile) -> RawMask:
    """Decode a scene's mask once for all of its tiles, as only TIFF files can be read by window."""
    return decode_mask(file.read())


@dataclass(frozen=True, slots=True)
class BandFiles(ImageInput):
    """An image that is stored as one grayscale file per band."""

    band_files: tuple[SourceFile, ...]

    @property
    def files(self) -> tuple[SourceFile, ...]:
        return self.band_files

    def load(self, bands: int | None) -> tuple[DecodedImage, bytes]:
        planes = [images.decode_image(file.read()).pixels for file in self.band_files]
        if len({plane.shape for plane in planes}) > 1 or any((plane != plane[..., :1]).any() for plane in planes):
            raise ImageDecodeError("its band files must all be grayscale and have the same size")
        return images.convert_array(np.dstack([plane[..., 0] for plane in planes])), b""


@dataclass(frozen=True, slots=True)
class BinaryMasks(NamedAnnotation):
    """One mask file per object or class, whose non-black pixels belong to that class. Smaller masks lie on top."""

    named_files: tuple[tuple[str, SourceFile], ...]  # (class name, file) pairs.

    @property
    def files(self) -> tuple[SourceFile, ...]:
        return tuple(file for _, file in self.named_files)

    @property
    def content_tag(self) -> str:
        return repr([name for name, _ in self.named_files])

    def rasterize(self, size: tuple[int, int], labels: Mapping[str, int]) -> RasterizedLabels:
        regions = [
            LabeledRegion(PackedRegion.from_mask(_load_binary_mask(file, size)), labels[name])
            for name, file in self.named_files
        ]
        return compose_regions(size, labels[""], regions)


def _load_binary_mask(file: SourceFile, size: tuple[int, int]) -> np.ndarray:
    """Return the foreground of a mask file as a boolean array of shape ``size``."""
    mask = decode_mask(file.read())
    if mask.has_varying_alpha:
        mask = mask.convert("alpha")
    has_gray_edges = mask.is_lossy or (
        mask.palette is None and is_antialiased_binary([np.atleast_3d(mask.pixels)[..., 0]])
    )
    values = mask.convert("threshold" if has_gray_edges else "transparent_as_black").pixels
    if values.ndim == 3:
        values = values.max(axis=2)
    if values.shape != size:
        raise ImageDecodeError(f"{file.path.name} is {format_size(values.shape)}, but its image is {format_size(size)}")
    is_foreground = values > 0
    if (values[is_foreground] != values.max()).any():
        raise ImageDecodeError(f"{file.path.name} is one of several masks of an image, so it must be binary")
    return is_foreground


class EmptyAnnotation(NamedAnnotation):
    """The labels of an image that has no label file because it is all background."""

    __slots__ = ()

    def __str__(self) -> str:
        return "an image without labels"

    def rasterize(self, size: tuple[int, int], labels: Mapping[str, int]) -> RasterizedLabels:
        if "" not in labels:
            raise ImageDecodeError("it should be all background, but no class has the value 0 or the color black")
        return RasterizedLabels(np.full(size, labels[""], np.uint8), {})
