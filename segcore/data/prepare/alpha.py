"""Detects whether an alpha channel holds transparency, or a measurement such as near-infrared."""

from typing import NamedTuple

import numpy as np

from segcore.data.io import images, tiff
from segcore.data.io.files import SourceFile
from segcore.data.prepare.inputs import ImageFile
from segcore.data.prepare.source import Source
from segcore.data.subsampling import sample_evenly
from segcore.errors import ImageDecodeError

SAMPLED_IMAGE_COUNT = 8
TIFF_SAMPLE_SIZE = 64  # A TIFF file is read downscaled to at most this many pixels per side.
# Transparency is binary except along edges. A measurement has more than this fraction of intermediate values.
MIN_PARTIAL_ALPHA_FRACTION = 0.2


class _AlphaSample(NamedTuple):
    band_count: int  # Including the alpha channel.
    partial_fraction: float  # The fraction of pixels that are neither fully transparent nor fully opaque.
    is_opaque: bool


def detect_band_count_with_alpha(source: Source) -> int | None:
    """Return the band count including alpha if that channel holds a measurement, and otherwise None.

    The decision is appended to ``source.notes``.
    """
    files = [pair.file for pair in source.pairs if isinstance(pair.image, ImageFile)]
    sampled_files = sample_evenly(files, SAMPLED_IMAGE_COUNT)
    samples = [sample for sample in map(_measure_alpha, sampled_files) if sample]
    if not samples:
        return None
    partial_fraction = np.mean([sample.partial_fraction for sample in samples])
    if len(samples) == len(sampled_files) and partial_fraction > MIN_PARTIAL_ALPHA_FRACTION:
        source.notes.append("The images' last channel is tagged as alpha, but varies like a band, and is kept as one.")
        return samples[0].band_count
    if not all(sample.is_opaque for sample in samples):
        source.notes.append(
            "The images' alpha channel is not used as a band. In a TIFF file, transparent pixels count as no data."
        )
    return None


def _measure_alpha(file: SourceFile) -> _AlphaSample | None:
    """Return None if the file is unreadable, or has no alpha channel of unsigned integers."""
    try:
        pixels = _read_pixels_with_alpha(file)
    except ImageDecodeError:
        return None
    if pixels is None or pixels.dtype.kind != "u":
        return None
    alpha = pixels[..., -1]
    opaque_value = np.iinfo(alpha.dtype).max
    partial_fraction = float(np.mean((alpha > 0) & (alpha < opaque_value)))
    return _AlphaSample(pixels.shape[2], partial_fraction, is_opaque=alpha.min() == opaque_value)


def _read_pixels_with_alpha(file: SourceFile) -> np.ndarray | None:
    if file.suffix in tiff.TIFF_SUFFIXES:
        with tiff.open_tiff(file.opener) as page:
            size = min(page.header.height, TIFF_SAMPLE_SIZE), min(page.header.width, TIFF_SAMPLE_SIZE)
            return page.read(size=size) if page.has_alpha else None
    content = file.read()
    with images.open_image(content) as image:
        return images.decode_image(content, 4).pixels if image.mode == "RGBA" else None
