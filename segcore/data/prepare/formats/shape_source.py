"""Collects the annotations of a format in which one file can label many images."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from segcore.data.io.files import SourceFile
from segcore.data.prepare.discovery import path_tokens
from segcore.data.prepare.formats import annotation_io
from segcore.data.prepare.inputs import ImageFile
from segcore.data.prepare.masks.rasterization import ShapeAnnotation
from segcore.data.prepare.options import PrepareOptionError
from segcore.data.prepare.source import SamplePair, Source
from segcore.errors import UserError, format_count
from segcore.labels import IGNORE_NAME, ClassRow, Color

# The errors that parsed JSON with an unexpected structure causes.
STRUCTURE_ERRORS = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)


@contextmanager
def translate_structure_errors(file: SourceFile, format_name: str) -> Iterator[None]:
    try:
        yield
    except STRUCTURE_ERRORS as error:
        raise UserError(f"{file} is not valid {format_name} ({error!r}).") from error


class ShapeSourceBuilder:
    """Builds a ``Source`` in which each image has one annotation.

    Attributes:
        source: The incomplete result, to which a reader adds its problems, notes and handled files.
        skipped_type_counts: By type, the number of shapes that are not read because they have no area.
    """

    def __init__(self, layout: str) -> None:
        self.source = Source(layout)
        self.skipped_type_counts: Counter[str] = Counter()
        self._annotations_by_image: dict[SourceFile, tuple[SourceFile, ShapeAnnotation]] = {}

    def add_annotation(self, file: SourceFile, image: SourceFile, annotation: ShapeAnnotation) -> None:
        """Pair ``image`` with an annotation from ``file``. A second annotation of the image must be identical."""
        if image not in self._annotations_by_image:
            self._annotations_by_image[image] = (file, annotation)
            # A file such as `val.json` defines a split, but not one that is named after its image.
            split = None if file.path.stem == image.path.stem else path_tokens.parse_strict_split_name(file.path.stem)
            self.source.pairs.append(SamplePair(ImageFile(image), annotation, split))
            return
        first_file, first_annotation = self._annotations_by_image[image]
        if first_annotation.content_tag == annotation.content_tag:
            return
        if first_file != file:
            raise PrepareOptionError(
                f"{first_file} and {file} both label {image}. Merge them into one file, or select one in "
                f"`segcore prepare`, as with --masks {shlex.quote(str(first_file))}."
            )
        self.source.problems.append(f"{first_annotation} and {annotation} are different labels for {image}")

    def build_source(self, colors: Mapping[str, Color] | None = None) -> Source | None:
        """Return the source with its classes sorted by name, or None if no file was in the format."""
        source = self.source
        if not source.handled_files:
            return None
        names = sorted(set(annotation_io.list_shape_labels(source)) - {IGNORE_NAME})
        source.annotation_classes = [ClassRow(name, (colors or {}).get(name)) for name in names]
        counts = ", ".join(f"{count:,} {name}" for name, count in sorted(self.skipped_type_counts.items()))
        if not names and not source.problems:
            files = sorted(source.handled_files, key=str)
            raise UserError(
                f"Found no shape with an area and a class in {format_count(len(files), 'label file')}, such as "
                f"{files[0]}." + (f" These types are not read: {counts}. Convert them to polygons." if counts else "")
            )
        if counts:
            source.notes.append(f"Left out the annotations of types that are not read: {counts}.")
        return source
