"""The common representation that the reader of every layout returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from segcore.data.io.files import SourceFile
from segcore.data.prepare.inputs import ImageFile, ImageInput, MaskFile, NamedAnnotation
from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.options import PrepareOptionError
from segcore.errors import UserError, format_list
from segcore.labels import ClassRow

MAX_LISTED_PROBLEMS = 200


@dataclass(frozen=True, slots=True)
class SamplePair:
    """The image and the labels of one sample, neither of which is loaded yet."""

    image: ImageInput
    mask: MaskFile | NamedAnnotation
    split: str | None = None  # None until a split is assigned.
    group: str | None = None  # All samples of a group belong to the same split.

    @staticmethod
    def from_files(image: SourceFile, mask: SourceFile, split: str | None = None) -> "SamplePair":
        return SamplePair(ImageFile(image), MaskFile(mask), split)

    @property
    def file(self) -> SourceFile:
        """The first image file, whose path identifies the sample."""
        return self.image.files[0]

    @property
    def files(self) -> tuple[SourceFile, ...]:
        """All files of the image and the labels."""
        return *self.image.files, *self.mask.files


@dataclass
class Source:
    """The samples of a raw source, and the metadata that its layout provides.

    Attributes:
        layout: The name of the layout, as the manifest records it.
        pairs: The samples.
        layout_table: The class table of a layout that fixes the meaning of mask values, such as Cityscapes.
        custom_table: The class table from ``--classes``, or from a file in the source.
        annotation_classes: The classes of annotations that name them, such as polygons.
        unlabeled_images: The images without labels, which ``--unlabelled`` decides about.
        should_skip_unlabeled: Whether those are skipped by default, because the annotation tool writes no file for
            an image that was never opened.
        has_splits: Whether the layout defines the splits itself, so that file names and split lists are not used.
        handled_files: The files outside all pairs that were read, or that a note already mentions.
        problems: Errors in individual files. Any problem prevents the data set from being published.
        hint: Advice on the ``prepare`` option that resolves the problems.
        notes: Messages that are logged, and stored in the manifest.
    """

    layout: str
    pairs: list[SamplePair] = field(default_factory=list)
    layout_table: ClassTable | None = None
    custom_table: ClassTable | None = None
    annotation_classes: list[ClassRow] = field(default_factory=list)
    unlabeled_images: list[SourceFile] = field(default_factory=list)
    should_skip_unlabeled: bool = False
    has_splits: bool = False
    handled_files: set[SourceFile] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    hint: str = ""
    notes: list[str] = field(default_factory=list)

    def exclude_files(self, files: Iterable[SourceFile], description: str) -> None:
        """Record that ``files`` are not used. ``description`` is a plural phrase, such as "images without labels"."""
        files = list(files)
        if files:
            self.notes.append(f"Left out {len(files):,} {description}, such as {files[0]}.")
            self.handled_files.update(files)

    def build_problem_error(self, heading: str, problems: Sequence[str]) -> UserError:
        """Return an error that lists ``problems`` below ``heading``. With a hint, it is a ``PrepareOptionError``."""
        message = f"{heading}{format_list(problems, MAX_LISTED_PROBLEMS)}"
        return PrepareOptionError(f"{message}\n{self.hint}") if self.hint else UserError(message)
