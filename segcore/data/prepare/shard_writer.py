"""Converts a batch of samples, and writes them as Parquet shards."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from segcore.data.image_hashing import hash_pixels
from segcore.data.io.images import DecodedImage, encode_png
from segcore.data.manifest import IMAGE_DIGEST_LENGTH, Shard
from segcore.data.prepare.band_statistics import compute_image_statistics
from segcore.data.prepare.existing_dataset import StoredImage
from segcore.data.prepare.inputs import ImageFile, MaskFile, format_size
from segcore.data.prepare.masks.encoding import MaskEncoding
from segcore.data.prepare.masks.painting import RasterizedLabels
from segcore.data.prepare.masks.rasterization import SizeMismatchError
from segcore.data.prepare.receipts import RECEIPT_SUFFIX, SampleMetadata, ShardTaskResult, SplitRows
from segcore.data.prepare.source import SamplePair
from segcore.data.prepare.tiff_region import cache_open_tiffs
from segcore.data.prepare.validation_split import compute_split_score
from segcore.data.sample_statistics import SampleStatistics, measure_sample
from segcore.data.shards import SHARD_SCHEMA, SHARD_SUFFIX, pack_image
from segcore.errors import ImageDecodeError
from segcore.labels import IGNORE_INDEX, count_pixel_values
from segcore.storage import StoragePath

LABEL_DIGEST_LENGTH = 8
DECODED_BYTES_PER_PIXEL = 4  # For 8-bit RGB and a label.
_PNG_AND_JPEG_MAGIC = (b"\x89PNG", b"\xff\xd8")
_EXIF_CLAUSE = " after its EXIF orientation is applied"
_EXIF_HINT = "If the labels were drawn on the image as stored, remove that tag (exiftool -Orientation= FILE)"


class _LoadedSample(NamedTuple):
    image: DecodedImage
    encoded_image: bytes
    labels: np.ndarray
    occluded_pixel_counts: dict[int, int]


class _ConvertedSample(NamedTuple):
    metadata: SampleMetadata
    row: dict[str, object]  # The cells of SHARD_SCHEMA.


@dataclass(frozen=True)
class ShardTask:
    """Writes ``pairs`` as one shard per split.

    A task can run in any process. Once it has finished, calling it again only reads its receipt.

    Attributes:
        pairs: The samples. One without a split is assigned to train or val by the hash of its pixels.
        encoding: The mapping from masks and annotations to labels.
        resize: The ``(height, width)`` to resize train samples to.
        val_fraction: The fraction to hold out of the samples without a split.
        output_directory: The data set's directory. If it is None, the samples are only validated.
        name: The unique part of the names of the shards and the receipt.
        band_count: The number of bands including alpha, if the alpha channel is kept as a band.
        assigned_splits: The split, by image key, of each image that is already prepared or was reassigned.
    """

    pairs: Sequence[SamplePair]
    encoding: MaskEncoding
    resize: tuple[int, int] | None
    val_fraction: float
    output_directory: StoragePath | None
    name: str
    band_count: int | None
    assigned_splits: Mapping[str, str]

    def __call__(self) -> ShardTaskResult:
        if self.output_directory and (receipt := self._read_receipt(self.output_directory)):
            return receipt
        problems: list[str] = []
        samples_by_split: dict[str, list[_ConvertedSample]] = defaultdict(list)
        with cache_open_tiffs():
            for pair in self.pairs:
                sample = self._load_sample(pair, problems)
                if sample and not _is_empty_tile(pair, sample):
                    split, converted_sample = self._convert_sample(pair, sample)
                    samples_by_split[split].append(converted_sample)

        parts = [
            SplitRows(split=split, rows=[sample.metadata for sample in samples])
            for split, samples in samples_by_split.items()
        ]
        empty_tile_count = len(self.pairs) - sum(len(part.rows) for part in parts)
        result = ShardTaskResult(parts=parts, problems=problems, empty_tile_count=empty_tile_count)
        if self.output_directory and not problems:
            for part in result.parts:
                file_name = f"shards/{part.split}-{self.name}{SHARD_SUFFIX}"
                part.shard = _write_shard(self.output_directory, file_name, samples_by_split[part.split])
            self._get_receipt_path(self.output_directory).write(result.model_dump_json().encode())
        return result

    def _get_receipt_path(self, directory: StoragePath) -> StoragePath:
        return directory / f"shards/{self.name}{RECEIPT_SUFFIX}"

    def _read_receipt(self, directory: StoragePath) -> ShardTaskResult | None:
        """Return the result of a previous attempt, if all of its shards still exist."""
        path = self._get_receipt_path(directory)
        if not path.is_file():
            return None
        receipt = ShardTaskResult.model_validate_json(path.read())
        is_complete = all(part.shard and (directory / part.shard.file).is_file() for part in receipt.parts)
        return receipt if is_complete else None

    def _load_sample(self, pair: SamplePair, problems: list[str]) -> _LoadedSample | None:
        """Decode the image and the labels, with no-data pixels ignored. On failure, append to ``problems``."""
        image = None
        encoded_image = b""
        try:
            image, encoded_image = pair.image.load(self.band_count)
        except ImageDecodeError as error:
            problems.append(f"{pair.image}: {error}")
        # A mask file is checked even if its image failed, so that all problems are reported at once.
        rasterized = self._load_labels(pair, image, problems)
        if not image or not rasterized:
            return None
        labels = rasterized.labels
        if image.pixels.shape[:2] != labels.shape:
            image_size = format_size(image.pixels.shape) + (_EXIF_CLAUSE if image.is_reoriented else "")
            problems.append(f"{pair.image}: it is {image_size}, and its mask is {format_size(labels.shape)}")
            return None
        if image.nodata_mask is not None:
            labels = np.where(image.nodata_mask, np.uint8(IGNORE_INDEX), labels)
        return _LoadedSample(image, encoded_image, labels, rasterized.occluded_pixel_counts)

    def _load_labels(
        self, pair: SamplePair, image: DecodedImage | None, problems: list[str]
    ) -> RasterizedLabels | None:
        try:
            if isinstance(pair.mask, MaskFile):
                return RasterizedLabels(self.encoding.decode(pair.mask.load()), {})
            if image:
                return pair.mask.rasterize(image.pixels.shape[:2], self.encoding.labels_by_name)
        except ImageDecodeError as error:
            problem = f"{pair.mask}: {error}"
            if image and image.is_reoriented and isinstance(error, SizeMismatchError):
                problem += f"{_EXIF_CLAUSE}. {_EXIF_HINT}"
            problems.append(problem)
        return None

    def _convert_sample(self, pair: SamplePair, sample: _LoadedSample) -> tuple[str, _ConvertedSample]:
        """Return the sample's split, and its encoded row with its metadata."""
        image = sample.image._replace(pixels=sample.image.fill_nodata())
        labels = sample.labels
        is_new = not isinstance(pair.image, StoredImage)
        image_digest = hash_pixels(image.pixels)
        if isinstance(pair.image, StoredImage):  # It may have been resized, so it keeps the key of the original.
            image_digest = pair.image.image_key + image_digest[len(pair.image.image_key) :]
        split = self._select_split(pair, image_digest, is_new)

        is_png_or_jpeg = sample.encoded_image.startswith(_PNG_AND_JPEG_MAGIC)
        can_copy_bytes = not is_new or (is_png_or_jpeg and image.pixels.shape[2] == 3 and not image.is_reoriented)
        if split == "train" and self.resize and self.resize != labels.shape:
            image, labels = _resize_sample(image, labels, self.resize)
            can_copy_bytes = False
        if image.pixels.dtype == np.float32 and image.nodata_mask is not None:
            # Resizing spreads NaN to adjacent pixels.
            image = image._replace(nodata_mask=np.isnan(image.pixels).any(axis=2))

        label_counts = count_pixel_values(labels)[: IGNORE_INDEX + 1].tolist()
        metadata = SampleMetadata(
            name=str(pair.image).encode(errors="replace").decode(),  # A file name may not be valid Unicode.
            size=labels.shape,
            image_digest=image_digest,
            label_digest=hash_pixels(labels),
            group=pair.group,
            pixel_counts={label: count for label, count in enumerate(label_counts) if count},
            occluded_pixel_counts=sample.occluded_pixel_counts,
            image_statistics=compute_image_statistics(image),
            statistics=measure_sample(image.pixels, labels),
            input_record=image.input_record,
            is_reoriented=image.is_reoriented,
            is_new=is_new,
        )
        encoded_image = sample.encoded_image if can_copy_bytes else pack_image(image.pixels)
        row: dict[str, object] = {"name": metadata.name, "image": encoded_image, "mask": encode_png(labels)}
        return split, _ConvertedSample(metadata, row)

    def _select_split(self, pair: SamplePair, image_digest: str, is_new: bool) -> str:
        image_key = image_digest[:IMAGE_DIGEST_LENGTH]
        if is_new and image_key in self.assigned_splits:
            return self.assigned_splits[image_key]
        if pair.split:
            return pair.split
        return "val" if compute_split_score(image_digest) < self.val_fraction else "train"


def _is_empty_tile(pair: SamplePair, sample: _LoadedSample) -> bool:
    """Return whether the sample is a tile of a scene in which every pixel is ignored."""
    if not isinstance(pair.image, ImageFile) or not pair.image.region or not pair.image.region.tile:
        return False
    return sample.labels.min() == IGNORE_INDEX


def _resize_sample(image: DecodedImage, labels: np.ndarray, size: tuple[int, int]) -> tuple[DecodedImage, np.ndarray]:
    from segcore.data.resizing import resize_pair  # It imports PyTorch, which takes seconds.

    pixels, labels = resize_pair(image.pixels, labels, size)
    nodata_mask = image.nodata_mask
    if nodata_mask is not None:
        nodata_mask = cv2.resize(nodata_mask.view(np.uint8), size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        nodata_mask = nodata_mask.view(bool)
    return image._replace(pixels=pixels, nodata_mask=nodata_mask), labels


def _write_shard(directory: StoragePath, file_name: str, samples: Sequence[_ConvertedSample]) -> Shard:
    buffer = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_pylist([sample.row for sample in samples], SHARD_SCHEMA),
        buffer,
        row_group_size=1,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    content = buffer.getvalue().to_pybytes()
    (directory / file_name).write(content)
    rows = [sample.metadata for sample in samples]
    groups = [row.group for row in rows]
    return Shard(
        file=file_name,
        rows=len(rows),
        size=len(content),
        decoded_size=sum(DECODED_BYTES_PER_PIXEL * math.prod(row.size) for row in rows),
        sha256=hashlib.sha256(content).hexdigest(),
        contents=" ".join(row.image_key + row.label_digest[:LABEL_DIGEST_LENGTH] for row in rows),
        statistics=SampleStatistics.concatenate([row.statistics for row in rows]).serialize(),
        groups=groups if any(groups) else [],
    )
