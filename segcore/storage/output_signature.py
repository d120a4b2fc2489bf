"""Decides whether an existing file may be overwritten: only if segcore wrote it and it has not been modified since.

An output file embeds a signature, which holds a hash of the rest of the file. The signature of a prediction also holds
a hash of its inputs. A file is therefore recognized without any index, even after it has been moved.
"""

import csv
import hashlib
import io
import re
import struct
import zlib
from collections.abc import Sequence

from segcore.errors import UserError
from segcore.runtime.environment import get_cache_directory
from segcore.storage.base import StoragePath
from segcore.storage.local import LocalPath

_DIGEST_LENGTH = 16  # This is the number of hex digits in the content hash and in the input hash.
_HEADER_SCAN_BYTES = 1 << 17  # This prefix of a file is enough to determine the offset of its signature.
_SOFTWARE_TAG = b"Software\0segcore "
_PNG_MAGIC = b"\x89PNG"
_PNG_HEADER_BYTES = 33
_JPEG_MAGIC = b"\xff\xd8"
_JPEG_COMMENT_MARKER = b"\xff\xfe"
_COCO_PREFIX = b'{"info": {'


def _build_signature(content: bytes, input_hash: str) -> tuple[int, bytes]:
    """Return the offset at which to insert a signature into the unsigned ``content``, and the signature's bytes."""
    hashes = (hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH] + input_hash).encode()
    text = _SOFTWARE_TAG + hashes
    json_member = b'"segcore": "' + hashes + b'", '
    if content.startswith(_PNG_MAGIC):
        chunk = b"tEXt" + text
        return _PNG_HEADER_BYTES, struct.pack(">I", len(text)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    if content.startswith(_JPEG_MAGIC):
        first_segment_end = 4 + int.from_bytes(content[4:6])
        return first_segment_end, _JPEG_COMMENT_MARKER + struct.pack(">H", len(text) + 2) + text
    if content.startswith(_COCO_PREFIX):  # CVAT rejects a COCO file that has an unknown top-level key.
        return len(_COCO_PREFIX), json_member
    if content.startswith(b"{"):
        return 1, json_member
    if content.startswith(b"<!doctype"):
        return len(content), b"<!-- " + hashes + b" -->"
    return len(content), text  # The readers of all other output formats ignore trailing bytes.


def add_signature(content: bytes, input_hash: str = "") -> bytes:
    """Return ``content`` with a signature. ``input_hash`` is empty or has 16 hex digits."""
    offset, signature = _build_signature(content, input_hash)
    return content[:offset] + signature + content[offset:]


def read_input_hash(content: bytes) -> str | None:
    """Return the input hash in a valid signature, which may be empty. Return None if there is no valid signature."""
    header = content[:_HEADER_SCAN_BYTES]
    for hash_length in (_DIGEST_LENGTH, 0):
        # A signature with a placeholder hash has the same offset and layout as the real one.
        placeholder = "?" * hash_length
        offset, template = _build_signature(header, placeholder)
        if offset == len(header):  # The signature is at the end of the file.
            offset = len(content) - len(template)
        hash_offset = offset + template.find(placeholder.encode())
        input_hash = content[hash_offset : hash_offset + hash_length].decode(errors="replace")
        unsigned_content = content[:offset] + content[offset + len(template) :]
        if add_signature(unsigned_content, input_hash) == content:
            return input_hash
    return None


def has_valid_signature(file: StoragePath) -> bool:
    return read_input_hash(file.read()) is not None


def make_overwrite_error(file: StoragePath) -> UserError:
    return UserError(
        f"{file} already exists, and was not written by segcore or has been modified since. "
        "Choose another output path, or delete the file."
    )


def check_image_overwrite(file: StoragePath) -> None:
    """Raise ``UserError`` if ``file`` exists without a valid signature. Files in segcore's cache are exempt."""
    is_in_cache = isinstance(file, LocalPath) and file.path.is_relative_to(get_cache_directory())
    if not is_in_cache and file.is_file() and not has_valid_signature(file):
        raise make_overwrite_error(file)


def write_signed_image(file: StoragePath, content: bytes) -> None:
    check_image_overwrite(file)
    file.write(add_signature(content))


def check_csv_overwrite(file: StoragePath, first_columns: Sequence[str], other_columns: str = "") -> None:
    """Raise ``UserError`` if ``file`` exists and has other columns than those that segcore writes.

    A CSV file cannot carry a signature, so it is recognized by its header. This also detects an added column.

    Args:
        file: The output path.
        first_columns: The names that the header must start with.
        other_columns: A regular expression that each remaining column name must match.
    """
    if not file.is_file():
        return
    reader = csv.reader(io.StringIO(file.read().decode(errors="replace"), newline=None))
    try:
        header = next(reader, [])
        has_extra_cells = any(len(row) > len(header) for row in reader)
    except csv.Error as error:
        raise make_overwrite_error(file) from error
    has_first_columns = header[: len(first_columns)] == list(first_columns)
    has_unknown_columns = not all(re.fullmatch(other_columns, name) for name in header[len(first_columns) :])
    if not has_first_columns or has_unknown_columns or has_extra_cells:
        raise make_overwrite_error(file)
