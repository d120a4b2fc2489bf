"""The file format of a decoded shard, which is memory-mapped for reading.

The file holds the raw image and mask of each sample, then a JSON index, then the index's length in 8 bytes.
"""

import json
import mmap
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from segcore.data.shards import Sample

DECODED_SUFFIX = ".pixels"
_FOOTER_BYTES = 8


def write_decoded_shard(path: Path, samples: Iterable[Sample]) -> None:
    index = []
    with path.open("wb") as file:
        for name, image, mask in samples:
            alignment_padding = -file.tell() % image.itemsize
            file.write(bytes(alignment_padding))
            checksum = zlib.crc32(mask.data, zlib.crc32(image.data))
            index.append((name, file.tell(), *mask.shape, checksum))
            file.write(image.data)
            file.write(mask.data)
        index_length = file.write(json.dumps(index).encode())
        file.write(index_length.to_bytes(_FOOTER_BYTES))


class DecodedShard:
    """A decoded shard whose images have ``band_count`` bands of ``dtype``."""

    def __init__(self, path: Path, band_count: int, dtype: np.dtype) -> None:
        with path.open("rb") as file:
            self._buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        index_length = int.from_bytes(self._buffer[-_FOOTER_BYTES:])
        self._index = json.loads(self._buffer[-_FOOTER_BYTES - index_length : -_FOOTER_BYTES])
        self._band_count = band_count
        self._dtype = dtype
        self._verified_rows: set[int] = set()

    def read_sample(self, row: int) -> Sample:
        """Return a sample as read-only views of the file. Raise ``ValueError`` if its checksum does not match."""
        name, offset, height, width, checksum = self._index[row]
        image_bytes = height * width * self._band_count * self._dtype.itemsize
        content = np.frombuffer(self._buffer, np.uint8, count=image_bytes + height * width, offset=offset)
        if row not in self._verified_rows:  # Each row is verified on first use, so that startup reads nothing.
            if zlib.crc32(content.data) != checksum:
                raise ValueError(f"the checksum of {name} does not match")
            self._verified_rows.add(row)
        image = content[:image_bytes].view(self._dtype).reshape(height, width, -1)
        mask = content[image_bytes:].reshape(height, width)
        return Sample(name, image, mask)
