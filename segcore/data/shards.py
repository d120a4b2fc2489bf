"""The shard format: a Parquet file of encoded images and masks.

Each row is its own row group, so a sample can be fetched without the rest of its shard.
"""

import io
from typing import NamedTuple

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from segcore.data.io.images import decode_image, encode_png

SHARD_SUFFIX = ".segcore.parquet"
SHARD_SCHEMA = pa.schema([("name", pa.string()), ("image", pa.large_binary()), ("mask", pa.large_binary())])
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class Sample(NamedTuple):
    name: str
    image: np.ndarray  # The shape is [H, W, bands]. A scaled image is uint8 RGB, or float32 on the same scale.
    mask: np.ndarray  # The labels are uint8 [H, W].


def pack_image(pixels: np.ndarray) -> bytes:
    """Encode 8-bit RGB as PNG, and any other image as a Zstandard-compressed ``.npy`` file."""
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return encode_png(pixels)
    buffer = io.BytesIO()
    np.save(buffer, pixels, allow_pickle=False)
    return pa.compress(buffer.getbuffer(), "zstd", asbytes=True)


def unpack_image(content: bytes) -> np.ndarray:
    if not content.startswith(_ZSTD_MAGIC):
        return decode_image(content).pixels
    decompressed = pa.CompressedInputStream(pa.BufferReader(content), "zstd").read()
    return np.load(io.BytesIO(decompressed), allow_pickle=False)


def unpack_labels(content: bytes) -> np.ndarray:
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE)


def open_shard(content: bytes) -> pq.ParquetFile:
    return pq.ParquetFile(pa.BufferReader(content))


def read_row(shard: pq.ParquetFile, row: int) -> Sample:
    """Decode one row. The image has its original values, without intensity scaling."""
    (values,) = shard.read_row_group(row, use_threads=False).to_pylist()
    return Sample(values["name"], unpack_image(values["image"]), unpack_labels(values["mask"]))
