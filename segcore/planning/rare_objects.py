"""Recognizes datasets of rare objects on a background, such as surface defects or lesions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segcore.config.sections import AugmentSettings
from segcore.data.object_sampling import compute_rare_class_mask

MAX_COMMON_CLASS_COUNT = 2  # This allows a background and a part. In a scene with more, the rare classes are secondary.
# Objects are rare if they are below either fraction.
MAX_IMAGE_FRACTION = 0.5
MAX_PIXEL_FRACTION = 0.01


@dataclass(frozen=True)
class RareObjects:
    """The rare classes of a training split, taken together.

    Attributes:
        image_count: The number of images that contain one of them.
        total_image_count: The number of distinct images that have labeled pixels.
        pixel_fraction: Their fraction of the labeled pixels.
    """

    image_count: int
    total_image_count: int
    pixel_fraction: float


def find_rare_objects(records: np.ndarray, pixel_counts: Sequence[int]) -> RareObjects | None:
    """Return the statistics of the rare classes, or None if uniformly sampled crops would contain them often enough.

    Args:
        records: The ``mask_statistics.RECORD_DTYPE`` records of the training masks.
        pixel_counts: The number of training pixels of each class.
    """
    is_rare = compute_rare_class_mask(pixel_counts, AugmentSettings().rare_below)
    rare_records = records[is_rare[records["label"]]]
    if not len(rare_records) or (~is_rare).sum() > MAX_COMMON_CLASS_COUNT:
        return None
    objects = RareObjects(
        image_count=len(np.unique(rare_records["row"])),
        total_image_count=len(np.unique(records["row"])),
        pixel_fraction=float(rare_records["area"].sum() / records["area"].sum()),
    )
    image_fraction = objects.image_count / objects.total_image_count
    if image_fraction < MAX_IMAGE_FRACTION or objects.pixel_fraction < MAX_PIXEL_FRACTION:
        return objects
    return None
