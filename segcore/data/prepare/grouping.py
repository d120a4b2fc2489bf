"""Assigns samples to groups, such as a video or a patient, that must not be divided between splits."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from segcore.data.io.files import SourceFile
from segcore.data.prepare.discovery import path_tokens
from segcore.data.prepare.inputs import ImageFile
from segcore.data.prepare.options import PrepareOptionError
from segcore.data.prepare.source import SamplePair

MAX_ROBOFLOW_COPIES = 50
MIN_FILES_FOR_GROUPING = 5  # With at least this many TIFF stacks or scenes, each is a group.
_CHECKSUM_PREFIX_LENGTH = 16
# Roboflow names the augmented copies of `a.jpg` `a_jpg.rf.<hash>.jpg`.
_ROBOFLOW_STEM_PATTERN = re.compile(r"(.+)\.rf\.[0-9a-f]{32}")


def assign_groups(
    pairs: Sequence[SamplePair], group_by: str | None, checksums: Mapping[SourceFile, str], is_holding_out: bool
) -> list[SamplePair]:
    """Return ``pairs`` with their groups set.

    Args:
        pairs: The samples.
        group_by: The value of ``--group-by``. Without it, the pages or tiles of each TIFF file form a group.
        checksums: The checksum of each file, which names such a group.
        is_holding_out: Whether a val split will be drawn, in which case Roboflow's augmented copies are grouped too.
    """
    if group_by:
        return [replace(pair, group=_extract_group_key(str(pair.file), group_by)) for pair in pairs]
    if is_holding_out:
        pairs = _group_roboflow_copies(pairs)
    expanded_files = {pair.file for pair in pairs if isinstance(pair.image, ImageFile) and pair.image.region}
    if len(expanded_files) < MIN_FILES_FOR_GROUPING:
        return list(pairs)
    group_by_file = {file: checksums[file][:_CHECKSUM_PREFIX_LENGTH] for file in expanded_files}
    return [_set_default_group(pair, group_by_file.get(pair.file)) for pair in pairs]


def _set_default_group(pair: SamplePair, group: str | None) -> SamplePair:
    return replace(pair, group=group) if group and not pair.group else pair


def _parse_roboflow_original(pair: SamplePair) -> str | None:
    """Return the name of the image that ``pair`` is a Roboflow copy of. Test images are never grouped."""
    match = _ROBOFLOW_STEM_PATTERN.fullmatch(pair.file.path.stem)
    return match[1] if match and pair.split != "test" else None


def _group_roboflow_copies(pairs: Sequence[SamplePair]) -> Sequence[SamplePair]:
    originals = [_parse_roboflow_original(pair) for pair in pairs]
    copy_counts = Counter(filter(None, originals))
    if len(copy_counts) < 2 or not 1 < max(copy_counts.values()) <= MAX_ROBOFLOW_COPIES:
        return pairs
    return [_set_default_group(pair, original) for pair, original in zip(pairs, originals, strict=True)]


def _extract_group_key(path: str, group_by: str) -> str:
    if group_by == "file":
        return path
    *directories, file_name = path.split("/")
    if group_by == "folder":
        # Generic directory names such as `images` or `train` do not identify a group.
        directories = [name for name in directories if path_tokens.get_identifier_tokens(name)]
        if not directories:
            raise PrepareOptionError(f"--group-by folder needs one directory per group, but {path} is in none.")
        return "/".join(directories)
    match = re.search(group_by, file_name) or re.search(group_by, path)
    if not match:
        raise PrepareOptionError(f"--group-by {group_by} does not match {path}.")
    return "/".join(filter(None, match.groups())) or match[0]
