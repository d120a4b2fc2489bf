"""Pairs images with masks by the tokens of their paths.

Strict keys are tried before loose ones. No key omits a number, so differently numbered files are never paired.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import product

from segcore.data.prepare.discovery import path_tokens
from segcore.data.prepare.discovery.file_classification import RasterCandidate, group_by_name_pattern

KeyFunction = Callable[[RasterCandidate], Hashable]
Tokens = tuple[str, ...]

MIN_ROLE_TOKEN_FREQUENCY = 0.1  # The fraction of the images, or of the masks, that must have a role-specific token.
_ROLE_TOKENS = path_tokens.MASK_TOKENS | path_tokens.IMAGE_TOKENS


@dataclass
class Pairing:
    """The state of pairing.

    Attributes:
        masks_by_image: An image has several masks if each object has its own file.
        ambiguous: Groups that share a key but have several images or several masks.
        unmatched: The files that no key has paired yet.
    """

    masks_by_image: dict[RasterCandidate, list[RasterCandidate]] = field(default_factory=dict)
    ambiguous: list[list[RasterCandidate]] = field(default_factory=list)
    unmatched: list[RasterCandidate] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return bool(self.masks_by_image) and not self.unmatched and not self.ambiguous

    def match(self, *key_functions: KeyFunction) -> None:
        """Pair the unmatched files for which all ``key_functions`` give equal values."""
        groups = defaultdict(list)
        for candidate in self.unmatched:
            groups[tuple(get_key(candidate) for get_key in key_functions)].append(candidate)
        self.unmatched = []
        for group in groups.values():
            images, masks = partition_images_and_masks(group)
            named_images = [image for image in images if image.role_from_name == "image"]
            if len(images) > 1 and len(named_images) == 1:
                self.unmatched += [image for image in images if image is not named_images[0]]
                images = named_images
            if not images or not masks:
                self.unmatched += images + masks
            elif len(images) == len(masks) == 1:
                self.masks_by_image[images[0]] = masks
            else:
                self.ambiguous.append(images + masks)


def partition_images_and_masks(
    candidates: Sequence[RasterCandidate],
) -> tuple[list[RasterCandidate], list[RasterCandidate]]:
    images = [candidate for candidate in candidates if candidate.role == "image"]
    masks = [candidate for candidate in candidates if candidate.role == "mask"]
    return images, masks


def pair_images_with_masks(candidates: Sequence[RasterCandidate]) -> Pairing:
    pairing = Pairing(unmatched=list(candidates))
    pairing.match(_get_split_tokens, _get_directory_tokens, lambda candidate: candidate.stem)
    pairing.match(_get_split_tokens, _get_directory_tokens, _get_stem_tokens)
    if not _has_splits_for_both_roles(pairing.unmatched):
        pairing.match(_get_directory_tokens, _get_stem_tokens)
    if not pairing.masks_by_image and not pairing.ambiguous:
        instance_pairing = Pairing(unmatched=pairing.unmatched)
        _match_instance_masks(instance_pairing)
        if 2 * _count_unmatched_masks(instance_pairing) < _count_unmatched_masks(pairing):
            return instance_pairing
        pairing = _match_dissimilar_names(pairing.unmatched) or pairing
    _match_instance_masks(pairing)
    return pairing


def _get_split_tokens(candidate: RasterCandidate) -> Tokens:
    return tuple(dict.fromkeys(filter(None, map(path_tokens.parse_split_name, candidate.directories))))


def _get_directory_tokens(candidate: RasterCandidate) -> Tokens:
    return tuple(token for name in candidate.directories for token in path_tokens.get_identifier_tokens(name))


def _get_stem_tokens(candidate: RasterCandidate) -> Tokens:
    """Return the tokens of the file name, without role tokens and without a mask's ``_L`` or ``_m`` suffix."""
    tokens = path_tokens.tokenize_name(candidate.stem)
    if candidate.role == "mask" and tokens[-1:] in (("l",), ("m",)) and candidate.stem[-2:-1] in "-_. ":
        tokens = tokens[:-1]
    return tuple(token for token in tokens if token not in _ROLE_TOKENS)


def _has_splits_for_both_roles(candidates: Sequence[RasterCandidate]) -> bool:
    return all(any(map(_get_split_tokens, group)) for group in partition_images_and_masks(candidates))


def _count_unmatched_masks(pairing: Pairing) -> int:
    return sum(candidate.role == "mask" for candidate in pairing.unmatched)


def _match_dissimilar_names(candidates: list[RasterCandidate]) -> Pairing | None:
    """Pair files whose directories or suffixes use unknown words, by ignoring the tokens that only one role has.

    That could pair unrelated leftovers, so it is used only for sources in which no other key has paired anything.
    """
    images, masks = partition_images_and_masks(candidates)
    if not images or not masks:
        return None
    role_directory_tokens = _find_role_specific_tokens(images, masks, _get_directory_tokens)
    role_stem_tokens = _find_role_specific_tokens(images, masks, _get_stem_tokens)
    suffix_lengths: dict[RasterCandidate, int] = {}
    for group in group_by_name_pattern(candidates):
        suffix_lengths |= dict.fromkeys(group, _count_common_suffix_tokens(list(map(_get_stem_tokens, group))))

    def get_directory_key(candidate: RasterCandidate) -> Tokens:
        token_lists = map(path_tokens.get_identifier_tokens, candidate.directories)
        return tuple(token for tokens in token_lists if role_directory_tokens.isdisjoint(tokens) for token in tokens)

    def get_stem_key(candidate: RasterCandidate) -> Tokens:
        return tuple(token for token in _get_stem_tokens(candidate) if token not in role_stem_tokens)

    def get_trimmed_stem_key(candidate: RasterCandidate) -> Tokens:
        tokens = _get_stem_tokens(candidate)[: -suffix_lengths[candidate] or None]
        return tuple(token for token in tokens if token not in role_stem_tokens)

    split_keys = [_get_split_tokens] if _has_splits_for_both_roles(candidates) else []
    for directory_keys, stem_key in product(([get_directory_key], []), (get_stem_key, get_trimmed_stem_key)):
        pairing = Pairing(unmatched=candidates)
        pairing.match(*split_keys, *directory_keys, stem_key)
        match_count = len(pairing.masks_by_image) + len(pairing.ambiguous)
        if 2 * match_count >= min(len(images), len(masks)) and (match_count > 1 or len(images) == 1):
            return pairing
    return None


def _find_role_specific_tokens(
    images: list[RasterCandidate], masks: list[RasterCandidate], get_tokens: Callable[[RasterCandidate], Tokens]
) -> set[str]:
    """Return the non-numeric tokens that are frequent among the images and absent from the masks, or vice versa."""
    result = set()
    for group, other_group in ((images, masks), (masks, images)):
        counts = Counter(token for candidate in group for token in set(get_tokens(candidate)))
        other_tokens = {token for candidate in other_group for token in get_tokens(candidate)}
        min_count = max(MIN_ROLE_TOKEN_FREQUENCY * len(group), min(2, len(group)))
        result |= {
            token for token, count in counts.items() if count >= min_count and not token.isdigit()
        } - other_tokens
    return result


def _count_common_suffix_tokens(stems: list[Tokens]) -> int:
    """Return the number of trailing tokens that all ``stems`` share, leaving each at least one token."""
    count = 0
    while len(stems) > 1 and all(len(stem) > count + 1 and stem[-count - 1] == stems[0][-count - 1] for stem in stems):
        count += 1
    return count


def _match_instance_masks(pairing: Pairing) -> None:
    """Assign per-object masks: those in a directory of one image, and those that append a number to its name."""
    images, masks = partition_images_and_masks(pairing.unmatched)
    if not masks:
        return
    images_by_directory = defaultdict(list)
    images_by_name = defaultdict(list)
    for image in (*images, *pairing.masks_by_image):
        split = _get_split_tokens(image)
        directory = _get_directory_tokens(image)
        images_by_directory[split, directory].append(image)
        images_by_name[split, directory + _get_stem_tokens(image)].append(image)

    unpaired_images = set(images)
    remaining_masks = []
    for mask in masks:
        split = _get_split_tokens(mask)
        directory = _get_directory_tokens(mask)
        stem = _get_stem_tokens(mask)
        is_numbered = bool(stem) and stem[-1].isdigit()
        matches = images_by_directory.get((split, directory), []) if directory else []
        if len(matches) != 1:
            prefixes = [directory + stem[:-count] for count in (1, 2) if is_numbered and len(stem) > count]
            matches = next(filter(None, (images_by_name.get((split, name)) for name in (directory, *prefixes))), [])
        # A name such as `a_mask_1` adds to an image that `a_mask` has already been paired with.
        is_additional = is_numbered and not path_tokens.MASK_TOKENS.isdisjoint(
            path_tokens.tokenize_name(mask.stem)[-2:-1]
        )
        if len(matches) == 1 and (matches[0] in unpaired_images or is_additional):
            pairing.masks_by_image.setdefault(matches[0], []).append(mask)
        else:
            remaining_masks.append(mask)
    pairing.unmatched = [image for image in images if image not in pairing.masks_by_image] + remaining_masks
