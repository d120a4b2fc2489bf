"""Rejects a source that has several sets of masks or of images, and suggests a glob that selects one."""

import posixpath
import shlex
from collections.abc import Sequence

from segcore.data.prepare.discovery.file_classification import RasterCandidate
from segcore.data.prepare.discovery.pairing import Pairing, partition_images_and_masks
from segcore.data.prepare.options import PrepareOptionError
from segcore.errors import format_list

MAX_EXAMPLE_COUNT = 5


def check_unambiguous_pairing(pairing: Pairing) -> None:
    """Raise ``PrepareOptionError`` if the images have several sets of masks, or the masks several sets of images."""
    mask_lists = list(pairing.masks_by_image.values())
    paired_groups = {mask.name_group for masks in mask_lists for mask in masks}
    _, unmatched_masks = partition_images_and_masks(pairing.unmatched)
    other_masks = [mask for mask in unmatched_masks if mask.name_group not in paired_groups]
    if mask_lists and len(other_masks) >= max(2, len(mask_lists) / 2):
        raise _make_error("masks", _select_one_per_group([mask_lists[0][0], *other_masks]))

    if len(pairing.ambiguous) > len(mask_lists):
        images, masks = partition_images_and_masks(pairing.ambiguous[0])
        if len(masks) > 1:
            raise _make_error("masks", _select_one_per_group(masks))
        raise _make_error("images", _select_one_per_group(images))

    # Object counts vary between images. A constant count, or masks with different names, indicates parallel sets.
    multiple_mask_lists = [masks for masks in mask_lists if len(masks) > 1]
    has_constant_count = len(mask_lists) > 2 and len(set(map(len, mask_lists))) == 1
    for masks in multiple_mask_lists:
        if has_constant_count or len({mask.name_group[2:] for mask in masks}) > 1:
            raise _make_error("masks", masks)


def _select_one_per_group(candidates: Sequence[RasterCandidate]) -> list[RasterCandidate]:
    examples: dict[tuple, RasterCandidate] = {}
    for candidate in candidates:
        examples.setdefault(candidate.name_group, candidate)
    return list(examples.values())


def _make_error(option_name: str, examples: Sequence[RasterCandidate]) -> PrepareOptionError:
    first, *others = examples[:MAX_EXAMPLE_COUNT]
    message = (
        f"There are two sets of {option_name} or more, and it is not clear which one to use:"
        f"{format_list([str(example.file) for example in (first, *others)])}\n"
        f"Select one in `segcore prepare`. For the first: --{option_name} {shlex.quote(_suggest_glob(first, others))}"
    )
    if option_name == "masks":
        message += "\nIf each set is one class, list them in a pairs.csv with the columns image, mask and class."
    return PrepareOptionError(message)


def _suggest_glob(candidate: RasterCandidate, others: Sequence[RasterCandidate]) -> str:
    """Return a glob that matches ``candidate`` and not ``others``, from a directory or from the end of its name."""
    other_directories = {name for other in others for name in other.directories}
    unique_directories = [name for name in candidate.directories if name not in other_directories]
    if unique_directories:
        return f"**/{unique_directories[-1]}/**"
    name = candidate.file.path.name
    other_names = [other.file.path.name for other in others]
    prefix_length = len(posixpath.commonprefix([name, *other_names])) % len(name)  # 0 if no character differs.
    suffix = name[max(prefix_length - 1, 0) :]
    if any(other_name.endswith(suffix) for other_name in other_names):  # `_color_mask.png` also ends in `_mask.png`.
        previous_character = name[: -len(suffix)][-1:]
        suffix = ("[0-9]" if previous_character.isdigit() else previous_character) + suffix
    return f"**/*{suffix}"
