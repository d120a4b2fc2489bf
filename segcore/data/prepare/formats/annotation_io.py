"""Reads the JSON, YAML, XML and text files of a source, and resolves the image paths that they contain."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any

from segcore.data.io.files import SourceFile
from segcore.data.io.images import IMAGE_SUFFIXES
from segcore.data.io.text import decode_text
from segcore.data.io.yaml_text import parse_yaml
from segcore.data.prepare.masks.rasterization import ShapeAnnotation
from segcore.data.prepare.source import Source
from segcore.errors import ImageDecodeError, UserError

MAX_ANNOTATION_BYTES = 1_500_000_000
MARKER_SEARCH_BYTES = 1 << 20
MAX_SEARCHED_FILE_COUNT = 200
YAML_SUFFIXES = (".yaml", ".yml")
SEGMENTATION_EXPORT_HINT = "Export the labels for instance segmentation."
BOXES_ONLY_MESSAGE = f"has boxes and no outlines, which is not enough to segment. {SEGMENTATION_EXPORT_HINT}"


def read_bytes(file: SourceFile) -> bytes:
    if file.entry.size > MAX_ANNOTATION_BYTES:
        raise UserError(
            f"{file} exceeds the limit of {MAX_ANNOTATION_BYTES / 1e9:g} GB for an annotation file. Export it in parts."
        )
    try:
        return file.read()
    except ImageDecodeError as error:
        raise UserError(f"{file}: {error}") from error


def read_text(file: SourceFile) -> str:
    return decode_text(read_bytes(file), str(file))


def read_yaml(file: SourceFile) -> Any:
    return parse_yaml(read_text(file), str(file))


def read_json(file: SourceFile, object_hook: Callable[[dict], Any] | None = None) -> Any:
    try:
        return json.loads(read_text(file), object_hook=object_hook)
    except RecursionError as error:
        raise UserError(f"{file} is nested too deeply to be an annotation file.") from error
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error


def contains_any_marker(file: SourceFile, *markers: bytes) -> bool:
    """Return whether the first or last megabyte has any of ``markers``. This avoids parsing files of other formats."""
    content = _read_head_and_tail(file)
    return any(marker in content for marker in markers)


def _read_head_and_tail(file: SourceFile) -> bytes:
    try:
        with file.open() as stream:
            content = stream.read(MARKER_SEARCH_BYTES)
            stream.seek(max(file.entry.size - MARKER_SEARCH_BYTES, len(content)))
            return content + stream.read()
    except OSError:
        return b""


def find_annotation_files(files: Sequence[SourceFile], suffix: str, *markers: bytes) -> list[SourceFile]:
    """Return, sorted by path, those of the largest files with ``suffix`` that contain any of ``markers``."""
    candidates = sorted((file for file in files if file.suffix == suffix), key=lambda file: -file.entry.size)
    return sorted(
        (file for file in candidates[:MAX_SEARCHED_FILE_COUNT] if contains_any_marker(file, *markers)), key=str
    )


def find_json_files(files: Sequence[SourceFile], is_match: Callable[[bytes], bool]) -> list[SourceFile]:
    """Return, sorted by path, all JSON files whose first and last megabyte satisfy ``is_match``.

    There can be a file for each image, so all are searched, but only if one of the largest matches.
    """
    candidates = sorted((file for file in files if file.suffix == ".json"), key=lambda file: -file.entry.size)
    if not any(is_match(_read_head_and_tail(file)) for file in candidates[:MAX_SEARCHED_FILE_COUNT]):
        return []
    return sorted((file for file in candidates if is_match(_read_head_and_tail(file))), key=str)


def list_shape_labels(source: Source) -> list[str]:
    """Return the distinct labels of the shapes in ``source``, in order of first occurrence."""
    annotations = (pair.mask for pair in source.pairs if isinstance(pair.mask, ShapeAnnotation))
    return list(dict.fromkeys(shape.label for annotation in annotations for shape in annotation.shapes))


class FileIndex:
    """Resolves the paths in an annotation file. Only indexed files are returned, so no path can leave the source."""

    def __init__(self, files: Iterable[SourceFile]) -> None:
        self._by_path: dict[str, SourceFile] = {}
        self._by_stem = defaultdict(list)
        self._by_extensionless_path = defaultdict(list)
        for file in files:
            self._by_path[str(file)] = file
            extensionless_path = _strip_image_extension(str(file))
            self._by_stem[extensionless_path.rpartition("/")[2]].append(file)
            self._by_extensionless_path[extensionless_path].append(file)

    @classmethod
    def from_images(cls, files: Iterable[SourceFile]) -> "FileIndex":
        return cls(file for file in files if file.is_image)

    def find_siblings(self, annotation_file: SourceFile) -> list[SourceFile]:
        """Return the files whose path differs from that of ``annotation_file`` only in the extension."""
        return self._by_extensionless_path.get(posixpath.splitext(str(annotation_file))[0], [])

    def find_exact(self, path: str, annotation_file: SourceFile) -> SourceFile | None:
        """Return the file at ``path``, which is relative to the directory of ``annotation_file``."""
        directory = posixpath.dirname(str(annotation_file))
        return self._by_path.get(posixpath.normpath(posixpath.join(directory, _normalize_separators(path))))

    def find_candidates(self, path: str) -> list[SourceFile]:
        """Return the files that share the most trailing components with ``path``, which may lack its extension."""
        path = _normalize_separators(path)
        extensionless_path = _strip_image_extension(path)
        *directories, stem = extensionless_path.split("/")
        files = self._by_extensionless_path.get(extensionless_path) if directories else None
        files = files or self._by_stem.get(stem, [])
        suffix = posixpath.splitext(path)[1].lower()
        files = [file for file in files if file.suffix == suffix] or files
        return _filter_by_max_score(
            files, lambda file: _count_common_prefix(file.path.parts[-2::-1], directories[::-1])
        )

    def find_nearest(self, path: str, annotation_file: SourceFile) -> list[SourceFile]:
        """Return the exact match, or the candidates that are nearest to ``annotation_file``.

        A tie goes to a directory that the file's name contains, as ``train2017`` in ``instances_train2017.json``.
        """
        if file := self.find_exact(path, annotation_file):
            return [file]
        origin = annotation_file.path
        files = self.find_candidates(path)
        files = _filter_by_max_score(files, lambda file: _count_common_prefix(file.path.parts, origin.parts))
        return _filter_by_max_score(files, lambda file: sum(name in origin.stem for name in file.path.parts[:-1]))


def format_lookup_error(matches: Sequence[SourceFile], path: str) -> str:
    """Describe why ``path`` did not resolve to exactly one file."""
    name = PurePosixPath(_normalize_separators(path))
    return f"{name} could be {matches[0]} or {matches[1]}" if matches else f"{name} is not in the source"


def _normalize_separators(path: str) -> str:
    return path.strip().replace("\\", "/")


def _strip_image_extension(path: str) -> str:
    stem, extension = posixpath.splitext(path)
    return stem if extension.lower() in IMAGE_SUFFIXES else path


def _filter_by_max_score(files: list[SourceFile], get_score: Callable[[SourceFile], int]) -> list[SourceFile]:
    if len(files) < 2:
        return files
    scores = list(map(get_score, files))
    max_score = max(scores)
    return [file for file, score in zip(files, scores, strict=True) if score == max_score]


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    return len(posixpath.commonprefix([tuple(first), tuple(second)]))
