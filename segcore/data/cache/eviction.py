"""Keeps the cache directory below its size limit by evicting the least recently used entries.

The limit covers shards, encoder features, raw data that was prepared on first use, and extracted archives.
"""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from segcore.errors import UserError
from segcore.runtime.environment import get_cache_directory
from segcore.storage import LocalPath

MAX_DISK_FRACTION = 0.8  # The cache never exceeds this fraction of its current size plus the free disk space.
_ENTRY_PATTERNS = ("shards/*.pixels", "shards/*.parquet", "features/*.npy", "prepared/*/", "unpacked/*/")

_lock_descriptors: dict[Path, int] = {}


class CacheEntry(NamedTuple):
    last_used_time: float
    size: int
    path: Path


def ensure_cache_directory(name: str) -> Path:
    """Create and return the subdirectory ``name`` of the cache. Raise ``UserError`` if it is not writable."""
    directory = get_cache_directory() / name
    try:
        directory.mkdir(parents=True, exist_ok=True)
        os.utime(directory)
        if not os.access(directory, os.W_OK):
            raise PermissionError(errno.EACCES, "Permission denied")
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache directory {directory}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a writable directory with free space."
        ) from error
    return directory


def measure_disk_usage(path: Path) -> int:
    """Return the size in bytes of a file, or of all files under a directory."""
    if path.is_dir():
        return sum(entry.size for entry in LocalPath(path).walk())
    return path.stat().st_size


def _iter_cache_entries() -> Iterator[CacheEntry]:
    for pattern in _ENTRY_PATTERNS:
        for path in get_cache_directory().glob(pattern):
            with suppress(FileNotFoundError):  # Another process has just evicted it.
                yield CacheEntry(path.stat().st_mtime, measure_disk_usage(path), path)


def get_cache_limit_bytes(cache_gb: float | None) -> float:
    """Return the size limit: ``cache_gb`` or else ``SEGCORE_CACHE_GB``, but at most what the disk allows."""
    if cache_gb is None and "SEGCORE_CACHE_GB" in os.environ:
        text = os.environ["SEGCORE_CACHE_GB"]
        if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", text):
            raise UserError(f"SEGCORE_CACHE_GB={text} must be a number of gigabytes without a unit, such as 50.")
        cache_gb = float(text)
    free_bytes = shutil.disk_usage(get_cache_directory()).free
    used_bytes = sum(entry.size for entry in _iter_cache_entries())
    disk_limit = MAX_DISK_FRACTION * (free_bytes + used_bytes)
    return disk_limit if cache_gb is None else min(disk_limit, cache_gb * 1e9)


def lock_cache_directory(directory: Path) -> None:
    """Create ``directory`` if needed, and protect it from eviction until this process exits."""
    directory.mkdir(exist_ok=True)
    directory.touch()
    descriptor = os.open(directory, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    if directory in _lock_descriptors:
        os.close(_lock_descriptors[directory])
    _lock_descriptors[directory] = descriptor


def evict_to_fit(size: int, limit: float, keep: Collection[Path] = ()) -> None:
    """Evict the least recently used entries, other than ``keep``, until ``size`` more bytes fit within ``limit``.

    A process that has memory-mapped an evicted file can continue to read it.
    """
    entries = sorted(_iter_cache_entries())
    excess_bytes = size + sum(entry.size for entry in entries) - limit
    for entry in entries:
        if excess_bytes > 0 and entry.path not in keep and _try_evict(entry.path):
            excess_bytes -= entry.size


def _try_evict(path: Path) -> bool:
    """Delete a cache entry, and return False if a process has locked it."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return True
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The manifest is deleted first, so that a partly deleted dataset does not appear to be complete.
        (path / "manifest.json").unlink(missing_ok=True)
        shutil.rmtree(path, ignore_errors=True)
        return True
    except OSError:
        return False
    finally:
        os.close(descriptor)
