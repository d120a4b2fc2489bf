"""Computes the order of the training samples, and their random seeds.

A run reads the positions 0, 1, 2, ... regardless of its number of workers, so the step is all the data loading state
that a checkpoint needs. Seeds are tuples, because ``seed + epoch`` would give runs with adjacent seeds the same epochs.
"""

from functools import lru_cache

import numpy as np

_ORDER_STREAM = 1
_AUGMENTATION_STREAM = 2
_DROPOUT_STREAM = 3
_OBJECT_STREAM = 4


@lru_cache(maxsize=4)
def _get_epoch_permutation(seed: int, epoch: int, sample_count: int) -> np.ndarray:
    return np.random.default_rng((seed, _ORDER_STREAM, epoch)).permutation(sample_count)


def get_sample_index(seed: int, position: int, sample_count: int) -> int:
    """Return the index of the sample at ``position`` in an endless sequence of shuffled epochs."""
    epoch, offset = divmod(position, sample_count)
    return int(_get_epoch_permutation(seed, epoch, sample_count)[offset])


def create_augmentation_rng(seed: int, position: int) -> np.random.Generator:
    return np.random.default_rng((seed, _AUGMENTATION_STREAM, position))


def create_object_rng(seed: int, position: int) -> np.random.Generator:
    return np.random.default_rng((seed, _OBJECT_STREAM, position))


def derive_dropout_seed(seed: int, step: int, rank: int) -> int:
    return int(np.random.SeedSequence((seed, _DROPOUT_STREAM, step, rank)).generate_state(1)[0])


def get_batch_positions(step: int, batch_size: int, rank: int, world_size: int) -> range:
    """Return the positions that ``rank`` reads of the global batch of ``step``. Their counts can differ by one."""
    return range(step * batch_size + rank, (step + 1) * batch_size, world_size)
