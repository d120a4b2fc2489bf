"""The interface that local paths and S3 paths share."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from segcore.errors import Failure, UserError


class Entry(NamedTuple):
    """A file in a directory listing."""

    path: str  # The path relative to the listed directory.
    size: int  # The size in bytes.
    version_tag: str  # It changes whenever the content does.


class StoragePath(ABC):
    """The path of a file or a directory. ``stat`` and ``read`` raise ``FileNotFoundError`` for a missing file."""

    @abstractmethod
    def __truediv__(self, relative_path: str) -> StoragePath: ...

    @property
    @abstractmethod
    def parent(self) -> StoragePath: ...

    @abstractmethod
    def stat(self) -> Entry: ...

    @abstractmethod
    def read(self, start: int = 0, length: int | None = None) -> bytes:
        """Return ``length`` bytes from the offset ``start``. By default, return the whole file."""

    @abstractmethod
    def write(self, content: bytes) -> None:
        """Create or replace the file atomically, and create any missing parent directories."""

    @abstractmethod
    def delete(self) -> None:
        """Delete the file if it exists."""

    @abstractmethod
    def walk(self) -> Iterator[Entry]:
        """Yield every file under this directory, recursively. A missing directory yields nothing."""

    @abstractmethod
    def list_directories(self) -> list[str]:
        """Return the names of the immediate subdirectories."""

    @property
    def name(self) -> str:
        return Path(str(self)).name

    def is_file(self) -> bool:
        try:
            self.stat()
        except FileNotFoundError:
            return False
        return True

    def read_json(self) -> Any:
        try:
            return json.loads(self.read())
        except ValueError as error:
            raise Failure(f"{self} is damaged: {error}") from error

    def write_json(self, value: Any) -> None:
        self.write(json.dumps(value, indent=1, allow_nan=False).encode())


StoragePathLike = str | os.PathLike[str] | StoragePath


def count_common_directories(paths: Iterable[PurePath]) -> int:
    """Return the number of leading directories that all of the file ``paths`` share."""
    count = 0
    for names in zip(*(path.parts[:-1] for path in paths), strict=False):
        if len(set(names)) > 1:
            break
        count += 1
    return count


def check_format_version(path: StoragePath, version: Any, max_version: int) -> None:
    """Raise ``UserError`` unless ``version``, which was read from ``path``, is between 1 and ``max_version``."""
    if version not in range(1, max_version + 1):
        raise UserError(
            f"{path} has format {version}, but this version of segcore reads formats up to {max_version}. "
            "Upgrade segcore."
        )
