"""Computes the per-shard metadata that older manifests lack, once per machine."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import pyarrow.parquet as pq

from segcore.data.manifest import Shard
from segcore.data.shards import open_shard
from segcore.errors import UserError
from segcore.render.terminal import show_progress
from segcore.runtime.environment import get_cache_directory
from segcore.runtime.threads import map_in_threads
from segcore.storage import LocalPath, StoragePath


def load_or_compute(
    directory: StoragePath, shard: Shard, cache_name: str, compute: Callable[[pq.ParquetFile], str]
) -> str:
    """Return ``compute`` of a shard in ``directory``. The result is stored in the cache subdirectory ``cache_name``."""
    cache_file = LocalPath(get_cache_directory() / cache_name / shard.sha256)
    if cache_file.is_file():
        return cache_file.read().decode()
    result = compute(open_shard(shard.fetch(directory)))
    with suppress(UserError):  # The cache is not writable.
        cache_file.write(result.encode())
    return result


def map_shards[T](function: Callable[[Shard], T], shards: Sequence[Shard], description: str) -> list[T]:
    """Call ``function`` on each shard in a thread pool, and show a progress bar with ``description``."""
    results = []
    with show_progress(description, len(shards)) as update_progress:
        for result in map_in_threads(partial(function, shard) for shard in shards):
            results.append(result)
            update_progress(len(results))
    return results
