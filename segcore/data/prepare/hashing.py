"""The hash behind content IDs, cache keys and shard names."""

import hashlib


def hash_values(*values: object) -> str:
    """Return 16 hex digits that depend on the ``repr`` of ``values``, including class names and field names."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
