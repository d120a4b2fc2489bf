"""Lists and reads the files of a source uniformly, whether they are in a directory, on S3 or in archives."""

import hashlib
import io
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from filelock import FileLock

from segcore.data.cache import eviction
from segcore.data.io.images import IMAGE_SUFFIXES
from segcore.data.io.tiff import Opener
from segcore.errors import ImageDecodeError, UserError
from segcore.runtime.environment import get_cache_directory
from segcore.storage import Entry, LocalPath, StoragePath, count_common_directories

MAX_FILE_BYTES = 2 << 30
_MIN_STREAMED_CHECKSUM_BYTES = 64 << 20
_READ_BUFFER_BYTES = 1 << 20
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_HIDDEN_PREFIXES = (".", "__MACOSX")


class RangedFile(io.RawIOBase):
    """A seekable file object for a ``StoragePath`` of ``size`` bytes, which fetches only the ranges that are read."""

    def __init__(self, path: StoragePath, size: int) -> None:
        self._path = path
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        content = self._path.read(self._position, length) if length > 0 else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _open_stream(path: StoragePath, size: int) -> BinaryIO:
    if isinstance(path, LocalPath):
        return path.path.open("rb")
    return io.BufferedReader(RangedFile(path, size), _READ_BUFFER_BYTES)


@dataclass(frozen=True, slots=True)
class Archive:
    """A zip file, which is read in place, or a tar file, which is extracted into the cache on first use."""

    path: StoragePath
    entry: Entry

    @property
    def is_zip(self) -> bool:
        return self.path.name.lower().endswith(".zip")

    @property
    def extraction_directory(self) -> Path:
        digest = hashlib.sha256(os.fsencode(f"{self.path} {self.entry.version_tag}")).hexdigest()
        return get_cache_directory() / "unpacked" / digest[:24]

    def open(self) -> BinaryIO:
        return _open_stream(self.path, self.entry.size)

    def open_member(self, member: str) -> Any:
        if self.is_zip:
            return _open_zip(self).open(member)
        return (_ensure_tar_extracted(self) / member).path.open("rb")

    def read_member(self, member: str) -> bytes:
        with self.open_member(member) as file:
            return file.read()

    def iter_entries(self) -> Iterator[Entry]:
        try:
            if not self.is_zip:
                yield from _ensure_tar_extracted(self).walk()
                return
            for member in _open_zip(self).infolist():
                if not member.is_dir():
                    self.check_member_path(member.filename)
                    yield Entry(member.filename, member.file_size, str(member.CRC))
        except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error) as error:
            raise UserError(f"Cannot read the archive {self.path}: {error}") from error

    def has_only_top_level_names(self, names: tuple[str, ...]) -> bool:
        """Return whether ``names`` are exactly the visible files and directories at the root of the archive."""
        return _list_top_level_names(self) == set(names)

    def check_member_path(self, member: str) -> None:
        """Raise ``UserError`` if extracting ``member`` would write outside the extraction directory."""
        path = PurePosixPath(member.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise UserError(f"The archive {self.path} has a member that points outside it: {member}")


@lru_cache(maxsize=16)
def _open_zip(archive: Archive) -> zipfile.ZipFile:
    return zipfile.ZipFile(archive.open())


@lru_cache(maxsize=16)
def _list_top_level_names(archive: Archive) -> set[str]:
    return {file.path.parts[0] for file in list_visible_files(archive)}


def _ensure_tar_extracted(archive: Archive) -> LocalPath:
    """Extract a tar file once per machine, because it has no random access, and return the directory of its files."""
    files_directory = archive.extraction_directory / "files"
    if files_directory.exists():
        return LocalPath(files_directory)
    eviction.ensure_cache_directory("unpacked")
    with FileLock(f"{archive.extraction_directory}.lock"):
        eviction.lock_cache_directory(archive.extraction_directory)
        if not files_directory.exists():
            # The name is fixed, so the next attempt removes a directory that a killed process left behind.
            temporary_directory = archive.extraction_directory / "part"
            shutil.rmtree(temporary_directory, ignore_errors=True)
            temporary_directory.mkdir()
            try:
                _extract_tar(archive, temporary_directory)
                temporary_directory.rename(files_directory)
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)
    return LocalPath(files_directory)


def _extract_tar(archive: Archive, directory: Path) -> None:
    """Extract the regular files and the hard links of ``archive`` into ``directory``."""
    with archive.open() as file, tarfile.open(fileobj=file, mode="r|*") as tar:
        for member in tar:
            archive.check_member_path(member.name)
            if member.size > min(MAX_FILE_BYTES, shutil.disk_usage(directory).free):
                raise UserError(f"{member.name} in {archive.path} is larger than 2 GB or than the free disk space.")
            if member.isfile() or member.islnk():
                tar.extract(member, directory, filter="data")


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A reference to one file of a source. It is small and picklable, so any process can read the file.

    Attributes:
        container: The directory or the archive that holds the file.
        entry: The file's entry in the listing of ``container``.
        prefix: The name of the file's source and a slash, if there are several sources.
    """

    container: StoragePath | Archive
    entry: Entry
    prefix: str = ""

    def __str__(self) -> str:
        return (self.prefix + self.entry.path).replace("\\", "/")

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(str(self))

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.entry.path)[1].lower()

    @property
    def is_image(self) -> bool:
        return self.suffix in IMAGE_SUFFIXES

    @property
    def opener(self) -> Opener:
        """The argument with which ``open_tiff`` opens this file."""
        return self.container.path / self.entry.path if isinstance(self.container, LocalPath) else self.open

    def open(self) -> BinaryIO:
        """Return a stream, for a file that is too large to read into memory."""
        if isinstance(self.container, Archive):
            return self.container.open_member(self.entry.path)
        return _open_stream(self.container / self.entry.path, self.entry.size)

    def read(self) -> bytes:
        """Return the content. Raise ``ImageDecodeError`` if the file is unreadable or exceeds ``MAX_FILE_BYTES``."""
        if self.entry.size > MAX_FILE_BYTES:
            raise ImageDecodeError("the file exceeds the limit of 2 GB")
        try:
            if isinstance(self.container, Archive):
                return self.container.read_member(self.entry.path)
            return (self.container / self.entry.path).read()
        except (OSError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise ImageDecodeError(f"cannot be read ({error})") from error

    def compute_checksum(self) -> str:
        """Return a hash of the content. For an unreadable file, return "": the error is reported when it is decoded."""
        try:
            if self.entry.size < _MIN_STREAMED_CHECKSUM_BYTES:
                digest = hashlib.sha256(self.read())
            else:
                with self.open() as file:
                    digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
        except (ImageDecodeError, OSError, zipfile.BadZipFile, zlib.error):
            return ""
        return digest.hexdigest()[:32]


def list_visible_files(container: StoragePath | Archive) -> list[SourceFile]:
    """Return the files of a directory or an archive, sorted by path, without hidden files and macOS metadata."""
    entries = container.iter_entries() if isinstance(container, Archive) else container.walk()
    files = (SourceFile(container, entry) for entry in sorted(entries))
    return [file for file in files if not any(part.startswith(_HIDDEN_PREFIXES) for part in str(file).split("/"))]


def list_source_files(sources: Sequence[StoragePath]) -> list[SourceFile]:
    """Return the files of ``sources``, each of which is a directory or an archive.

    In a directory without images, each archive is replaced by its members.

    Raises:
        UserError: If a source is missing or empty, or is a file other than an archive.
    """
    files_by_source: dict[StoragePath, list[SourceFile]] = {}
    for source in sources:
        if source.is_file():
            if not _is_archive_name(source.name):
                raise UserError(f"{source} is neither a directory nor a zip or tar archive.")
            files_by_source[source] = list_visible_files(Archive(source, source.stat()))
            continue
        files = list_visible_files(source)
        if not files:
            raise UserError(f"{source} does not exist or is empty.")
        files_by_source[source] = files
        if not any(file.is_image for file in files):
            for archive_file in [file for file in files if _is_archive_name(file.entry.path)]:
                archive = Archive(source / archive_file.entry.path, archive_file.entry)
                files_by_source[archive.path] = list_visible_files(archive)
                files.remove(archive_file)
    _add_source_prefixes(files_by_source)
    return [file for files in files_by_source.values() for file in files]


def _add_source_prefixes(files_by_source: dict[StoragePath, list[SourceFile]]) -> None:
    """If several sources have images, prefix their files with the source's name, in place.

    The name may be the only indication of a file's split, or of whether it is an image or a mask.
    """
    source_paths = {
        source: PurePosixPath(str(source))
        for source, files in files_by_source.items()
        if any(file.is_image for file in files)
    }
    if len(source_paths) < 2:
        return
    common_depth = count_common_directories(source_paths.values())
    for source, path in source_paths.items():
        prefix = _remove_archive_suffix("/".join(path.parts[common_depth:])) + "/"
        files = files_by_source[source]
        # Most archives already have a top-level directory with their name.
        if not all(file.entry.path.startswith(prefix) for file in files):
            files_by_source[source] = [replace(file, prefix=prefix) for file in files]


def _is_archive_name(name: str) -> bool:
    return name.lower().endswith(_ARCHIVE_SUFFIXES)


def _remove_archive_suffix(name: str) -> str:
    for suffix in _ARCHIVE_SUFFIXES:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)]
    return name


def remove_extracted_archives(files: Sequence[SourceFile]) -> None:
    for container in {file.container for file in files}:
        if isinstance(container, Archive):
            shutil.rmtree(container.extraction_directory, ignore_errors=True)
