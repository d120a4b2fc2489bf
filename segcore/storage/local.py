"""Paths on a local file system."""

from __future__ import annotations

import errno
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from segcore.errors import Failure, UserError
from segcore.storage.base import Entry, StoragePath

# A file has this suffix while it is being written. A killed process can leave such a file behind.
TEMPORARY_SUFFIX = ".segcore-tmp"
# These write errors come from the disk. Any other, such as a missing permission, is a user error.
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


@dataclass(frozen=True)
class LocalPath(StoragePath):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, relative_path: str) -> LocalPath:
        return LocalPath(self.path / relative_path)

    @property
    def parent(self) -> LocalPath:
        return LocalPath(self.path.parent)

    def stat(self) -> Entry:
        if not self.path.is_file():
            raise FileNotFoundError(str(self))
        return _make_entry(self.name, self.path.stat())

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(length)

    def write(self, content: bytes) -> None:
        temporary_path = self.path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(self.path)
        except OSError as error:
            with suppress(OSError):
                temporary_path.unlink()
            error_type = Failure if error.errno in _DISK_ERRNOS else UserError
            raise error_type(f"Cannot write {self}: {error.strerror}.") from error

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)

    def list_directories(self) -> list[str]:
        for _, subdirectories, _ in os.walk(self.path):
            return subdirectories
        return []

    def walk(self) -> Iterator[Entry]:
        # Symlinks are followed because datasets are often assembled from them.
        for directory, subdirectories, filenames in os.walk(self.path, followlinks=True):
            # A symlink to one of its ancestors would make the walk infinite.
            resolved = Path(directory).resolve()
            subdirectories[:] = [
                name for name in subdirectories if not resolved.is_relative_to((resolved / name).resolve())
            ]
            prefix = "".join(f"{part}/" for part in Path(directory).relative_to(self.path).parts)
            for filename in filenames:
                path = os.path.join(directory, filename)
                try:
                    status = os.stat(path)
                except FileNotFoundError:
                    if os.path.islink(path):  # A broken symlink is listed so that its reader can report it.
                        yield Entry(prefix + filename, 0, "")
                    continue
                yield _make_entry(prefix + filename, status)


def _make_entry(relative_path: str, status: os.stat_result) -> Entry:
    # Copy tools and editors can preserve a file's size and mtime, but they cannot set its ctime.
    version_tag = f"{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"
    return Entry(relative_path, status.st_size, version_tag)


def remove_temporary_files(directory: StoragePath, min_age_seconds: float = 0) -> None:
    """Delete the temporary files that interrupted writes left under ``directory``. S3 has no such files.

    If other processes may be writing to ``directory``, pass ``min_age_seconds`` to keep their files.
    """
    if not isinstance(directory, LocalPath):
        return
    for path in directory.path.rglob(f".*{TEMPORARY_SUFFIX}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime >= min_age_seconds:
                path.unlink()
