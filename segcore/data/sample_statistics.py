"""The mask statistics and the perceptual hash of each sample, which planning and the split checks use."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow.parquet as pq

from segcore.data import perceptual_hash
from segcore.data.cache.shard_metadata import load_or_compute, map_shards
from segcore.data.manifest import Manifest, Shard, ShardStatistics
from segcore.data.mask_statistics import RECORD_DTYPE, measure_mask
from segcore.data.shards import read_row
from segcore.storage import StoragePath

AREA_TOLERANCE = 0.03  # The area of each class may differ by this fraction between two near-duplicates.
# A set of similar images that exceeds both limits is the static scene of a fixed camera, and not a set of duplicates.
MAX_DUPLICATE_COUNT = 12
MAX_DUPLICATE_FRACTION = 0.1


def measure_sample(pixels: np.ndarray, mask: np.ndarray) -> ShardStatistics:
    return ShardStatistics(classes=measure_mask(mask).tobytes(), hashes=perceptual_hash.compute_hash(pixels))


@dataclass(frozen=True)
class SampleStatistics:
    """The statistics of a sequence of samples.

    Attributes:
        records: An array of ``RECORD_DTYPE``. It is sorted by ``row``, which is the index of the sample.
        hashes: The perceptual hashes as ``uint8 [samples, HASH_BYTES]``.
    """

    records: np.ndarray
    hashes: np.ndarray

    def __len__(self) -> int:
        return len(self.hashes)

    @classmethod
    def concatenate(cls, parts: Sequence[ShardStatistics]) -> "SampleStatistics":
        """Deserialize and join ``parts``, numbering their rows consecutively."""
        records = [np.empty(0, RECORD_DTYPE)]
        row_offset = 0
        for part in parts:
            part_records = np.frombuffer(part.classes, RECORD_DTYPE).copy()
            part_records["row"] += row_offset
            records.append(part_records)
            row_offset += len(part.hashes) // perceptual_hash.HASH_BYTES
        hashes = np.frombuffer(b"".join(part.hashes for part in parts), np.uint8)
        return cls(np.concatenate(records), hashes.reshape(-1, perceptual_hash.HASH_BYTES))

    def serialize(self) -> ShardStatistics:
        return ShardStatistics(classes=self.records.tobytes(), hashes=self.hashes.tobytes())

    def select(self, rows: Sequence[int] | np.ndarray) -> "SampleStatistics":
        """Return the samples at the indices ``rows``, in that order. A repeated sample has records only once."""
        new_rows = np.full(len(self), -1)
        new_rows[rows] = range(len(rows))
        records = self.records[new_rows[self.records["row"]] >= 0]
        records["row"] = new_rows[records["row"]]
        return SampleStatistics(records[np.argsort(records["row"], kind="stable")], self.hashes[rows])

    def get_areas(self, class_count: int) -> np.ndarray:
        """Return the pixel counts, shape ``[samples, class_count]``."""
        areas = np.zeros((len(self), class_count), np.float32)
        areas[self.records["row"], self.records["label"]] = self.records["area"]
        return areas

    def find_near_duplicates(self) -> np.ndarray:
        """Return an id for each sample, which it shares with its flipped, rotated, recompressed and re-exposed copies.

        Two samples are near-duplicates if their hashes match and each class covers the same fraction of their masks.
        """
        sample_count = len(self)
        areas = self.get_areas(int(self.records["label"].max(initial=0)) + 1)
        fractions = areas / areas.sum(axis=1, keepdims=True).clip(min=1)

        def has_similar_mask(rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
            difference = np.abs(fractions[rows] - fractions[other_rows])
            return (rows != other_rows) & (difference <= AREA_TOLERANCE * fractions[rows]).all(axis=1)

        pairs = perceptual_hash.find_matches(self.hashes, self.hashes, has_similar_mask)
        ids = find_components(sample_count, pairs)
        is_static_scene = np.bincount(ids)[ids] > max(MAX_DUPLICATE_COUNT, MAX_DUPLICATE_FRACTION * sample_count)
        unique_ids = sample_count + np.arange(sample_count)
        return np.where(is_static_scene, unique_ids, ids)


def find_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return the smallest index in each node's connected component. ``edges`` has the shape ``[N, 2]``."""
    roots = np.arange(node_count)
    while (roots[edges[:, 0]] != roots[edges[:, 1]]).any():
        edge_roots = roots[edges]
        np.minimum.at(roots, edge_roots.max(axis=1), edge_roots.min(axis=1))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots


def load_statistics(directory: StoragePath, manifest: Manifest, split: str) -> SampleStatistics:
    """Return the statistics of ``split``, in sample order."""
    statistics = load_shard_statistics(directory, manifest.get_split(split).shards)
    return statistics.select(list(manifest.get_sample_order(split)))


def load_shard_statistics(directory: StoragePath, shards: Sequence[Shard]) -> SampleStatistics:
    """Return the statistics of ``shards``, in row order. Those that the manifest lacks are computed and cached."""
    computed = {}
    incomplete_shards = [shard for shard in shards if not shard.statistics]
    if incomplete_shards:
        results = map_shards(partial(_load_or_measure, directory), incomplete_shards, "Measuring the masks")
        computed = {shard.sha256: result for shard, result in zip(incomplete_shards, results, strict=True)}
    return SampleStatistics.concatenate([shard.statistics or computed[shard.sha256] for shard in shards])


def _load_or_measure(directory: StoragePath, shard: Shard) -> ShardStatistics:
    def measure_shard(parquet: pq.ParquetFile) -> str:
        samples = (read_row(parquet, row) for row in range(shard.rows))
        parts = [measure_sample(sample.image, sample.mask) for sample in samples]
        return SampleStatistics.concatenate(parts).serialize().model_dump_json()

    return ShardStatistics.model_validate_json(load_or_compute(directory, shard, "sample-statistics", measure_shard))
