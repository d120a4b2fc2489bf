"""Decides whether flipping an image would contradict its labels, from the class positions in all masks.

``records`` is always an array of ``mask_statistics.RECORD_DTYPE``, and ``names`` holds the class names.
"""

import math
import re
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from segcore.labels import is_background

MIN_CONSISTENCY = 0.95  # The order of two classes must hold in this fraction of the images.
MIN_OFFSET = 0.01  # A smaller offset between two centroids, as a fraction of the image side, is no evidence of order.
MIN_HEIGHT_OFFSET = 0.1  # A class's mean position must be this fraction of the image height from the center.
MIN_HEIGHT_CONSISTENCY = 0.9  # The class must also be on that side of the center in this fraction of the images.
MAX_AREA_RATIO = 3  # A flip cannot turn a class into one of a very different size.
SIGNIFICANCE_LEVEL = 0.01  # This is the family-wise error rate of all comparisons.
_LEFT_TOKENS = {"left", "l"}
_RIGHT_TOKENS = {"right", "r"}


def find_horizontal_asymmetry(records: np.ndarray, names: Sequence[str]) -> str | None:
    """Return the reason why a horizontal flip would turn one class into another, or None."""
    tokens_by_name = {name: _tokenize_name(name) for name in names}
    left_names = {tokens - _LEFT_TOKENS: name for name, tokens in tokens_by_name.items() if tokens & _LEFT_TOKENS}
    for name, tokens in tokens_by_name.items():
        other_tokens = tokens - _RIGHT_TOKENS
        if tokens & _RIGHT_TOKENS and other_tokens in left_names:
            return f"a flip would turn {left_names[other_tokens]} into {name}"
    if pair := _find_ordered_pair(records, names, "x"):
        return f"{pair[0]} is always left of {pair[1]}"
    return None


def find_vertical_asymmetry(records: np.ndarray, names: Sequence[str]) -> str | None:
    """Return the reason why the images have a fixed up direction, or None."""
    offset_by_name = {}
    labels = np.unique(records["label"]).tolist()
    for label in labels:
        offsets = records["y"][records["label"] == label].astype(float)
        mean_offset = offsets.mean()
        is_consistent = _is_consistent(offsets * np.sign(mean_offset), len(labels), MIN_HEIGHT_CONSISTENCY)
        if is_consistent and abs(mean_offset) > MIN_HEIGHT_OFFSET:
            offset_by_name[names[label]] = abs(mean_offset)
    if offset_by_name:
        name = max(offset_by_name, key=offset_by_name.__getitem__)
        return f"{name} has a consistent vertical position"
    if pair := _find_ordered_pair(records, names, "y"):
        return f"{pair[0]} is always above {pair[1]}"
    return None


def _tokenize_name(name: str) -> frozenset[str]:
    """Return the lowercase words and numbers of a class name, which may be in camel case."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return frozenset(re.findall(r"[a-z]+|\d+", spaced_name.lower()))


def _find_ordered_pair(records: np.ndarray, names: Sequence[str], axis: str) -> tuple[str, str] | None:
    """Return two classes of similar size, of which the first nearly always has the lower ``axis`` coordinate."""
    is_object = np.array([not is_background(name) and name != "class 0" for name in names])
    records = records[is_object[records["label"]]]
    labels = np.unique(records["label"]).tolist()
    records_by_label = {label: records[records["label"] == label] for label in labels}
    areas = {label: float(np.median(records_by_label[label]["area"])) for label in labels}
    pairs = [
        (first, second)
        for first, second in combinations(labels, 2)
        if 1 / MAX_AREA_RATIO <= areas[first] / areas[second] <= MAX_AREA_RATIO
    ]
    for first, second in pairs:
        offsets = _compute_offsets(records_by_label[first], records_by_label[second], axis)
        if offsets is None:
            continue
        if _is_consistent(offsets, len(pairs), MIN_CONSISTENCY):
            return names[first], names[second]
        if _is_consistent(-offsets, len(pairs), MIN_CONSISTENCY):
            return names[second], names[first]
    return None


def _compute_offsets(first: np.ndarray, second: np.ndarray, axis: str) -> np.ndarray | None:
    """Return the offsets along ``axis`` between the records of two classes, or None if they are unreliable."""
    shared_rows, first_indices, second_indices = np.intersect1d(
        first["row"], second["row"], assume_unique=True, return_indices=True
    )
    if not len(shared_rows):  # The classes never share an image, so each is compared with the image center.
        return np.concatenate([-first[axis], second[axis]]).astype(float)
    if 2 * len(shared_rows) < min(len(first), len(second)):  # A few shared images may be frames of one scene.
        return None
    return second[axis][second_indices].astype(float) - first[axis][first_indices]


def _is_consistent(offsets: np.ndarray, comparison_count: int, min_fraction: float) -> bool:
    """Return whether ``min_fraction`` of the offsets are positive, and a Bonferroni-corrected sign test agrees."""
    count = len(offsets)
    exception_count = int((offsets < MIN_OFFSET).sum())
    if exception_count > (1 - min_fraction) * count:
        return False
    # The binomial tail is at most its largest term times the number of terms.
    log_p_value = math.log(2 * (exception_count + 1) * math.comb(count, exception_count)) - count * math.log(2)
    return log_p_value < math.log(SIGNIFICANCE_LEVEL / comparison_count)
