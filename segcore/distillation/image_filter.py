"""Identifies the unlabeled images that a student must not train on."""

import logging
from typing import Literal

import numpy as np

from segcore.data import perceptual_hash
from segcore.data.image_hashing import get_image_ids, hash_pixels
from segcore.data.manifest import IMAGE_DIGEST_LENGTH
from segcore.data.resolve import PreparedDataset
from segcore.data.sample_statistics import load_statistics

logger = logging.getLogger(__name__)

# If a larger fraction of the training images matches a held-out image, the dataset shows one static scene.
MAX_MATCHING_TRAIN_FRACTION = 0.5


class ImageFilter:
    """Matches images against the splits of a labeled dataset, by their pixels and regardless of their names."""

    def __init__(self, dataset: PreparedDataset) -> None:
        held_out_splits = [split for split in dataset.manifest.splits if split != "train"]
        self._train_ids = set(get_image_ids(*dataset, "train").tolist())
        self._held_out_ids = set(np.concatenate([get_image_ids(*dataset, split) for split in held_out_splits]).tolist())
        self._held_out_hashes = np.concatenate([load_statistics(*dataset, split).hashes for split in held_out_splits])

        train_hashes = load_statistics(*dataset, "train").hashes
        matching_indices = np.unique(perceptual_hash.find_matches(train_hashes, self._held_out_hashes)[:, 0])
        self._is_static_scene = len(matching_indices) > MAX_MATCHING_TRAIN_FRACTION * len(train_hashes)
        if self._is_static_scene:
            logger.warning(
                "Most training images resemble a val or test image, as those of a fixed camera do. "
                "Only pixel-identical copies of val and test images can therefore be left out."
            )

    def find_exclusion_reason(self, pixels: np.ndarray) -> Literal["held_out", "already_labeled"] | None:
        """Return why the image must be left out, or None if it can be pseudo-labeled.

        ``held_out`` is for a val or test image, or a flipped, rotated, resized, recompressed or re-exposed copy of one.
        ``already_labeled`` is for a training image, whose true labels are used instead.
        """
        digest = bytes.fromhex(hash_pixels(pixels)[:IMAGE_DIGEST_LENGTH])
        image_id = int.from_bytes(digest, "little", signed=True)
        if image_id in self._held_out_ids:
            return "held_out"
        if image_id in self._train_ids:
            return "already_labeled"
        if self._is_static_scene:
            return None
        query = np.frombuffer(perceptual_hash.compute_hash(pixels), np.uint8)[None]
        return "held_out" if len(perceptual_hash.find_matches(query, self._held_out_hashes)) else None
