"""Classifies raster files as images or masks: by their paths where possible, and otherwise by their pixels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

import numpy as np

from segcore.data.io import tiff
from segcore.data.io.files import SourceFile
from segcore.data.io.images import IMAGE_SUFFIXES
from segcore.data.prepare.discovery import path_tokens
from segcore.data.prepare.masks import decoding
from segcore.data.subsampling import sample_evenly
from segcore.errors import ImageDecodeError
from segcore.runtime.threads import map_in_threads
from segcore.storage import count_common_directories

SAMPLES_PER_NAME_GROUP = 4
MIN_TOKEN_FREQUENCY = 0.03  # The fraction of the files that must share a token for it to define a name group.
TIFF_WINDOW_SIZE = 1024  # Only a central window of this size is read from a TIFF, which may be very large.
SAMPLED_ROW_COUNT = 128
MAX_MASK_VALUE_COUNT = 16  # A raster with at most this many distinct values is a mask.

_MASK_TOKEN_ALTERNATIVES = "|".join(sorted(path_tokens.MASK_TOKENS | {"l", "m"}))
_MASK_NAME_PATTERN = re.compile(
    rf"^(?:{_MASK_TOKEN_ALTERNATIVES})(?:[-_. ]|(?=\d)|$)|[-_. ](?:{_MASK_TOKEN_ALTERNATIVES})(?:[-_. ]?\d+)?$",
    re.IGNORECASE,
)


@dataclass(slots=True, eq=False)
class RasterCandidate:
    """A raster file that is either an image or a mask.

    Attributes:
        directories: The directory names below those that all candidates share.
        role_from_name: ``"image"`` or ``"mask"``, if a token of the path implies one.
        role: The role that is currently assigned.
        name_group: A key that is equal for files with the same suffix, role and frequent tokens.
    """

    file: SourceFile
    directories: tuple[str, ...]
    stem: str
    role_from_name: str | None
    role: str = "image"
    name_group: tuple = ()


def classify_by_name(files: Sequence[SourceFile]) -> list[RasterCandidate]:
    """Assign roles from the directory names, or from the file names if no directory holds masks."""
    paths = [file.path for file in files]
    common_depth = count_common_directories(paths)
    candidates = []
    for file, path in zip(files, paths, strict=True):
        directories = path.parts[common_depth:-1]
        role = next(filter(None, map(path_tokens.infer_role, reversed(directories))), None)
        stem = PurePosixPath(path.stem)  # A mask may keep its image's suffix, as in `a.jpg.png`.
        has_second_suffix = stem.suffix.lower() in IMAGE_SUFFIXES
        candidates.append(RasterCandidate(file, directories, stem.stem if has_second_suffix else stem.name, role))
    if not any(candidate.role_from_name == "mask" for candidate in candidates):
        for candidate in candidates:
            if _MASK_NAME_PATTERN.search(candidate.stem):
                candidate.role_from_name = "mask"
    _reset_roles(candidates)
    return candidates


def _reset_roles(candidates: Sequence[RasterCandidate]) -> None:
    for candidate in candidates:
        candidate.role = candidate.role_from_name or "image"


def group_by_name_pattern(candidates: Sequence[RasterCandidate]) -> list[list[RasterCandidate]]:
    """Set each candidate's ``name_group``, and return the groups."""
    token_sets = [_get_located_tokens(candidate) for candidate in candidates]
    token_counts = Counter(token for tokens in token_sets for token in tokens)
    min_count = max(2, MIN_TOKEN_FREQUENCY * len(candidates))
    groups = defaultdict(list)
    for candidate, tokens in zip(candidates, token_sets, strict=True):
        frequent_tokens = sorted(token for token in tokens if token_counts[token] >= min_count)
        candidate.name_group = (candidate.file.suffix, candidate.role_from_name, *frequent_tokens)
        groups[candidate.name_group].append(candidate)
    return list(groups.values())


def _get_located_tokens(candidate: RasterCandidate) -> set[tuple[bool, str]]:
    """Return ``(is_in_stem, token)`` for the alphabetic tokens of the path, other than split names."""
    names = [(False, directory) for directory in candidate.directories] + [(True, candidate.stem)]
    return {
        (is_in_stem, token)
        for is_in_stem, name in names
        for token in _extract_alphabetic_tokens(name)
        if token not in path_tokens.SPLIT_TOKENS
    }


def _extract_alphabetic_tokens(name: str) -> list[str]:
    """Return the words of ``name``, without numbers and without identifiers such as ``3fa9c1``."""
    matches = (re.fullmatch(r"\d*(\D+)\d*", part) for part in re.split(r"[\W_]+", name.lower()))
    return [match[1] for match in matches if match]


def classify_by_content(candidates: Sequence[RasterCandidate]) -> None:
    """Assign roles from sampled pixels. This also reclassifies overlay previews that are named like masks."""
    has_named_masks = any(candidate.role_from_name == "mask" for candidate in candidates)
    for group in group_by_name_pattern(candidates):
        if group[0].role_from_name == "image" and has_named_masks:
            continue
        for candidate, is_mask in zip(group, _detect_masks(group), strict=True):
            candidate.role = "mask" if is_mask else "image"
    if len({candidate.role for candidate in candidates}) < 2:  # The images may be line art, or the masks smoothed.
        _reset_roles(candidates)


def _detect_masks(group: Sequence[RasterCandidate]) -> list[bool | None]:
    """Classify a name group from a sample. Read every file only if the sample is mixed and the names give no role."""
    sample = {*group[:2], *sample_evenly(group, SAMPLES_PER_NAME_GROUP)}
    results = {is_mask_like(candidate.file) for candidate in sample} - {None}
    if len(results) > 1 and not group[0].role_from_name:
        return list(map_in_threads(partial(is_mask_like, candidate.file) for candidate in group))
    if results:
        return [any(results)] * len(group)
    return [candidate.role == "mask" for candidate in group]


def is_mask_like(file: SourceFile) -> bool | None:
    """Return whether the file has few distinct values or long runs of equal ones, or None if it is unreadable."""
    try:
        pixels, is_lossy = _read_pixel_sample(file)
    except decoding.MultichannelMaskError:
        return False
    except ImageDecodeError:
        return None
    rows = pixels[:: max(len(pixels) // SAMPLED_ROW_COUNT, 1)]
    starts_run = (rows[:, 1:] != rows[:, :-1]).any(axis=2)
    run_values = np.concatenate([rows[:, 1:][starts_run], rows[:, 0]])
    if len(np.unique(run_values, axis=0)) <= MAX_MASK_VALUE_COUNT:
        return True
    if is_lossy:  # A binary JPEG mask has almost no midtones, and some white.
        return bool(np.mean((rows > 48) & (rows < 207)) < 0.03 and np.mean(rows > 230) > 0.003)
    single_pixel_run_count = (starts_run[:, 1:] & starts_run[:, :-1]).sum()
    return bool(single_pixel_run_count < 0.3 * starts_run.sum())


def _read_pixel_sample(file: SourceFile) -> tuple[np.ndarray, bool]:
    """Return ``[H, W, channels]`` pixels, and whether the file's compression is lossy."""
    if file.suffix not in tiff.TIFF_SUFFIXES:
        mask = decoding.decode_mask(file.read())
        return np.atleast_3d(mask.pixels), mask.is_lossy
    with tiff.open_tiff(file.opener) as page:
        top, left = (max((side - TIFF_WINDOW_SIZE) // 2, 0) for side in page.dataset.shape)
        return page.read((slice(top, top + TIFF_WINDOW_SIZE), slice(left, left + TIFF_WINDOW_SIZE))), page.is_lossy
