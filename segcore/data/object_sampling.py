"""Draws objects of rare classes, so that training crops contain them although most of the pixels are background.

The idea is the foreground oversampling of nnU-Net: Isensee et al., Nature Methods 18, 2021.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from segcore.data.dataset import SplitDataset

CONTOUR_CACHE_SIZE = 4096  # The contours of this many pairs of a sample and a class are cached.


def compute_rare_class_mask(pixel_counts: Sequence[int], rare_below: float) -> np.ndarray:
    """Return for each class whether its pixel count is below ``rare_below`` times the mean count."""
    fractions = np.array(pixel_counts) / sum(pixel_counts)
    return fractions < rare_below / len(pixel_counts)


class ObjectLocation(NamedTuple):
    """The index of a sample, and the ``(x, y)`` of a pixel of one of its objects."""

    sample_index: int
    point: tuple[int, int]


class ObjectSampler:
    """Draws a rare class, a sample that contains it and a connected component, each uniformly.

    A small object is therefore drawn as often as a large one.

    Args:
        samples: The training samples.
        records: Their ``mask_statistics.RECORD_DTYPE`` records.
        is_rare: The result of ``compute_rare_class_mask``.
    """

    def __init__(self, samples: SplitDataset, records: np.ndarray, is_rare: np.ndarray) -> None:
        self._samples = samples
        self._labels = np.unique(records["label"][is_rare[records["label"]]]).tolist()
        self._indices_by_label = {label: records["row"][records["label"] == label] for label in self._labels}
        self._get_contours = lru_cache(CONTOUR_CACHE_SIZE)(self._find_contours)

    def sample_location(self, rng: np.random.Generator) -> ObjectLocation | None:
        """Return a point on an object's outline, or None if no class is rare or resizing has erased the object."""
        if not self._labels:
            return None
        label = int(rng.choice(self._labels))
        sample_index = int(rng.choice(self._indices_by_label[label]))
        contours = self._get_contours(sample_index, label)
        if not contours:
            return None
        contour = contours[rng.integers(len(contours))]
        x, y = contour[rng.integers(len(contour)), 0].tolist()
        return ObjectLocation(sample_index, (x, y))

    def _find_contours(self, sample_index: int, label: int) -> Sequence[np.ndarray]:
        binary_mask = (self._samples[sample_index].mask == label).view(np.uint8)
        contours, _ = cv2.findContours(binary_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        return contours
