"""Resolves the ``data`` setting to a prepared data set. Raw and built-in data is prepared into the cache once."""

import shlex
from collections.abc import Callable
from typing import NamedTuple

from filelock import FileLock

from segcore.config.schema import Config
from segcore.data.cache import eviction
from segcore.data.folds import limit_train_images, select_fold
from segcore.data.manifest import Manifest
from segcore.data.prepare.builder import READER_VERSION, DatasetBuilder
from segcore.data.prepare.builtin_datasets import BUILTIN_DATASETS, resolve_sources
from segcore.data.prepare.dataset_summary import log_dataset_summary
from segcore.data.prepare.discovery import class_tables
from segcore.data.prepare.hashing import hash_values
from segcore.data.prepare.options import PrepareOptionError, PrepareOptions
from segcore.data.shards import SHARD_SUFFIX
from segcore.errors import UserError
from segcore.storage import LocalPath, StoragePath, StoragePathLike, parse_storage_path

BUILTIN_CACHE_VERSION = 2  # Part of the cache key of built-in data sets.


class PreparedDataset(NamedTuple):
    """The directory of a prepared data set, and its manifest."""

    path: StoragePath
    manifest: Manifest

    def select_subset(self, config: Config) -> "PreparedDataset":
        """Return the data set with the ``folds``, ``fold`` and ``train_images`` of ``config`` applied."""
        manifest = self.manifest
        if config.folds:
            manifest = select_fold(self.path, manifest, config.folds, config.fold or 0, config.stratify_folds)
        if config.train_images:
            manifest = limit_train_images(manifest, config.train_images)
        return PreparedDataset(self.path, manifest)


def resolve_dataset(
    data: StoragePathLike,
    classes: str | None = None,
    cache_gb: float | None = None,
    should_log_splits: bool = True,
    drop_alpha: bool = False,
) -> PreparedDataset:
    """Return the prepared form of ``data``, and prepare it into the cache if necessary.

    Args:
        data: The path of prepared or raw data, or the name of a built-in data set.
        classes: The path or name of a class table. Only raw data accepts one.
        cache_gb: The size limit of the cache, or None for the default.
        should_log_splits: Whether to describe the splits after preparing. A caller that uses all images, whatever
            their split, passes False.
        drop_alpha: Whether to discard the alpha channel of raw images even if it holds a measurement.

    Raises:
        UserError: If ``data`` cannot be prepared, is only partly prepared, or does not accept ``classes``.
    """
    if data in BUILTIN_DATASETS:
        if classes:
            raise UserError(f"data={data} has fixed classes, so classes={classes} cannot be set.")
        return _prepare_builtin_dataset(str(data), cache_gb)
    path = parse_storage_path(data)
    if manifest := Manifest.find(path):
        if classes:
            raise UserError(f"{data} is already prepared, so its classes are fixed. Prepare it again with --classes.")
        return PreparedDataset(path, manifest)
    if any(entry.path.endswith(SHARD_SUFFIX) for entry in (path / "shards").walk()):
        raise UserError(f"{data} is only partly prepared. Run the same `segcore prepare` again to finish it.")
    try:
        return _prepare_raw_dataset(path, PrepareOptions(classes, drop_alpha=drop_alpha), cache_gb, should_log_splits)
    except PrepareOptionError as error:
        command = shlex.join(["segcore", "prepare", str(data), "shards/"])
        raise UserError(f"{error}\nThose are options of `{command}`. Run it, and pass shards/ as the data.") from None


def get_reusable_class_table(table: str | None, data: str) -> str | None:
    """Return a run's stored class ``table`` if it still exists and ``data`` is raw data, and otherwise None."""
    if not table or data in BUILTIN_DATASETS or Manifest.find(parse_storage_path(data)):
        return None
    return table if table in class_tables.BUILTIN_TABLES or parse_storage_path(table).is_file() else None


def _prepare_builtin_dataset(name: str, cache_gb: float | None) -> PreparedDataset:
    def write_dataset(directory: StoragePath) -> Manifest:
        with resolve_sources([name]) as sources:
            return DatasetBuilder(sources, PrepareOptions()).write(directory)

    cache_key = f"{name}-{BUILTIN_DATASETS[name].version}-{BUILTIN_CACHE_VERSION}"
    return _load_or_prepare(cache_key, write_dataset, cache_gb, should_log_splits=True)


def _prepare_raw_dataset(
    source: StoragePath, options: PrepareOptions, cache_gb: float | None, should_log_splits: bool
) -> PreparedDataset:
    """Prepare ``source`` into the cache.

    The cache key depends on the content of every file. An index file therefore stores it together with a hash of
    the source's listing, and the files are read again only if that listing changes.
    """
    table = class_tables.load_class_table(options.classes)
    index_name = hash_values(str(source), table.rows if table else None, options.drop_alpha, READER_VERSION)
    index_path = LocalPath(eviction.ensure_cache_directory("sources")) / index_name
    listing_hash = hash_values([source.stat()] if source.is_file() else sorted(source.walk()))

    def write_dataset(directory: StoragePath) -> Manifest:
        return DatasetBuilder([source], options).write(directory)

    if index_path.is_file():
        index = index_path.read_json()
        if index["listing"] == listing_hash:
            return _load_or_prepare(index["key"], write_dataset, cache_gb, should_log_splits)
    builder = DatasetBuilder([source], options)
    dataset = _load_or_prepare(builder.cache_key, builder.write, cache_gb, should_log_splits)
    builder.remove_temporary_files()
    index_path.write_json({"listing": listing_hash, "key": builder.cache_key})
    return dataset


def _load_or_prepare(
    cache_key: str, write_dataset: Callable[[StoragePath], Manifest], cache_gb: float | None, should_log_splits: bool
) -> PreparedDataset:
    """Return the cached data set. If it is missing, one process writes it while any others wait for the lock."""
    directory = LocalPath(eviction.ensure_cache_directory("prepared") / cache_key)
    with FileLock(f"{directory}.lock"):
        eviction.lock_cache_directory(directory.path)
        manifest = Manifest.find(directory)
        if not manifest:
            manifest = write_dataset(directory)
            log_dataset_summary(manifest, should_log_splits)
            eviction.evict_to_fit(0, eviction.get_cache_limit_bytes(cache_gb))
    return PreparedDataset(directory, manifest)
