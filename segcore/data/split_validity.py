"""Finds the faults of a split that make its scores misleading. Every command that reports a score reports these too."""

from collections.abc import Mapping, Sequence

import numpy as np

from segcore.data.manifest import Manifest
from segcore.data.sample_statistics import SampleStatistics, load_statistics
from segcore.errors import format_count
from segcore.storage import StoragePath

MIN_IMAGE_COUNT = 5
MAX_LISTED_CLASSES = 8

IndicesBySplit = Mapping[str, Sequence[int] | np.ndarray]


def find_split_faults(
    directory: StoragePath,
    manifest: Manifest,
    split: str = "val",
    indices: IndicesBySplit | None = None,
    check_train: bool = True,
) -> list[str]:
    """Return one message for each fault: absent classes, near-duplicates of training images, or too few images.

    Args:
        directory: The directory of the prepared dataset.
        manifest: The manifest of ``directory``, or a fold or a subset of it.
        split: The name of the scored split.
        indices: The indices of the scored samples in each split. By default, all of ``split`` is scored. If this is
            given, ``split`` is only the name that the messages use.
        check_train: Whether the model was trained on the train split of this dataset.
    """
    indices = indices or {split: range(manifest.get_split(split).images)}
    if check_train and _has_stored_faults(manifest, split, indices):
        return list(manifest.split_faults[split])

    parts = [load_statistics(directory, manifest, name).select(list(rows)) for name, rows in indices.items()]
    scored = SampleStatistics.concatenate([part.serialize() for part in parts])
    subject = f"The {split} split" if split in manifest.splits else "The scored data"
    faults = []

    expected_labels = set(range(len(manifest.classes)))
    if check_train:
        # A class that is in no split affects no score. In cross-validation, these counts cover all folds.
        expected_labels = set(np.flatnonzero(manifest.class_pixel_counts).tolist())
    if absent_labels := expected_labels - _get_labels(scored):
        names = _format_classes(manifest, absent_labels)
        faults.append(f"{subject} has no pixel of {names}, so its scores do not show whether the model detects it.")

    if check_train and "train" in manifest.splits and "train" not in indices:
        train = load_statistics(directory, manifest, "train")
        if untrained_labels := _get_labels(scored) - _get_labels(train):
            names = _format_classes(manifest, untrained_labels)
            faults.append(f"The train split has no pixel of {names}, which {split} has. It cannot be learned.")
        if duplicate_count := _count_near_duplicates(scored, train):
            faults.append(
                f"{duplicate_count:,} of {format_count(len(scored), f'{split} image')} look like copies of training "
                "images, possibly flipped, recompressed or re-exposed. That inflates the scores."
            )

    if len(scored) < MIN_IMAGE_COUNT:
        image_count = format_count(len(scored), "image")
        faults.append(f"{subject} has only {image_count}, which is too few for a reliable score.")
    return faults


def _has_stored_faults(manifest: Manifest, split: str, indices: IndicesBySplit) -> bool:
    """Return whether ``prepare`` stored the faults of exactly these samples: all of ``split``, against all of train."""
    if split not in manifest.split_faults or list(indices) != [split]:
        return False
    if any(other_split.selected_rows is not None for other_split in manifest.splits.values()):
        return False
    return np.array_equal(indices[split], np.arange(manifest.get_split(split).images))


def _get_labels(statistics: SampleStatistics) -> set[int]:
    return set(statistics.records["label"].tolist())


def _count_near_duplicates(scored: SampleStatistics, train: SampleStatistics) -> int:
    """Return the number of samples in ``scored`` that have a near-duplicate in ``train``."""
    ids = SampleStatistics.concatenate([train.serialize(), scored.serialize()]).find_near_duplicates()
    return int(np.isin(ids[len(train) :], ids[: len(train)]).sum())


def _format_classes(manifest: Manifest, labels: set[int]) -> str:
    names = [manifest.names[label] for label in sorted(labels)]
    text = ", ".join(names[:MAX_LISTED_CLASSES])
    if len(names) > MAX_LISTED_CLASSES:
        text += f" and {len(names) - MAX_LISTED_CLASSES} more"
    return text
