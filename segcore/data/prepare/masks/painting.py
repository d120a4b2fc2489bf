"""Paints an image's objects into one label map, and counts the pixels that each class loses to overlaps."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from segcore.labels import IGNORE_INDEX


class PackedRegion(NamedTuple):
    """The binary mask of one object at an offset in the image. It is bit-packed, as an image may have thousands."""

    top: int
    left: int
    shape: tuple[int, ...]
    packed_bits: np.ndarray
    area: int

    @classmethod
    def from_mask(cls, mask: np.ndarray, top: int = 0, left: int = 0) -> "PackedRegion":
        """Pack a boolean ``[H, W]`` mask whose corner is at ``(top, left)``, without its empty outer rows."""
        rows = np.flatnonzero(mask.any(axis=1))
        if not len(rows):
            return EMPTY_REGION
        mask = mask[rows[0] : rows[-1] + 1]
        return cls(top + int(rows[0]), left, mask.shape, np.packbits(mask), int(np.count_nonzero(mask)))


EMPTY_REGION = PackedRegion(top=0, left=0, shape=(0, 0), packed_bits=np.empty(0, np.uint8), area=0)


class LabeledRegion(NamedTuple):
    region: PackedRegion
    label: int
    layer: int = 0


class RasterizedLabels(NamedTuple):
    labels: np.ndarray  # [H, W] of uint8.
    occluded_pixel_counts: dict[int, int]  # By label, the pixels that another class covers.


def compose_regions(size: tuple[int, int], background_label: int, regions: Iterable[LabeledRegion]) -> RasterizedLabels:
    """Paint ``regions`` with higher layers on top and, within a layer, smaller regions on top."""
    labels = np.full(size, background_label, np.uint8)
    occluded_counts: Counter[int] = Counter()
    for region, label, _ in sorted(regions, key=lambda item: (item.layer, -item.region.area)):
        height, width = region.shape
        mask = np.unpackbits(region.packed_bits, count=height * width).view(bool).reshape(height, width)
        window = labels[region.top : region.top + height, region.left : region.left + width]
        is_occluded = mask & (window != background_label) & (window != label)
        occluded_labels, counts = np.unique(window[is_occluded], return_counts=True)
        occluded_counts.update(dict(zip(occluded_labels.tolist(), counts.tolist(), strict=True)))
        np.copyto(window, label, where=mask)
    occluded_counts.pop(IGNORE_INDEX, None)
    return RasterizedLabels(labels, dict(occluded_counts))
