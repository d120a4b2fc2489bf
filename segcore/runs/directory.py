"""The base class of run and sweep directories."""

import re
import secrets
import time
from dataclasses import dataclass
from typing import Any, ClassVar

from segcore.errors import UserError
from segcore.runs.lease import LEASE_FILENAME
from segcore.storage import StoragePath, check_format_version

MAX_NAME_PREFIX_LENGTH = 60


def generate_unique_name(prefix: str) -> str:
    """Return a directory name made of ``prefix``, the current time and a random suffix."""
    prefix = re.sub(r"[^A-Za-z0-9]+", "-", prefix).strip("-")[-MAX_NAME_PREFIX_LENGTH:]
    return f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


@dataclass(frozen=True)
class VersionedDirectory:
    """A directory that is identified by the file ``<kind>.json``, which includes a format version."""

    directory: StoragePath
    kind: ClassVar[str]

    def __str__(self) -> str:
        return str(self.directory)

    @property
    def _info_path(self) -> StoragePath:
        return self.directory / f"{self.kind}.json"

    def exists(self) -> bool:
        return self._info_path.is_file()

    def check_no_foreign_files(self) -> None:
        """Raise ``UserError`` if the directory has no ``<kind>.json``, but has visible files other than a lease."""
        if self.exists():
            return
        for entry in self.directory.walk():
            if entry.path != LEASE_FILENAME and not entry.path.startswith("."):
                raise UserError(f"{self} contains unrelated files, such as {entry.path}. Choose another name.")

    def _read_info_json(self, newest_format: int) -> dict[str, Any]:
        if not self.exists():
            kind = self.kind
            raise UserError(f"{self} is not a {kind}: it has no {kind}.json. A {kind}'s path is <storage>/<name>.")
        record = self._info_path.read_json()
        check_format_version(self.directory, record.get("format"), newest_format)
        return record
