"""Subsamples a sequence deterministically, to inspect a dataset without reading all of it."""

from collections.abc import Sequence


def sample_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return up to ``count`` items, each from the middle of one of ``count`` equal intervals."""
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]
