"""Expands TIFF files that hold several samples: a stack into its pages, and a large scene into tiles."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from segcore.data.io import georeferencing, tiff
from segcore.data.io.files import SourceFile
from segcore.data.prepare.inputs import EmptyAnnotation, ImageFile, MaskFile, NamedAnnotation
from segcore.data.prepare.masks.polygon_annotation import PolygonAnnotation
from segcore.data.prepare.source import SamplePair, Source
from segcore.data.prepare.tiff_region import TiffRegion
from segcore.errors import ImageDecodeError, format_count
from segcore.runtime.threads import map_in_threads

MAX_UNTILED_PIXELS = 25_000_000
TILE_SIZE = 1024  # The maximum side of a tile, in pixels.
MAX_TILE_COUNT = 1_000_000
MAX_MISALIGNMENT_PIXELS = 1.5
_TILEABLE_LABEL_TYPES = (MaskFile, PolygonAnnotation, EmptyAnnotation)


class _Expansion(NamedTuple):
    regions: list[TiffRegion]  # Empty if the file is one sample, or has a problem.
    problem: str | None = None
    is_alignment_unknown: bool = False


def expand_pages_and_tiles(source: Source) -> None:
    """Replace each stack or large scene in ``source.pairs`` with one pair per page or tile, and record problems."""
    if not any(pair.file.suffix in tiff.TIFF_SUFFIXES for pair in source.pairs):
        return
    pairs = []
    unverified_masks = []
    stack_count = 0
    scene_count = 0
    expansions = map_in_threads(partial(_plan_expansion, pair) for pair in source.pairs)
    for pair, (regions, problem, is_alignment_unknown) in zip(source.pairs, expansions, strict=True):
        if is_alignment_unknown:
            unverified_masks.append(pair.mask)
        if problem:
            source.problems.append(f"{pair.image}: {problem}")
            source.handled_files.update(pair.files)
        elif not regions:
            pairs.append(pair)
        else:
            pairs += _expand_pair(pair, regions)
            if regions[0].tile:
                scene_count += 1
            else:
                stack_count += 1
    source.pairs = pairs
    if unverified_masks:
        source.notes.append(
            f"The map position of {format_count(len(unverified_masks), 'mask')}, such as {unverified_masks[0]}, was "
            "not checked, because the mask's CRS cannot be transformed to the image's. They are paired pixel by pixel."
        )
    if stack_count:
        source.notes.append(f"Each page of {format_count(stack_count, 'TIFF stack')} is a sample.")
    if scene_count:
        scenes = format_count(scene_count, "large scene")
        source.notes.append(f"Cut {scenes} into tiles of up to {TILE_SIZE}×{TILE_SIZE} pixels.")


def read_tiff_header(file: SourceFile) -> tiff.TiffHeader | None:
    """Return None for another format, or for an unreadable file, which is reported later when it is decoded."""
    if file.suffix not in tiff.TIFF_SUFFIXES:
        return None
    try:
        with tiff.open_tiff(file.opener) as page:
            return page.header
    except ImageDecodeError:
        return None


def _plan_expansion(pair: SamplePair) -> _Expansion:
    if not isinstance(pair.image, ImageFile) or not isinstance(pair.mask, _TILEABLE_LABEL_TYPES):
        return _Expansion([])
    image = read_tiff_header(pair.file)
    if not image:
        return _Expansion([])
    pixel_count = image.height * image.width
    is_large = pixel_count > MAX_UNTILED_PIXELS
    is_stack = image.page_count > 1
    if not (is_large or is_stack or image.is_georeferenced):
        return _Expansion([])

    is_misaligned: bool | None = False
    if isinstance(pair.mask, MaskFile):
        mask = read_tiff_header(pair.mask.file)
        if problem := _find_size_mismatch(image, mask):
            return _Expansion([], problem)
        if mask and mask.is_georeferenced and image.is_georeferenced:
            is_misaligned = _is_misaligned(image, mask)
    elif is_stack:
        return _Expansion([], f"it has {image.page_count} pages, and a stack can only be labeled with a stack of masks")
    elif isinstance(pair.mask, PolygonAnnotation) and (
        problem := pair.mask.find_extent_problem((image.height, image.width))
    ):
        return _Expansion([], f"in {pair.mask}, {problem}")
    if is_misaligned:
        problem = f"its mask lies elsewhere on the map: their bounds differ by over {MAX_MISALIGNMENT_PIXELS} pixels"
        return _Expansion([], problem)
    if is_large and (is_stack or pixel_count > MAX_TILE_COUNT * TILE_SIZE**2):
        return _Expansion([], f"it is a stack of large scenes, or exceeds the limit of {MAX_TILE_COUNT:,} tiles")

    regions = []
    if is_large:
        regions = _compute_tiles(image.height, image.width)
    elif is_stack:
        regions = [TiffRegion(index, file_fraction=1 / image.page_count) for index in range(image.page_count)]
    return _Expansion(regions, is_alignment_unknown=is_misaligned is None)


def _expand_pair(pair: SamplePair, regions: Sequence[TiffRegion]) -> list[SamplePair]:
    masks: Sequence[MaskFile | NamedAnnotation] = [pair.mask] * len(regions)
    if isinstance(pair.mask, MaskFile):
        masks = [MaskFile(pair.mask.file, region) for region in regions]
    elif isinstance(pair.mask, PolygonAnnotation):
        masks = pair.mask.split_into_tiles([region.tile for region in regions if region.tile])
    return [
        replace(pair, image=ImageFile(pair.file, region), mask=mask)
        for region, mask in zip(regions, masks, strict=True)
    ]


def _find_size_mismatch(image: tiff.TiffHeader, mask: tiff.TiffHeader | None) -> str | None:
    """Return why the mask does not match the image, or None if it does. A mask without a header has one page."""
    mask_page_count = mask.page_count if mask else 1
    if image.page_count != mask_page_count:
        return (
            f"it has {image.page_count} pages, and its mask has {mask_page_count}. "
            "Each page is a sample, so channels must be saved as bands"
        )
    if not mask:
        return None
    if (mask.height, mask.width) != (image.height, image.width):
        return f"it is {image.height}×{image.width}, and its mask is {mask.height}×{mask.width}"
    return None


def _is_misaligned(image: tiff.TiffHeader, mask: tiff.TiffHeader) -> bool | None:
    """Return whether two opposite corners have different map positions, or None if the CRSs cannot be compared."""
    corners = np.array([(0, 0), (image.width, image.height)])
    # A distant mask can be outside the domain of the image's CRS, so the reverse transformation is tried too.
    for source, target in ((mask, image), (image, mask)):
        with suppress(georeferencing.ReprojectionError):
            source_corners = georeferencing.convert_pixels_to_map(corners, source)
            source_corners = georeferencing.reproject_points(source_corners, source.crs, target.crs)
            distance = np.abs(source_corners - georeferencing.convert_pixels_to_map(corners, target)).max()
            # The comparison is negated so that NaN counts as misaligned.
            return not distance <= MAX_MISALIGNMENT_PIXELS * math.hypot(*target.transform[:2])
    return None


def _compute_tiles(height: int, width: int) -> list[TiffRegion]:
    row_ranges = _split_axis(height)
    column_ranges = _split_axis(width)
    file_fraction = 1 / (len(row_ranges) * len(column_ranges))
    return [
        TiffRegion(tile=(top, left, bottom - top, right - left), file_fraction=file_fraction)
        for (top, bottom), (left, right) in product(row_ranges, column_ranges)
    ]


def _split_axis(length: int) -> list[tuple[int, int]]:
    """Return the fewest ``(start, stop)`` ranges of nearly equal length that are each at most ``TILE_SIZE`` long."""
    boundaries = np.linspace(0, length, math.ceil(length / TILE_SIZE) + 1).astype(int)
    return list(pairwise(boundaries.tolist()))
