"""Parses segcore's metadata from the header of a safetensors file, without loading the tensors."""

import json
from typing import Any

METADATA_KEY = "segcore"
LENGTH_PREFIX_BYTES = 8  # A safetensors file starts with the length of its JSON header.


def parse_checkpoint_header(content: bytes) -> dict[str, Any]:
    """Return the stored fields of ``ModelSpec`` from ``content``, which must include at least the whole header.

    Raises:
        ValueError: If the header is not valid JSON.
        KeyError: If the header has no segcore metadata.
    """
    header_length = int.from_bytes(content[:LENGTH_PREFIX_BYTES], "little")
    header = json.loads(content[LENGTH_PREFIX_BYTES : LENGTH_PREFIX_BYTES + header_length])
    return json.loads(header["__metadata__"][METADATA_KEY])
