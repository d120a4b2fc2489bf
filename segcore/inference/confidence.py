"""Summarizes the class probabilities of an image, and stores the summary in its mask file for resumed calls."""

import io
import json
import re
from typing import NamedTuple

import numpy as np
import torch
from PIL import PngImagePlugin
from torch import Tensor

DECIMAL_COUNT = 4
_MAX_BLOCK_VALUES = 1 << 24  # This bounds the temporary tensors for a large image.
_KEYWORD = b"segcore confidence\0"
_RECORD_PATTERN = re.compile(re.escape(_KEYWORD) + rb"(\[[^\0]*?\]\])")
_PNG_END_CHUNK_BYTES = 12


class ImageConfidence(NamedTuple):
    """Statistics of the probabilities, which do not depend on ``threshold`` or ``min_area``.

    Attributes:
        confidence: For each class that is the most probable one somewhere, its mean probability over those pixels,
            averaged over these classes. A small uncertain object thus counts as much as the background.
        max_probabilities: The highest probability of each class at any pixel.
    """

    confidence: float
    max_probabilities: list[float]


class ConfidenceAccumulator:
    """Computes the ``ImageConfidence`` of an image from its regions, on their device. It is a ``ScoreObserver``.

    Args:
        nodata_mask: Marks the pixels that a call excludes, at the resolution of the probabilities.
    """

    def __init__(self, nodata_mask: np.ndarray | None = None) -> None:
        self._nodata_mask = nodata_mask
        self._region_statistics: list[Tensor] = []

    def __call__(self, probabilities: Tensor, top: int, left: int) -> None:
        self.update(probabilities, None if self._nodata_mask is None else self._nodata_mask[top:, left:])

    def update(self, probabilities: Tensor, nodata_mask: np.ndarray | None = None) -> None:
        """Add a region ``[C, h, w]``. ``nodata_mask`` starts at the region's first pixel, and may extend past it."""
        class_count, height, width = probabilities.shape
        row_count = max(_MAX_BLOCK_VALUES // (class_count * width), 1)
        for top in range(0, height, row_count):
            block = probabilities[:, top : top + row_count].flatten(1)
            if nodata_mask is not None:
                is_valid = ~nodata_mask[top : min(top + row_count, height), :width]
                block = block[:, torch.from_numpy(is_valid.ravel()).to(block.device)]
            if block.numel():
                self._region_statistics.append(_compute_statistics(block))

    def compute(self) -> ImageConfidence | None:
        """Return the statistics of all regions, or None if the image has only no-data pixels."""
        if not self._region_statistics:
            return None
        pixel_counts, probability_sums, maxima = torch.stack(self._region_statistics, dim=1).cpu().double().numpy()
        class_pixel_counts = pixel_counts.sum(axis=0)
        is_predicted = class_pixel_counts > 0
        confidence = np.mean(probability_sums.sum(axis=0)[is_predicted] / class_pixel_counts[is_predicted])
        return ImageConfidence(float(confidence.round(DECIMAL_COUNT)), maxima.max(axis=0).round(DECIMAL_COUNT).tolist())


def _compute_statistics(probabilities: Tensor) -> Tensor:
    """Reduce ``[C, pixels]`` to ``[3, C]``: each class's count and sum where it is most probable, and its maximum."""
    # This is several times faster on a CPU than an argmax. A pixel with a tie counts for each of the tied classes.
    is_top = torch.eq(probabilities, probabilities.amax(dim=0), out=torch.empty_like(probabilities))
    pixel_counts = is_top.sum(dim=1)
    probability_sums = is_top.mul_(probabilities).sum(dim=1)
    return torch.stack([pixel_counts, probability_sums, probabilities.amax(dim=1)])


def embed_confidence(mask_content: bytes, confidence: ImageConfidence | None) -> bytes:
    """Return a PNG with ``confidence`` in a text chunk, or a TIFF with it in trailing bytes, which readers ignore."""
    if confidence is None:
        return mask_content
    record = _KEYWORD + json.dumps(confidence).encode()
    if not mask_content.startswith(b"\x89PNG"):
        return mask_content + record
    chunk = io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"tEXt", record)
    return mask_content[:-_PNG_END_CHUNK_BYTES] + chunk.getvalue() + mask_content[-_PNG_END_CHUNK_BYTES:]


def read_confidence(mask_content: bytes) -> ImageConfidence | None:
    """Return what ``embed_confidence`` stored, or None, as for a mask of release 0.4.0 or earlier."""
    match = _RECORD_PATTERN.search(mask_content)
    return ImageConfidence(*json.loads(match[1])) if match else None
