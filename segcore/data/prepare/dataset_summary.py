"""Logs the summary of a newly prepared data set."""

import logging
from collections.abc import Mapping

from segcore.data.manifest import Manifest, Split

logger = logging.getLogger(__name__)

MAX_LISTED_CLASSES = 100


def format_held_out_note(splits: Mapping[str, Split]) -> str | None:
    """Return the manifest note that describes a drawn val split, or None if ``splits`` has no val split."""
    if "val" not in splits:
        return None
    val_count = splits["val"].images
    total_count = val_count + (splits["train"].images if "train" in splits else 0)
    summary = f"There is no val split, so {val_count:,} of {total_count:,} images are held out"
    groups = {group for shard in splits["val"].shards for group in shard.groups if group}
    if groups:
        return f"{summary}, in {len(groups):,} whole groups."
    return (
        f"{summary}, chosen by a hash of their pixels. "
        "To keep each video, scene or patient on one side, pass --group-by."
    )


def log_dataset_summary(manifest: Manifest, should_log_splits: bool = True) -> None:
    """Log the image counts, classes, notes and split faults of ``manifest``.

    Args:
        manifest: The manifest that was just written.
        should_log_splits: If False, the split faults are omitted, and so is any mention of a drawn val split.
    """
    if manifest.held_out and not should_log_splits:
        counts = f"{sum(split.images for split in manifest.splits.values()):,}"
        omitted_note = format_held_out_note(manifest.splits)
    else:
        counts = ", ".join(f"{split.images:,} {name}" for name, split in manifest.splits.items())
        omitted_note = None
    class_names = ", ".join(manifest.names[:MAX_LISTED_CLASSES])
    logger.info(f"Prepared {counts} images ({manifest.layout}) with {len(manifest.classes)} classes: {class_names}.")
    for note in manifest.notes:
        if note != omitted_note:
            logger.info(note)
    if should_log_splits:
        for faults in manifest.split_faults.values():
            for fault in faults:
                logger.warning(fault)
