"""Converts class probabilities to labels. This is the only definition of ``threshold`` and ``min_area``."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Self

import cv2
import numpy as np
import torch
from torch import Tensor

from segcore.errors import UserError
from segcore.inference.tiling import argmax_labels
from segcore.labels import IGNORE_INDEX, count_pixel_values, find_background_index
from segcore.runs.checkpoint_format import ModelSpec


@dataclass(frozen=True)
class LabelDecoder:
    """Maps probabilities to labels in two steps: a call decides each pixel, and ``postprocess`` finishes the image.

    Attributes:
        positive_class: The index of the positive class, or None if there are more than two classes.
        threshold: With two classes, a pixel is positive if the probability of ``positive_class`` is at least this.
            With more classes, a pixel whose highest probability is below this becomes ``IGNORE_INDEX``. Without a
            threshold, each pixel gets its most probable class.
        min_area: An 8-connected component of one class with fewer pixels than this becomes ``background_label``.
        background_label: The negative class if there are two classes, otherwise the class named as the background,
            and ``IGNORE_INDEX`` if there is none. Its own components are never removed.

    Example:
        >>> decoder = LabelDecoder.from_spec(model.spec, threshold=0.3, min_area=20)
        >>> labels = decoder.postprocess(decoder(probabilities).cpu().numpy(), nodata_mask)
    """

    positive_class: int | None
    threshold: float | None = None
    min_area: int = 0
    background_label: int = IGNORE_INDEX

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise UserError(f"threshold={self.threshold:g} is out of range: it must be above 0 and below 1.")
        if not isinstance(self.min_area, Integral) or self.min_area < 0:
            raise UserError(f"min_area={self.min_area} is invalid: it must be a whole number of pixels, 0 or more.")

    @classmethod
    def from_spec(cls, spec: ModelSpec, threshold: float | None = None, min_area: int | None = None) -> Self:
        """Return the decoder for the classes of ``spec``. Raise ``UserError`` if an argument is out of range."""
        background_index = find_background_index(spec.names) if spec.positive_class is None else 1 - spec.positive_class
        background_label = IGNORE_INDEX if background_index is None else background_index
        return cls(spec.positive_class, threshold, min_area or 0, background_label)

    def __call__(self, probabilities: Tensor) -> Tensor:
        """Apply ``threshold`` to probabilities ``[C, H, W]``, and return ``uint8`` labels ``[H, W]``."""
        if self.threshold is None:
            return argmax_labels(probabilities)
        if self.positive_class is None:
            is_uncertain = probabilities.amax(dim=0) < self.threshold
            return argmax_labels(probabilities).masked_fill_(is_uncertain, IGNORE_INDEX)
        is_positive = probabilities[self.positive_class] >= self.threshold
        return torch.where(is_positive, self.positive_class, 1 - self.positive_class).to(torch.uint8)

    def postprocess(self, labels: np.ndarray, nodata_mask: np.ndarray | None = None) -> np.ndarray:
        """Mark the no-data pixels of a whole image's ``labels``, then apply ``min_area``. Both act in place."""
        mask_nodata(labels, nodata_mask)
        for components, statistics in self._iter_components(labels):
            is_small = statistics[:, cv2.CC_STAT_AREA] < self.min_area
            self._remove_components(labels, components, is_small)
        return labels

    def postprocess_strips(self, strips: Iterable[tuple[int, np.ndarray]]) -> Iterator[tuple[int, np.ndarray]]:
        """Apply ``min_area`` to an image that arrives in horizontal strips, with the same result as ``postprocess``.

        Each strip is the index of its first row, and an array ``[planes, h, W]`` whose first plane holds the labels.
        The rows of a small component that may continue in the next strip are buffered, so the yielded strips can
        have other boundaries. Fewer than ``min_area`` rows are buffered.
        """
        if self.min_area <= 1:
            yield from strips
            return
        # After the first yield, the buffer starts with the last yielded row, in which every component is large enough.
        buffer = None
        yielded_row_count = 0
        for _, planes in strips:
            buffer = planes if buffer is None else np.concatenate([buffer, planes], axis=1)
            start = min(yielded_row_count, 1)
            stop = self._filter_strip(buffer[0], has_context_row=start > 0, is_last=False)
            if stop > start:
                yield yielded_row_count, buffer[:, start:stop]
                yielded_row_count += stop - start
                buffer = buffer[:, stop - 1 :].copy()
        start = min(yielded_row_count, 1)
        if buffer is not None and buffer.shape[1] > start:
            self._filter_strip(buffer[0], has_context_row=start > 0, is_last=True)
            yield yielded_row_count, buffer[:, start:]

    def _filter_strip(self, labels: np.ndarray, has_context_row: bool, is_last: bool) -> int:
        """Remove the small components that are complete, and return the number of leading rows that are final."""
        final_row_count = len(labels)
        for components, statistics in self._iter_components(labels):
            is_small = statistics[:, cv2.CC_STAT_AREA] < self.min_area
            is_small[0] = False
            if has_context_row:
                is_small[components[0]] = False
            if not is_last:
                incomplete_ids = components[-1][is_small[components[-1]]]
                final_row_count = int(statistics[incomplete_ids, cv2.CC_STAT_TOP].min(initial=final_row_count))
                is_small[incomplete_ids] = False
            self._remove_components(labels, components, is_small)
        return final_row_count

    def _iter_components(self, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield OpenCV's component IDs and statistics for each class that ``min_area`` applies to."""
        if self.min_area <= 1:
            return
        for label in np.flatnonzero(count_pixel_values(labels)):
            if label not in (self.background_label, IGNORE_INDEX):
                _, components, statistics, _ = cv2.connectedComponentsWithStats((labels == label).view(np.uint8))
                yield components, statistics

    def _remove_components(self, labels: np.ndarray, components: np.ndarray, is_removed: np.ndarray) -> None:
        is_removed[0] = False  # OpenCV gives the ID 0 to the pixels of all other classes.
        if is_removed.any():
            labels[is_removed[components]] = self.background_label


def mask_nodata(labels: np.ndarray, nodata_mask: np.ndarray | None) -> np.ndarray:
    """Set ``labels`` to ``IGNORE_INDEX`` where ``nodata_mask`` is true, in place, and return them."""
    if nodata_mask is not None:
        labels[nodata_mask] = IGNORE_INDEX
    return labels
