"""Draws a val split for a source that has none.

Each image or group gets a score in [0, 1) from a hash, and is held out if that is below the val fraction. The
split therefore does not depend on the order of the files, and is stable when files are added.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from segcore.data.manifest import IMAGE_DIGEST_LENGTH, ShardStatistics
from segcore.data.prepare.inputs import ImageInput
from segcore.data.prepare.options import PrepareOptionError
from segcore.data.prepare.source import SamplePair
from segcore.data.sample_statistics import SampleStatistics
from segcore.data.split_repair import SplitUnits, repair_val_split
from segcore.errors import UserError

DEFAULT_VAL_FRACTION = 0.2
MAX_VAL_GROUP_FACTOR = 1.75  # At most this times the val fraction of the groups is held out.


class SampleSummary(NamedTuple):
    """The properties of a converted sample that determine whether its split is valid."""

    split: str
    image_digest: str
    group: str | None
    statistics: ShardStatistics


def compute_split_score(key: str) -> float:
    """Hash an image digest or a group name to [0, 1). Changing the salt would change every drawn split."""
    digest = hashlib.sha256(f"val 0 {key}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:8]) / 2**64


def find_split_reassignments(
    samples: Sequence[SampleSummary], fixed_images: Container[str], val_fraction: float, class_count: int
) -> dict[str, str]:
    """Return the new split, by image key, of each image that must move for the split to be valid.

    Args:
        samples: The train and val samples.
        fixed_images: The keys of the images that must keep their split.
        val_fraction: The target fraction of the other images to hold out.
        class_count: The number of classes in the data set.
    """
    samples = sorted(
        samples, key=lambda sample: (compute_split_score(sample.group or sample.image_digest), sample.image_digest)
    )
    image_keys = [sample.image_digest[:IMAGE_DIGEST_LENGTH] for sample in samples]
    groups = [sample.group for sample in samples]
    statistics = SampleStatistics.concatenate([sample.statistics for sample in samples])
    units = SplitUnits(statistics, [image_keys, groups], class_count)
    was_val = np.array([sample.split == "val" for sample in samples])
    is_fixed = np.array([image_key in fixed_images for image_key in image_keys])
    is_val = repair_val_split(units, was_val, is_fixed, val_fraction)
    return {image_keys[index]: "val" if is_val[index] else "train" for index in np.flatnonzero(is_val != was_val)}


def split_by_group(
    pairs: Sequence[SamplePair], val_fraction: float, existing_splits: Mapping[str, str], require_both_splits: bool
) -> list[SamplePair]:
    """Return ``pairs`` with a split for each one that has a group.

    Args:
        pairs: The samples. If one already has a split, its whole group gets that split.
        val_fraction: The target fraction of the remaining groups to hold out.
        existing_splits: The split of each group in already prepared data, which takes precedence.
        require_both_splits: Whether train and val must each get at least one group.
    """
    split_by_name = {**_find_source_group_splits(pairs), **existing_splits}
    new_groups = {pair.group for pair in pairs if pair.group and pair.group not in split_by_name}
    scores = {group: compute_split_score(group) for group in new_groups}
    threshold = val_fraction
    if require_both_splits and new_groups and all(pair.group or pair.split for pair in pairs):
        if len(new_groups) == 1:
            raise UserError(f"All images are in one group, {new_groups.pop()}, so none can be held out.")
        threshold = _compute_group_threshold(scores.values(), val_fraction)
    split_by_name |= {group: "val" if score < threshold else "train" for group, score in scores.items()}
    return [replace(pair, split=split_by_name[pair.group]) if pair.group else pair for pair in pairs]


def _find_source_group_splits(pairs: Sequence[SamplePair]) -> dict[str, str]:
    """Return the split of each group that the source assigns, and reject a group that is in several splits."""
    examples_by_group: dict[str, dict[str, ImageInput]] = defaultdict(dict)
    for pair in pairs:
        if pair.group and pair.split:
            examples_by_group[pair.group].setdefault(pair.split, pair.image)
    for group, example_by_split in examples_by_group.items():
        if len(example_by_split) > 1:
            examples = " and ".join(f"{image} is in {split}" for split, image in example_by_split.items())
            raise PrepareOptionError(
                f"The group {group} spans several of the source's splits: {examples}. "
                "To draw new splits, pass --resplit."
            )
    return {group: next(iter(example_by_split)) for group, example_by_split in examples_by_group.items()}


def _compute_group_threshold(scores: Collection[float], val_fraction: float) -> float:
    """Return ``val_fraction``, clamped because with few groups, chance could hold out none or most of them."""
    sorted_scores = sorted(scores)
    max_val_count = min(max(int(MAX_VAL_GROUP_FACTOR * val_fraction * len(scores)), 1), len(scores) - 1)
    min_threshold = math.nextafter(sorted_scores[0], 1)
    return min(max(val_fraction, min_threshold), sorted_scores[max_val_count])
