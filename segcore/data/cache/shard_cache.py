"""Caches shards on the local disk. Each shard is fetched and verified once per machine, and shared by all processes.

As many shards as fit the size limit are stored decoded, and are memory-mapped. The next ones are stored as Parquet and
decoded on every read. Shards that do not fit at all are streamed from storage, one sample at a time.
"""

import errno
import hashlib
import logging
import math
import resource
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from segcore.data.bands import IntensityScaler
from segcore.data.cache import eviction
from segcore.data.cache.decoded_shard import DECODED_SUFFIX, DecodedShard, write_decoded_shard
from segcore.data.io.files import RangedFile
from segcore.data.manifest import Shard
from segcore.data.resize_spec import ResizeSpec
from segcore.data.shards import Sample, open_shard, read_row
from segcore.errors import ImageDecodeError, UserError
from segcore.runtime.environment import get_cache_directory
from segcore.storage import LocalPath, StoragePath

logger = logging.getLogger(__name__)

EVICTION_BATCH_BYTES = 500_000_000
_CORRUPTION_ERRORS = (OSError, ValueError, LookupError, ImageDecodeError, pa.ArrowException)

RowReader = Callable[[int], Sample]


@dataclass(frozen=True)
class ShardCacheKey:
    """A shard and the size at which it is read. In cross-validation, train and val can read a shard at two sizes."""

    file: str
    resize_spec: ResizeSpec
    shard: Shard = field(compare=False)


class ShardCache:
    """Reads scaled and resized samples from the shards ``keys`` in ``dataset_directory``. It is thread-safe."""

    def __init__(
        self,
        dataset_directory: StoragePath,
        scaler: IntensityScaler,
        keys: Iterable[ShardCacheKey],
        cache_gb: float | None,
    ) -> None:
        self._dataset_directory = dataset_directory
        self._scaler = scaler
        self._cache_directory = get_cache_directory() / "shards"
        try:
            eviction.ensure_cache_directory("shards")
        except UserError as error:
            logger.warning(f"{error} The data is read directly from storage instead.")
            self._limit_bytes = 0.0
        else:
            self._limit_bytes = eviction.get_cache_limit_bytes(cache_gb)
        unique_keys = list(dict.fromkeys(keys))
        self._paths, self.free_bytes = self._plan_paths(unique_keys)
        self._reserved_bytes = 0.0  # This much space has been freed by eviction and is still unused.
        self._readers: dict[ShardCacheKey, RowReader] = {}
        self._locks = {key: threading.Lock() for key in unique_keys}
        _raise_open_file_limit()

    def read_sample(self, key: ShardCacheKey, row: int) -> Sample:
        """Return one row of a shard. Raise ``DatasetReadError`` if the shard in storage cannot be read."""
        try:
            return self._get_reader(key)(row)
        except _CORRUPTION_ERRORS:
            # The cached copy may be corrupt, or another process may have evicted it.
            self._discard_shard(key)
        try:
            return self._get_reader(key)(row)
        except _CORRUPTION_ERRORS as error:
            raise key.shard.make_read_error(self._dataset_directory, error) from error

    def reserve_space(self, size: int, keep: Collection[Path] = ()) -> None:
        """Free ``size`` bytes without evicting ``keep`` or this cache's shards.

        Eviction scans the whole cache, so each scan frees enough space for many files.
        """
        if size > self._reserved_bytes:
            batch_bytes = min(EVICTION_BATCH_BYTES, self._limit_bytes / 10)
            self._reserved_bytes = max(size, batch_bytes)
            eviction.evict_to_fit(int(self._reserved_bytes), self._limit_bytes, {*keep, *self._paths.values()})
        self._reserved_bytes -= size

    def _plan_paths(self, keys: list[ShardCacheKey]) -> tuple[dict[ShardCacheKey, Path], float]:
        """Return the cache file of each shard that fits, and the number of bytes that remain below the limit."""
        remaining_bytes = self._limit_bytes
        directory = self._dataset_directory
        if isinstance(directory, LocalPath) and directory.path.is_relative_to(get_cache_directory()):
            remaining_bytes -= sum(key.shard.size for key in keys)  # The dataset itself counts toward the limit.
        paths = {}
        for key in keys:
            remaining_bytes -= key.shard.size
            if remaining_bytes >= 0:
                paths[key] = self._cache_directory / f"{key.shard.sha256}.parquet"
        for key in keys:
            remaining_bytes -= max(self._compute_decoded_bytes(key) - key.shard.size, 0)
            if remaining_bytes >= 0:
                paths[key] = self._cache_directory / self._get_decoded_filename(key)
        return paths, max(remaining_bytes, 0)

    def _get_decoded_filename(self, key: ShardCacheKey) -> str:
        """Return a file name that includes every parameter on which the decoded pixels depend."""
        parts: list[object] = [key.shard.sha256, self._scaler.white_level or 255]
        if self._scaler.bands:
            parts.append(hashlib.sha256(self._scaler.bands.bounds.data).hexdigest()[:8])
        if key.resize_spec:
            parts += key.resize_spec.resize or [key.resize_spec.shrink]
        return "-".join(map(str, parts)) + DECODED_SUFFIX

    def _compute_decoded_bytes(self, key: ShardCacheKey) -> int:
        if key.resize_spec.resize:
            pixel_count = key.shard.rows * math.prod(key.resize_spec.resize)
        else:
            pixel_count = key.shard.pixel_count // key.resize_spec.shrink**2
        bytes_per_pixel = self._scaler.band_count * self._scaler.dtype.itemsize + 1  # The label takes one byte.
        return pixel_count * bytes_per_pixel

    def _decode_row(self, key: ShardCacheKey, parquet: pq.ParquetFile, row: int) -> Sample:
        name, pixels, mask = read_row(parquet, row)
        image = self._scaler(pixels)
        if key.resize_spec:
            from segcore.data.resizing import resize_pair  # This imports PyTorch, which `inspect` does not need.

            image, mask = resize_pair(image, mask, key.resize_spec.get_output_size(mask.shape))
        return Sample(name, image, mask)

    def _get_reader(self, key: ShardCacheKey) -> RowReader:
        with self._locks[key]:
            if key not in self._readers:
                self._readers[key] = self._open_reader(key)
            return self._readers[key]

    def _open_reader(self, key: ShardCacheKey) -> RowReader:
        path = self._paths.get(key)
        if path is None or not self._ensure_cached(key, path):
            return self._create_parquet_reader(key, self._dataset_directory / key.file)
        if path.suffix == DECODED_SUFFIX:
            return DecodedShard(path, self._scaler.band_count, self._scaler.dtype).read_sample
        return self._create_parquet_reader(key, LocalPath(path))

    def _create_parquet_reader(self, key: ShardCacheKey, file: StoragePath) -> RowReader:
        metadata = pq.read_metadata(RangedFile(file, key.shard.size))

        def read_sample(row: int) -> Sample:
            # All columns of the row are fetched with one request, in this thread and not in one of Arrow's.
            row_group = metadata.row_group(row)
            last_column = row_group.column(metadata.num_columns - 1)
            start = row_group.column(0).data_page_offset
            end = last_column.data_page_offset + last_column.total_compressed_size
            sparse_file = np.zeros(key.shard.size, np.uint8)  # Pages that are never written take no memory.
            sparse_file[start:end] = np.frombuffer(file.read(start, end - start), np.uint8)
            source = pa.BufferReader(sparse_file.data)
            parquet = pq.ParquetFile(source, metadata=metadata, page_checksum_verification=True)
            return self._decode_row(key, parquet, row)

        return read_sample

    def _ensure_cached(self, key: ShardCacheKey, path: Path) -> bool:
        """Fetch the shard into ``path`` unless it is already there. Return False if the disk is full."""
        try:
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    self._fetch_shard(key, path)
                path.touch()  # Eviction uses the mtime as the time of last use.
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            logger.info(f"The cache disk is full, so {key.file} is streamed.")
            return False
        return True

    def _fetch_shard(self, key: ShardCacheKey, path: Path) -> None:
        content = key.shard.fetch(self._dataset_directory)
        should_decode = path.suffix == DECODED_SUFFIX
        self.reserve_space(self._compute_decoded_bytes(key) if should_decode else key.shard.size)
        # The name is fixed, so the next attempt overwrites a file that a killed process left behind.
        temporary_path = path.with_name(f"{path.name}.part")
        try:
            if should_decode:
                parquet = open_shard(content)
                samples = (self._decode_row(key, parquet, row) for row in range(key.shard.rows))
                write_decoded_shard(temporary_path, samples)
            else:
                temporary_path.write_bytes(content)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def _discard_shard(self, key: ShardCacheKey) -> None:
        with self._locks[key]:
            self._readers.pop(key, None)
            path = self._paths.get(key)
            if path and path.exists():
                logger.info(f"The cached copy of {key.file} is damaged; fetching it again.")
                path.unlink(missing_ok=True)


def _raise_open_file_limit() -> None:
    """Raise the soft limit, which is usually 1,024, because every memory-mapped shard keeps a file open."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
