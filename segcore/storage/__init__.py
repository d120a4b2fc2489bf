"""Paths on a local disk and on S3, behind one interface."""

from segcore.storage.base import Entry, StoragePath, StoragePathLike, check_format_version, count_common_directories
from segcore.storage.factory import parse_storage_path
from segcore.storage.local import TEMPORARY_SUFFIX, LocalPath, remove_temporary_files
from segcore.storage.s3 import S3Path, mark_s3_reachable

__all__ = [
    "TEMPORARY_SUFFIX",
    "Entry",
    "LocalPath",
    "S3Path",
    "StoragePath",
    "StoragePathLike",
    "check_format_version",
    "count_common_directories",
    "mark_s3_reachable",
    "parse_storage_path",
    "remove_temporary_files",
]
