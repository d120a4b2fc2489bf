"""The manifest of a prepared dataset. It is written last, so a dataset without one is incomplete and is never read.

The field names of these models are the keys of ``manifest.json``.
"""

from __future__ import annotations

import hashlib
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from pydantic import BaseModel, Field

from segcore.data.bands import BandRanges, IntensityScaler
from segcore.data.input_record import UNKNOWN_INPUT, InputRecord
from segcore.data.resize_spec import ResizeSpec
from segcore.errors import DatasetReadError, UserError
from segcore.labels import ClassInfo, ClassRow, find_positive_class
from segcore.storage import StoragePath, check_format_version

FORMAT = 2
PSEUDO_LABEL_FORMAT = 3  # Earlier releases must refuse a dataset with pseudo-labels, which they would ignore.
ORDER_VERSION = 3
MANIFEST_FILENAME = "manifest.json"
SPLITS = ("train", "val", "test")
IMAGE_DIGEST_LENGTH = 16  # A sample key starts with this many hex digits of its image's hash.
MIN_SCALED_STD = 0.02
TRUE_LABEL_FRACTION = 1 / 3  # In a dataset with pseudo-labels, true labels fill about this fraction of the samples.


class ShardStatistics(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    """The serialized ``SampleStatistics`` of a shard's rows."""

    classes: bytes
    hashes: bytes


class Shard(BaseModel):
    """One Parquet file of a split.

    Attributes:
        file: The path relative to the dataset directory.
        rows: The number of samples.
        size: The size of the file in bytes.
        decoded_size: The size in bytes as 8-bit RGB with labels, which is four bytes per pixel.
        sha256: The checksum of the file.
        contents: The space-separated key of each row: the hex digits of its image's hash, then those of its mask's
            hash. It is empty before 0.3.0.
        statistics: The statistics of each row. Up to 0.4.0 they are absent, and are computed on first use.
        groups: The group of each row. It is empty if the dataset has no groups.
    """

    file: str
    rows: int
    size: int
    decoded_size: int
    sha256: str
    contents: str = ""
    statistics: ShardStatistics | None = None
    groups: list[str | None] = []

    @property
    def pixel_count(self) -> int:
        return self.decoded_size // 4

    @property
    def sample_keys(self) -> list[str]:
        return self.contents.split()

    def fetch(self, directory: StoragePath) -> bytes:
        """Return the shard's file from ``directory``. Raise ``DatasetReadError`` if it is missing or corrupt."""
        try:
            content = (directory / self.file).read()
        except FileNotFoundError as error:
            raise self.make_read_error(directory, "it is missing") from error
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise self.make_read_error(directory, "its checksum does not match the manifest")
        return content

    def make_read_error(self, directory: StoragePath, reason: object) -> DatasetReadError:
        """Return an error that states whether the dataset in ``directory`` was removed, replaced or damaged."""
        manifest = Manifest.find(directory)
        if not manifest:
            return DatasetReadError(f"The prepared data at {directory} was removed while it was in use.")
        if all(self.sha256 != shard.sha256 for shard in manifest.shards):
            return DatasetReadError(
                f"The data at {directory} was replaced while it was in use. To resume, pass the original data as data=."
            )
        return DatasetReadError(
            f"The stored shard {directory / self.file} is damaged ({reason}). Prepare the data again with --overwrite."
        )


class Split(BaseModel):
    """The shards of one split, and their pixel counts.

    Attributes:
        shards: The shards, in row order.
        pixels: The number of pixels of each class.
        pixels_where_present: For each class, the number of labeled pixels in the images that contain it.
        ignored: The number of ignored pixels.
        sizes: The number of images of each size, keyed by ``"HEIGHTxWIDTH"``.
        selected_rows: The rows that a fold or ``train_images`` has selected, or None for all rows. It is not
            stored, and the counts above still cover all rows. ``Manifest.with_pseudo_labels`` repeats some rows.
    """

    shards: list[Shard]
    pixels: list[int]
    pixels_where_present: list[int]
    ignored: int
    sizes: dict[str, int]
    selected_rows: list[int] | None = Field(None, exclude=True)

    @property
    def images(self) -> int:
        """The number of images."""
        return sum(shard.rows for shard in self.shards) if self.selected_rows is None else len(self.selected_rows)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The height and width of each image, sorted by area."""
        shapes = []
        for size, count in self.sizes.items():
            height, width = map(int, size.split("x"))
            shapes += [(height, width)] * count
        return sorted(shapes, key=math.prod)

    @property
    def median_shorter_side(self) -> float:
        return statistics.median(map(min, self.shapes))

    @property
    def groups_by_row(self) -> list[str | None]:
        """The group of every row of the shards, or None for a row without one."""
        return [group for shard in self.shards for group in shard.groups or [None] * shard.rows]

    def select_rows(self, rows: Iterable[int]) -> Split:
        """Return a copy that has only the given ``rows`` of the shards."""
        subset = self.model_copy()
        subset.selected_rows = sorted(rows)
        return subset

    def count_input_pixels(self, resize_spec: ResizeSpec) -> int:
        """Return the total number of pixels after resizing. For a subset, this is estimated from all rows."""
        shapes = self.shapes
        pixel_count = sum(math.prod(resize_spec.get_output_size(shape)) for shape in shapes)
        return pixel_count * self.images // len(shapes)


class PseudoLabels(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    """Training images that a model has labeled. They are not in ``Manifest.splits``, so they are never scored.

    Attributes:
        split: The shards and their pixel counts.
        teacher: The path of the model.
        teacher_image_ids: The IDs of the images that the model was trained on, as little-endian ``int64`` values.
    """

    split: Split
    teacher: str
    teacher_image_ids: bytes


class Manifest(BaseModel, serialize_by_alias=True, validate_by_name=True):
    """The description of a prepared dataset, which ``segcore.prepare`` returns.

    Attributes:
        format: The version of the file format.
        fingerprint: A hash of the pixels, labels, splits and classes. Equal data has the same fingerprint everywhere.
        plan: A hash of the source files and the options, which shows whether preparing again would change anything.
        layout: A description of the source format.
        classes: The classes, in label order.
        mean: The mean of each band of the training images, as a fraction of the white level. Floating-point values
            are not scaled.
        std: The standard deviation of each band, in the same unit as ``mean``.
        white_level: The white level of 16-bit images, such as 4095, and otherwise None.
        resize: The height and width to which the train split was resized. The other splits keep their size.
        splits: The splits by name.
        duplicates: Each list names, as ``"split: name"``, the occurrences of an image that is in several splits.
        notes: The messages that ``prepare`` reported.
        order_version: With 1, the samples are in path order. With a higher version, they are in content hash order.
        held_out: Whether the source had no val split, so that one was drawn from train.
        bands: The range of each band. It is None for 8-bit RGB or grayscale images, and in format 1.
        val_share: The fraction of the images that is held out for val.
        group_by: The ``--group-by`` option of ``prepare``.
        table: The class table that the masks were decoded with, for images that are added later.
        input_record: The band names and the pixel size of the images.
        split_faults: The result of ``find_split_faults`` for each split other than train, as found by ``prepare``.
        pseudo_labels: The images that ``distill`` has added, if any.
    """

    format: int = FORMAT
    fingerprint: str
    plan: str
    layout: str
    classes: list[ClassInfo]
    mean: list[float]
    std: list[float]
    white_level: int | None
    resize: tuple[int, int] | None
    splits: dict[str, Split]
    duplicates: list[list[str]]
    notes: list[str]
    order_version: int = Field(1, alias="revision")
    held_out: bool = False
    bands: BandRanges | None = None
    val_share: float = 0.2
    group_by: str | None = None
    table: list[ClassRow] = []
    input_record: InputRecord = UNKNOWN_INPUT
    split_faults: dict[str, list[str]] = {}
    pseudo_labels: PseudoLabels | None = None

    @staticmethod
    def find(directory: StoragePath) -> Manifest | None:
        """Return the manifest in ``directory``, or None if it has no ``manifest.json`` that segcore wrote."""
        path = directory / MANIFEST_FILENAME
        if not path.is_file():
            return None
        document = path.read_json()
        if not isinstance(document, dict) or not {"format", "fingerprint"} <= document.keys():
            return None
        check_format_version(path, document["format"], PSEUDO_LABEL_FORMAT)
        return Manifest.model_validate(document)

    def write(self, directory: StoragePath) -> None:
        (directory / MANIFEST_FILENAME).write_json(self.model_dump(mode="json"))

    @property
    def is_content_ordered(self) -> bool:
        return self.order_version > 1

    @property
    def shards(self) -> list[Shard]:
        """All shards of the dataset, including those with pseudo-labels."""
        shards = [shard for split in self.splits.values() for shard in split.shards]
        return shards + self.pseudo_labels.split.shards if self.pseudo_labels else shards

    @property
    def names(self) -> list[str]:
        """The class names, in label order."""
        return [class_info.name for class_info in self.classes]

    @property
    def class_pixel_counts(self) -> np.ndarray:
        """The number of pixels of each class, summed over the splits."""
        return np.sum([split.pixels for split in self.splits.values()], axis=0)

    @property
    def positive_class(self) -> int | None:
        """The index of the foreground class if there are exactly two classes, and otherwise None."""
        return find_positive_class(self.names, self.class_pixel_counts)

    @property
    def scaler(self) -> IntensityScaler:
        return IntensityScaler(self.white_level, self.bands)

    def with_scaler(self, scaler: IntensityScaler) -> Manifest:
        return self.model_copy(update={"white_level": scaler.white_level, "bands": scaler.bands})

    def with_pseudo_labels(self) -> Manifest:
        """Return the manifest that a run trains on, in which the train split includes any pseudo-labeled images.

        Each image with true labels is repeated, so that those images fill about ``TRUE_LABEL_FRACTION`` of an epoch.
        """
        if not self.pseudo_labels:
            return self
        train = self.get_split("train")
        pseudo = self.pseudo_labels.split
        true_sample_count = pseudo.images * TRUE_LABEL_FRACTION / (1 - TRUE_LABEL_FRACTION)
        repeat_count = max(round(true_sample_count / train.images), 1)
        merged = Split(
            shards=train.shards + pseudo.shards,
            pixels=(repeat_count * np.array(train.pixels) + pseudo.pixels).tolist(),
            pixels_where_present=(
                repeat_count * np.array(train.pixels_where_present) + pseudo.pixels_where_present
            ).tolist(),
            ignored=repeat_count * train.ignored + pseudo.ignored,
            sizes=Counter({size: repeat_count * count for size, count in train.sizes.items()}) + Counter(pseudo.sizes),
        )
        first_pseudo_row = sum(shard.rows for shard in train.shards)
        pseudo_rows = range(first_pseudo_row, first_pseudo_row + pseudo.images)
        merged = merged.select_rows([*repeat_count * list(self.get_sample_order("train")), *pseudo_rows])
        return self.model_copy(update={"splits": self.splits | {"train": merged}, "pseudo_labels": None})

    def compute_normalization(self) -> tuple[list[float], list[float]]:
        """Return the mean and the standard deviation of each band of the scaled images, divided by 255."""
        if not self.bands:
            return self.mean, self.std
        white_level = 1 if self.bands.dtype == "float32" else (self.white_level or 255)
        low, high = self.bands.bounds.astype(float)
        mean = (white_level * np.array(self.mean) - low) / (high - low)
        std = white_level * np.array(self.std) / (high - low)
        return mean.round(6).tolist(), std.clip(min=MIN_SCALED_STD).round(6).tolist()

    def get_split(self, name: str) -> Split:
        if name not in self.splits:
            raise UserError(f"The data has no {name} split; it has {', '.join(self.splits)}.")
        return self.splits[name]

    def get_sample_order(self, name: str) -> Sequence[int]:
        """Return the row in the split's concatenated shards of each sample.

        The samples are sorted by their content hashes, so that renaming a file does not change the order.
        """
        split = self.get_split(name)
        rows = range(split.images) if split.selected_rows is None else split.selected_rows
        if not self.is_content_ordered:
            return rows
        keys = [key for shard in split.shards for key in shard.sample_keys]
        return sorted(rows, key=keys.__getitem__)

    def get_groups(self, split: str) -> list[str | None]:
        """Return the group of each sample of ``split``, in sample order."""
        groups = self.get_split(split).groups_by_row
        return [groups[row] for row in self.get_sample_order(split)]

    def count_train_duplicates(self, split: str) -> int:
        """Return the number of images of ``split`` that are duplicates of training images."""
        count = 0
        for occurrences in self.duplicates:
            split_names = [occurrence.partition(":")[0] for occurrence in occurrences]
            if "train" in split_names:
                count += split_names.count(split)
        return count
