"""Reads prepared data sets as sources, so that images can be added to them. Their samples keep their splits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from segcore.data.image_hashing import get_image_digests
from segcore.data.io.images import DecodedImage
from segcore.data.manifest import Manifest, Shard
from segcore.data.prepare.inputs import ImageInput, NamedAnnotation, SampleInput, format_size
from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.masks.painting import RasterizedLabels
from segcore.data.prepare.options import PrepareOptions
from segcore.data.prepare.source import SamplePair
from segcore.data.shards import unpack_image, unpack_labels
from segcore.errors import UserError
from segcore.labels import IGNORE_INDEX, ClassRow
from segcore.storage import StoragePath


@dataclass(frozen=True)
class _ShardReference:
    """A hashable reference to a stored shard, for use as a cache key."""

    directory: StoragePath
    sha256: str
    shard: Shard = field(compare=False)


@lru_cache(maxsize=8)
def _read_shard_table(reference: _ShardReference) -> pa.Table:
    content = reference.shard.fetch(reference.directory)
    return pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)


@dataclass(frozen=True)
class _ShardRow(SampleInput):
    reference: _ShardReference
    row_index: int

    @property
    def content_tag(self) -> str:
        return f"{self.reference.sha256} {self.row_index}"

    @property
    def size_bytes(self) -> float:
        shard = self.reference.shard
        return shard.size / shard.rows / 2  # The image and the labels each count for half of the row.

    def __str__(self) -> str:
        return str(self.read_cell("name"))

    def read_cell(self, column: str) -> bytes:
        return _read_shard_table(self.reference)[column][self.row_index].as_py()


@dataclass(frozen=True)
class StoredImage(_ShardRow, ImageInput):
    """The image of a prepared sample."""

    image_key: str  # The digest prefix of the original image, before any resizing.

    def load(self, bands: int | None) -> tuple[DecodedImage, bytes]:
        content = self.read_cell("image")
        pixels = unpack_image(content)
        # Shards store a no-data pixel as an ignored pixel that is 0 or NaN in all bands.
        is_ignored = unpack_labels(self.read_cell("mask")) == IGNORE_INDEX
        nodata_mask = is_ignored & ((pixels == 0) | np.isnan(pixels)).all(axis=2)
        return DecodedImage(pixels, nodata_mask=nodata_mask if nodata_mask.any() else None), content


@dataclass(frozen=True)
class StoredLabels(_ShardRow, NamedAnnotation):
    """The labels of a prepared sample, which are mapped to the merged classes by name."""

    class_names: tuple[str, ...]

    def rasterize(self, size: tuple[int, int], labels: Mapping[str, int]) -> RasterizedLabels:
        lookup_table = np.full(256, IGNORE_INDEX, np.uint8)
        lookup_table[: len(self.class_names)] = [labels[name] for name in self.class_names]
        return RasterizedLabels(lookup_table[unpack_labels(self.read_cell("mask"))], {})


class _StoredShard(NamedTuple):
    directory: StoragePath
    split: str
    shard: Shard


class ExistingDatasets:
    """Those of ``sources`` that are already prepared. There may be none."""

    def __init__(self, sources: Sequence[StoragePath]) -> None:
        self.manifests: dict[StoragePath, Manifest] = {}
        for source in sources:
            if not source.is_file() and (manifest := Manifest.find(source)):
                self.manifests[source] = manifest
        manifests = self.manifests.values()
        class_by_name = {class_info.name: class_info for manifest in manifests for class_info in manifest.classes}
        self.classes = list(class_by_name.values())
        self.has_val = any("val" in manifest.splits for manifest in manifests)
        self.val_fraction = next((manifest.val_share for manifest in manifests if manifest.held_out), None)
        band_counts = [manifest.scaler.band_count for manifest in manifests]
        self.band_count = next((band_count for band_count in band_counts if band_count != 3), None)

    def inherit_options(self, options: PrepareOptions) -> PrepareOptions:
        """Return ``options`` with the ``resize`` and, unless it is set, the ``group_by`` of the prepared data."""
        for directory, manifest in self.manifests.items():
            if manifest.resize and options.resize and options.resize != manifest.resize:
                raise UserError(
                    f"{directory} was resized to {format_size(manifest.resize)}, and cannot be resized again to "
                    f"{format_size(options.resize)}. Omit --resize."
                )
            options = replace(
                options, resize=manifest.resize or options.resize, group_by=options.group_by or manifest.group_by
            )
        return options

    @property
    def table(self) -> ClassTable | None:
        """The class table that the first data set's masks were read with, which also applies to new masks."""
        if not self.manifests:
            return None
        directory, manifest = next(iter(self.manifests.items()))
        rows = manifest.table or [
            ClassRow(class_info.name, class_info.colour, class_info.source_value) for class_info in manifest.classes
        ]
        return ClassTable(f"the classes of {directory.name}", tuple(rows))

    def _iter_shards(self) -> Iterator[_StoredShard]:
        for directory, manifest in self.manifests.items():
            for split_name, split in manifest.splits.items():
                for shard in split.shards:
                    yield _StoredShard(directory, split_name, shard)

    @cached_property
    def image_splits(self) -> dict[str, str]:
        """The split of each image, by image key."""
        return {
            image_key: split
            for directory, split, shard in self._iter_shards()
            for image_key in get_image_digests(directory, shard)
        }

    @property
    def group_splits(self) -> dict[str, str]:
        """The split of each group, by group name."""
        return {group: split for _, split, shard in self._iter_shards() for group in shard.groups if group}

    def list_pairs(self) -> list[SamplePair]:
        pairs = []
        for directory, split, shard in self._iter_shards():
            # Pairs are pickled into tasks, so their shard omits the per-row fields.
            compact_shard = shard.model_copy(update={"contents": "", "statistics": None, "groups": []})
            reference = _ShardReference(directory, shard.sha256, compact_shard)
            class_names = tuple(self.manifests[directory].names)
            for row_index, image_key in enumerate(get_image_digests(directory, shard)):
                image = StoredImage(reference, row_index, image_key)
                labels = StoredLabels(reference, row_index, class_names)
                pairs.append(SamplePair(image, labels, split, shard.groups[row_index] if shard.groups else None))
        return pairs
