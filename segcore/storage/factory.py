"""Creates the ``StoragePath`` subclass that matches a path string."""

import os
from pathlib import Path

from segcore.errors import UserError
from segcore.storage.base import StoragePath, StoragePathLike
from segcore.storage.local import LocalPath
from segcore.storage.s3 import S3Path


def parse_storage_path(path: StoragePathLike) -> StoragePath:
    """Return an ``S3Path`` for ``s3://bucket/key``, and an absolute ``LocalPath`` for a local path.

    Raises:
        UserError: If ``path`` has any other URL scheme.
    """
    if isinstance(path, StoragePath):
        return path
    text = os.fspath(path)
    if text.startswith("s3://"):
        bucket, _, key = text.removeprefix("s3://").partition("/")
        return S3Path(bucket, key.strip("/"))
    if "://" in text:
        raise UserError(f"{text} is neither a local path nor an s3:// address.")
    return LocalPath(Path(os.path.abspath(os.path.expanduser(text))))
