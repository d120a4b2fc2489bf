"""Assigns the splits that a source defines, through directory names, file names or split lists."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from segcore.data.io.files import Archive, SourceFile
from segcore.data.prepare.discovery import path_tokens
from segcore.data.prepare.discovery.split_lists import assign_splits_from_lists
from segcore.data.prepare.options import PrepareOptionError
from segcore.data.prepare.source import Source
from segcore.errors import UserError

MAX_LISTED_DIRECTORIES = 5


def assign_source_splits(source: Source, files: Sequence[SourceFile], resplit: bool) -> None:
    """Set the ``split`` of each pair in ``source``, or clear it if ``resplit`` is True.

    Raises:
        UserError: If the splits are contradictory, or if there is a train split and some images are in no split.
    """
    if not source.has_splits:
        _assign_splits_from_directories(source)
        if not any(pair.split for pair in source.pairs):
            _assign_splits_from_file_names(source)
        if not resplit:
            assign_splits_from_lists(source, [file for file in files if file not in source.handled_files])
    if resplit:
        source.pairs = [replace(pair, split=None) for pair in source.pairs]
        source.notes.append("The source's own splits are not used.")

    split_names = {pair.split for pair in source.pairs if pair.split}
    unassigned_pairs = [pair for pair in source.pairs if not pair.split]
    if unassigned_pairs and "train" in split_names:
        raise PrepareOptionError(
            f"Some images are in a train split, and {len(unassigned_pairs):,} are in none, such as "
            f"{unassigned_pairs[0].image}. They may be meant for testing.\nMove them into train, val or test; or list "
            "the images in a pairs.csv with the columns image, mask and split; or pass --resplit to pool them all."
        )
    if unassigned_pairs and split_names:
        source.notes.append(f"The images that are not in {' or '.join(sorted(split_names))} are train.")


def _assign_splits_from_directories(source: Source) -> None:
    """Use the innermost directory that names a split, in the image's path or else in the mask's."""
    files_by_pair = [(pair.file, *pair.mask.files[:1]) for pair in source.pairs]
    is_single_container = len({file.container for files in files_by_pair for file in files}) == 1
    directories_by_pair = [
        [name for file in files for name in reversed(_get_directory_names(file, is_single_container))]
        for files in files_by_pair
    ]
    candidates = {name for names in directories_by_pair for name in names if path_tokens.parse_split_name(name)}
    splits_by_directory = _select_split_directories(candidates)
    for index, (pair, names) in enumerate(zip(source.pairs, directories_by_pair, strict=True)):
        split = next((splits_by_directory[name] for name in names if name in splits_by_directory), None)
        source.pairs[index] = replace(pair, split=pair.split or split)
    if rejected_names := sorted(candidates - splits_by_directory.keys()):
        source.notes.append(
            "These directories are not used as splits, because their names have other words too: "
            f"{', '.join(rejected_names[:MAX_LISTED_DIRECTORIES])}."
        )


def _get_directory_names(file: SourceFile, is_single_container: bool) -> tuple[str, ...]:
    """Return the file's directories, without the root of an archive that was made from one directory."""
    names = file.path.parts[:-1]
    container = file.container
    if is_single_container and isinstance(container, Archive) and container.has_only_top_level_names(names[:1]):
        return names[1:]
    return names


def _select_split_directories(names: set[str]) -> dict[str, str | None]:
    """Map directory names to splits. ``cats_train`` counts only if a name such as ``cats_val`` exists too."""
    splits_by_identifier = defaultdict(set)
    for name in names:
        splits_by_identifier[path_tokens.get_identifier_tokens(name)].add(path_tokens.parse_split_name(name))
    return {
        name: path_tokens.parse_split_name(name)
        for name in names
        if path_tokens.parse_strict_split_name(name)
        or len(splits_by_identifier[path_tokens.get_identifier_tokens(name)]) > 1
    }


def _assign_splits_from_file_names(source: Source) -> None:
    splits = [path_tokens.parse_split_name(pair.file.path.stem) for pair in source.pairs]
    if len(set(splits)) < 2:
        return
    if all(splits):
        source.pairs = [replace(pair, split=split) for pair, split in zip(source.pairs, splits, strict=True)]
        source.notes.append("The splits are taken from the file names.")
        return
    named_pairs = [pair for pair, split in zip(source.pairs, splits, strict=True) if split]
    example = named_pairs[0].image
    if 2 * len(named_pairs) > len(splits) and len(set(splits) - {None}) > 1:
        raise UserError(
            f"Most files have a split in their name, as {example} has, but not all. List the images in a "
            "pairs.csv with the columns image, mask and split."
        )
    source.notes.append(f"File names such as {example} are not used as splits, because most names have no split.")
