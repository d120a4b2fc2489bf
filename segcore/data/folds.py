"""Selects subsets of a prepared dataset, for cross-validation and for ``train_images``. The test split is unchanged."""

import hashlib
from collections import Counter, defaultdict

import numpy as np

from segcore.data.manifest import IMAGE_DIGEST_LENGTH, Manifest, Split
from segcore.data.sample_statistics import load_shard_statistics
from segcore.data.split_repair import SplitUnits, assign_folds
from segcore.errors import UserError
from segcore.storage import StoragePath


def select_fold(
    directory: StoragePath, manifest: Manifest, fold_count: int, fold: int, stratify: bool = True
) -> Manifest:
    """Pool train and val, and return a manifest in which one fold is val and the other folds are train.

    The images of a group are always in the same fold, as are the duplicates of an image.

    Args:
        directory: The directory of the prepared dataset.
        manifest: The manifest of ``directory``.
        fold_count: The number of folds.
        fold: The index of the val fold.
        stratify: Whether to spread each class over the folds, and to treat near-duplicates as duplicates.

    Raises:
        UserError: If the dataset cannot be divided into ``fold_count`` folds.
    """
    if manifest.resize or not manifest.is_content_ordered:
        reason = "with --resize" if manifest.resize else "by a version before 0.3.0"
        raise UserError(
            f"This data was prepared {reason}, so it cannot be divided into folds. "
            "Prepare it again into a new directory."
        )
    pool = _merge_splits([split for name, split in manifest.splits.items() if name != "test"])
    keys = [key for shard in pool.shards for key in shard.sample_keys]
    groups = pool.groups_by_row

    rows_by_unit: dict[str, list[int]] = defaultdict(list)
    for row, (key, group) in enumerate(zip(keys, groups, strict=True)):
        rows_by_unit[group or key[:IMAGE_DIGEST_LENGTH]].append(row)
    if len(rows_by_unit) < fold_count:
        noun = "groups" if any(groups) else "images"
        raise UserError(f"folds={fold_count} needs as many {noun}, but the data has {len(rows_by_unit)}.")

    if stratify:
        val_rows = _assign_stratified_folds(directory, pool, keys, fold_count)[fold]
    else:
        val_rows = _assign_folds_by_size(rows_by_unit, fold_count)[fold]
    train_rows = set(range(len(keys))) - set(val_rows)
    splits = manifest.splits | {"train": pool.select_rows(train_rows), "val": pool.select_rows(val_rows)}
    return manifest.model_copy(update={"splits": splits, "duplicates": []})


def _merge_splits(splits: list[Split]) -> Split:
    sizes: Counter[str] = Counter()
    for split in splits:
        sizes.update(split.sizes)
    return Split(
        shards=[shard for split in splits for shard in split.shards],
        pixels=np.sum([split.pixels for split in splits], axis=0).tolist(),
        pixels_where_present=np.sum([split.pixels_where_present for split in splits], axis=0).tolist(),
        ignored=sum(split.ignored for split in splits),
        sizes=dict(sizes),
    )


def _assign_folds_by_size(rows_by_unit: dict[str, list[int]], fold_count: int) -> list[list[int]]:
    """Return the rows of each fold. Each unit, from the largest to the smallest, is added to the smallest fold."""

    def get_sort_key(unit: str) -> tuple[int, bytes]:
        return -len(rows_by_unit[unit]), hashlib.sha256(unit.encode()).digest()

    folds: list[list[int]] = [[] for _ in range(fold_count)]
    for unit in sorted(rows_by_unit, key=get_sort_key):
        min(folds, key=len).extend(rows_by_unit[unit])
    return folds


def _assign_stratified_folds(directory: StoragePath, pool: Split, keys: list[str], fold_count: int) -> list[list[int]]:
    """Return the rows of each fold. ``keys`` holds the sample key of each row of ``pool``."""
    order = np.argsort(keys, kind="stable")  # The order of content hashes does not depend on file names.
    statistics = load_shard_statistics(directory, pool.shards).select(order)
    digests = [keys[row][:IMAGE_DIGEST_LENGTH] for row in order]
    groups = pool.groups_by_row
    units = SplitUnits(statistics, (digests, [groups[row] for row in order]), len(pool.pixels))
    if len(units.sizes) < fold_count:
        raise UserError(
            f"folds={fold_count} needs as many distinct images, but all except {len(units.sizes)} are duplicates."
        )
    fold_indices = assign_folds(units, fold_count)
    return [order[fold_indices == fold].tolist() for fold in range(fold_count)]


def limit_train_images(manifest: Manifest, image_count: int) -> Manifest:
    """Return a manifest with at most ``image_count`` training images.

    The images are taken in the order of their hashes, so a larger subset contains every smaller one.
    """
    train = manifest.get_split("train")
    if image_count >= train.images:
        return manifest
    if not manifest.is_content_ordered:
        raise UserError(
            "This data was prepared by a version before 0.3.0, so train_images cannot be set. "
            "Prepare it again into a new directory."
        )
    subset = train.select_rows(manifest.get_sample_order("train")[:image_count])
    return manifest.model_copy(update={"splits": manifest.splits | {"train": subset}})
