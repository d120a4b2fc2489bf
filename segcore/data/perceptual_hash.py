"""A 120-bit perceptual hash, and a search for near-duplicate images.

The hash is robust to recompression and exposure changes. The hash of a flipped or 90-degree rotated image can be
derived from the hash of the original.
"""

from collections.abc import Callable, Iterator

import cv2
import numpy as np

DCT_SIZE = 11  # The hash holds the signs of the lowest DCT_SIZE × DCT_SIZE DCT coefficients, except for the mean.
HASH_BYTES = 16
MAX_HAMMING_DISTANCE = 12
# The search splits a hash into this many keys. Hashes that differ in fewer bits than this share at least one key.
INDEX_COUNT = 10
MAX_CANDIDATE_COUNT = 96  # This limit per query and key keeps the search linear in the number of images.
_SUBSAMPLED_SIDE = 192
_THUMBNAIL_SIZE = (32, 32)

PairFilter = Callable[[np.ndarray, np.ndarray], np.ndarray]


def compute_hash(pixels: np.ndarray) -> bytes:
    """Return the hash of an ``[H, W, bands]`` image. A constant image has the zero hash, which matches nothing."""
    stride = max(min(pixels.shape[:2]) // _SUBSAMPLED_SIDE, 1)
    band_index = min(pixels.shape[2] - 1, 1)  # This is green in an RGB image.
    band = pixels[stride // 2 :: stride, stride // 2 :: stride, band_index].astype(np.float32)
    thumbnail = cv2.resize(np.nan_to_num(band, copy=False), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    if thumbnail.min() == thumbnail.max():
        return bytes(HASH_BYTES)
    bits = cv2.dct(thumbnail)[:DCT_SIZE, :DCT_SIZE] > 0
    bits[0, 0] = True
    return np.packbits(bits).tobytes()


def find_matches(queries: np.ndarray, references: np.ndarray, accept: PairFilter | None = None) -> np.ndarray:
    """Find references that are similar to a query in any of its eight orientations, by multi-index hashing.

    Args:
        queries: Hashes as ``uint8 [N, HASH_BYTES]``.
        references: Hashes as ``uint8 [M, HASH_BYTES]``.
        accept: A function that maps arrays of query and reference indices to whether each pair may match.

    Returns:
        ``[pairs, 2]`` query and reference indices. For a query with several matches, only some may be returned.
    """
    reference_bits = _unpack_bits(references)
    reference_words = _pack_words(reference_bits)
    nonzero_references = np.flatnonzero(references.any(axis=1))
    nonzero_queries = np.flatnonzero(queries.any(axis=1))
    sorted_indexes = []
    for key_index in range(INDEX_COUNT):
        keys = _compute_keys(reference_bits, key_index)
        order = nonzero_references[np.argsort(keys[nonzero_references], kind="stable")]
        sorted_indexes.append((order, keys[order]))

    pairs = [np.empty((0, 2), np.int64)]
    for query_bits in _generate_orientations(_unpack_bits(queries)):
        query_words = _pack_words(query_bits)
        for key_index, (order, sorted_keys) in enumerate(sorted_indexes):
            keys = _compute_keys(query_bits, key_index)
            starts = np.searchsorted(sorted_keys, keys, "left")
            stops = np.searchsorted(sorted_keys, keys, "right")
            # Each iteration compares every unmatched query with the next reference that has the same key.
            unmatched = nonzero_queries
            for offset in range(MAX_CANDIDATE_COUNT):
                unmatched = unmatched[starts[unmatched] + offset < stops[unmatched]]
                if not len(unmatched):
                    break
                candidates = order[starts[unmatched] + offset]
                distances = np.bitwise_count(query_words[0][unmatched] ^ reference_words[0][candidates])
                distances += np.bitwise_count(query_words[1][unmatched] ^ reference_words[1][candidates])
                is_match = distances <= MAX_HAMMING_DISTANCE
                if accept:
                    is_match[is_match] = accept(unmatched[is_match], candidates[is_match])
                pairs.append(np.column_stack([unmatched[is_match], candidates[is_match]]))
                unmatched = unmatched[~is_match]
    return np.unique(np.concatenate(pairs), axis=0)


def _unpack_bits(hashes: np.ndarray) -> np.ndarray:
    """Return the bits of ``hashes``, shape ``[N, DCT_SIZE, DCT_SIZE]``."""
    return np.unpackbits(hashes, axis=1, count=DCT_SIZE**2).reshape(-1, DCT_SIZE, DCT_SIZE)


def _pack_words(bits: np.ndarray) -> np.ndarray:
    """Return the hashes as ``uint64 [2, N]``."""
    packed = np.packbits(bits.reshape(-1, DCT_SIZE**2), axis=1)
    return np.ascontiguousarray(packed).view(np.uint64).T.copy()


def _compute_keys(bits: np.ndarray, key_index: int) -> np.ndarray:
    """Return one integer for each hash, made of every ``INDEX_COUNT``-th bit."""
    key_bits = bits.reshape(-1, DCT_SIZE**2)[:, 1 + key_index :: INDEX_COUNT]
    return key_bits @ (1 << np.arange(key_bits.shape[1]))


def _generate_orientations(bits: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the bits of all eight orientations.

    A flip negates the coefficients of odd frequency along its axis, and a transposition transposes the coefficients.
    """
    is_odd_column = np.arange(DCT_SIZE, dtype=np.uint8) % 2
    is_odd_row = is_odd_column[:, None]
    for unflipped in (bits, bits.transpose(0, 2, 1)):
        yield unflipped
        yield unflipped ^ is_odd_column
        yield unflipped ^ is_odd_row
        yield unflipped ^ is_odd_column ^ is_odd_row
