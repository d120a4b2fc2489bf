"""Random access to the samples of a prepared dataset."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

from segcore.data.cache.shard_cache import ShardCache, ShardCacheKey
from segcore.data.manifest import Manifest
from segcore.data.resize_spec import NO_RESIZE, ResizeSpec
from segcore.data.shards import Sample
from segcore.data.subsampling import sample_evenly
from segcore.storage import StoragePath


class Dataset:
    """A prepared dataset, which is read through the shard cache. A shard is fetched when it is first needed.

    Args:
        directory: The directory that holds the manifest and the shards.
        manifest: The manifest of ``directory``, or a fold or a subset of it.
        cache_gb: The size limit of the cache. See ``eviction.get_cache_limit_bytes`` for the default.
        resize_spec: The resizing of the train split. The other splits are scored at their original size.
    """

    def __init__(
        self,
        directory: StoragePath,
        manifest: Manifest,
        cache_gb: float | None = None,
        resize_spec: ResizeSpec = NO_RESIZE,
    ) -> None:
        self.directory = directory
        self.manifest = manifest
        is_already_resized = resize_spec == ResizeSpec(manifest.resize)
        self._train_resize_spec = NO_RESIZE if is_already_resized else resize_spec
        keys = [key for split in manifest.splits for key in self._get_cache_keys(split)]
        self._cache = ShardCache(directory, manifest.scaler, keys, cache_gb)

    @property
    def free_cache_bytes(self) -> float:
        """The part of the cache limit that this dataset's shards do not need."""
        return self._cache.free_bytes

    def reserve_cache_space(self, size: int, keep: set[Path]) -> None:
        """Free ``size`` bytes of the cache for a derived file, without evicting ``keep`` or this dataset's shards."""
        self._cache.reserve_space(size, keep)

    def get_split(self, name: str) -> "SplitDataset":
        return SplitDataset(self._cache, self._get_cache_keys(name), self.manifest.get_sample_order(name))

    def _get_cache_keys(self, split: str) -> list[ShardCacheKey]:
        resize_spec = self._train_resize_spec if split == "train" else NO_RESIZE
        return [ShardCacheKey(shard.file, resize_spec, shard) for shard in self.manifest.get_split(split).shards]


class SplitDataset:
    """A map-style dataset of one split. Sample ``i`` is row ``rows[i]`` of the split's concatenated shards."""

    def __init__(self, cache: ShardCache, cache_keys: list[ShardCacheKey], rows: Sequence[int]) -> None:
        self._cache = cache
        self._cache_keys = cache_keys
        self._rows = rows
        self._shard_offsets = list(accumulate((key.shard.rows for key in cache_keys), initial=0))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        row = self._rows[index]
        shard_index = bisect_right(self._shard_offsets, row) - 1
        return self._cache.read_sample(self._cache_keys[shard_index], row - self._shard_offsets[shard_index])

    def get_readers(self) -> list[Callable[[], Sample]]:
        """Return one function for each sample that reads it, for use with ``map_in_threads``."""
        return [partial(self.__getitem__, index) for index in range(len(self))]

    def sample_indices(self, count: int) -> list[int]:
        """Return up to ``count`` evenly spaced indices."""
        return sample_evenly(range(len(self)), count)
