"""Identifies images by a hash of their pixels, which does not depend on the file name or the encoding."""

import hashlib
from functools import partial
from itertools import chain

import numpy as np
import pyarrow.parquet as pq

from segcore.data.cache.shard_metadata import load_or_compute, map_shards
from segcore.data.manifest import IMAGE_DIGEST_LENGTH, Manifest, Shard
from segcore.data.shards import unpack_image
from segcore.storage import StoragePath


def hash_pixels(pixels: np.ndarray) -> str:
    return hashlib.sha256(pixels.data).hexdigest()[:32]


def get_image_ids(directory: StoragePath, manifest: Manifest, split: str) -> np.ndarray:
    """Return the digest of each image of ``split`` as an ``int64``, in sample order."""
    shards = manifest.get_split(split).shards
    keys = [key for shard in shards for key in shard.sample_keys]
    if keys:
        digests = [keys[row][:IMAGE_DIGEST_LENGTH] for row in manifest.get_sample_order(split)]
    else:
        digests_by_shard = map_shards(partial(get_image_digests, directory), shards, f"Hashing the {split} images")
        digests = list(chain.from_iterable(digests_by_shard))
    return np.frombuffer(bytes.fromhex("".join(digests)), "<i8").astype(np.int64)


def get_image_digests(directory: StoragePath, shard: Shard) -> list[str]:
    """Return the hex digest of each image of ``shard``, in row order.

    A manifest from before 0.3.0 does not list the digests, so they are computed from the shard in ``directory``.
    """
    if shard.sample_keys:
        return [key[:IMAGE_DIGEST_LENGTH] for key in shard.sample_keys]
    text = load_or_compute(directory, shard, "image-ids", _compute_concatenated_digests)
    return [text[start : start + IMAGE_DIGEST_LENGTH] for start in range(0, len(text), IMAGE_DIGEST_LENGTH)]


def _compute_concatenated_digests(parquet: pq.ParquetFile) -> str:
    images = parquet.read(["image"])["image"]
    return "".join(hash_pixels(unpack_image(image.as_py()))[:IMAGE_DIGEST_LENGTH] for image in images)
