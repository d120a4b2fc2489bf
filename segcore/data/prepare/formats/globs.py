"""Reads the files that ``--images`` and ``--masks`` select."""

import fnmatch
import re
from collections.abc import Sequence

from segcore.data.io.files import SourceFile
from segcore.data.prepare.discovery import file_classification
from segcore.data.prepare.discovery.pairing import pair_images_with_masks
from segcore.data.prepare.formats import directories
from segcore.data.prepare.options import PrepareOptionError
from segcore.data.prepare.source import Source
from segcore.errors import UserError
from segcore.storage import StoragePath, parse_storage_path

_WILDCARD_PATTERNS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def filter_by_glob(files: Sequence[SourceFile], glob: str, option_name: str) -> list[SourceFile]:
    """Return the files that ``glob`` matches, or whose directory it matches.

    The glob may be relative to the source or to the working directory. Failing both, it may match at any depth.
    """
    relative_pattern = _compile_glob(glob)
    absolute_pattern = _compile_glob(str(parse_storage_path(glob)))

    def is_match(file: SourceFile) -> bool:
        if relative_pattern.fullmatch(str(file)):
            return True
        is_outside_archive = isinstance(file.container, StoragePath)
        return is_outside_archive and bool(absolute_pattern.fullmatch(f"{file.container}/{file.entry.path}"))

    matches = list(filter(is_match, files))
    if not matches:
        nested_pattern = _compile_glob(f"**/{glob}")
        matches = [file for file in files if nested_pattern.fullmatch(str(file))]
    if not matches:
        example = files[len(files) // 2]
        raise UserError(f"{option_name} {glob} matches no file of the source, whose paths are like {example}.")
    return matches


def _compile_glob(glob: str) -> re.Pattern[str]:
    parts = re.split(r"(\*\*/|\*\*|\*|\?|\[[^]/]+])", glob.removeprefix("./").rstrip("/"))
    return re.compile("".join(map(_translate_glob_part, parts)) + "(?:/.*)?", re.DOTALL)


def _translate_glob_part(part: str) -> str:
    """Return the regular expression for a wildcard, for text, or for brackets, which may be a class or literal."""
    if part in _WILDCARD_PATTERNS:
        return _WILDCARD_PATTERNS[part]
    if not re.fullmatch(r"\[[^]/]+]", part):
        return re.escape(part)
    character_class = fnmatch.translate(part)[:-2]  # This removes its end anchor.
    return f"(?:{re.escape(part)}|{character_class})"


def read(
    files: Sequence[SourceFile], images: Sequence[SourceFile] | None, masks: Sequence[SourceFile] | None
) -> Source:
    """Pair ``images`` with ``masks``. If one of the two is None, it is detected among the other ``files``."""
    selected_role, other_role = ("image", "mask") if masks is None else ("mask", "image")
    selected_files = set(masks or images or ())
    other_files = set(images) if images and masks else set(files)
    candidates = file_classification.classify_by_name(
        [file for file in files if file.is_image and (file in selected_files or file in other_files)]
    )
    if not (images and masks):
        file_classification.classify_by_content(candidates)
        candidates = [item for item in candidates if item.file in selected_files or item.role == other_role]
    for candidate in candidates:
        candidate.role = selected_role if candidate.file in selected_files else other_role
    if len({candidate.role for candidate in candidates}) < 2:
        raise PrepareOptionError(
            f"The selected files are not both images and masks.\n{directories.EXPLICIT_PAIRING_HINT}"
        )
    return directories.build_source_from_pairing(
        candidates, pair_images_with_masks(candidates), directories.LAYOUT_NAME
    )
