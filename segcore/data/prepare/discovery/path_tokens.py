"""Splits path components into tokens, and looks up the role or the split that a token suggests."""

import re
from functools import lru_cache

MASK_TOKENS = frozenset(
    [
        "mask",
        "masks",
        "label",
        "labels",
        "lbl",
        "annotation",
        "annotations",
        "annot",
        "ann",
        "anno",
        "gt",
        "gts",
        "groundtruth",
        "truth",
        "target",
        "targets",
        "seg",
        "segs",
        "segmentation",
        "segmentations",
        "semantic",
        "trimaps",
    ]
)
IMAGE_TOKENS = frozenset(
    [
        "image",
        "images",
        "img",
        "imgs",
        "jpegimages",
        "rgb",
        "input",
        "inputs",
        "frames",
        "photos",
        "sat",
        "original",
        "raw",
    ]
)
FILLER_TOKENS = frozenset(["dir", "ground", "set", "sets", "data", "class", "split", "list", "ids"])
SPLIT_TOKENS = {
    **dict.fromkeys(("train", "training", "trainval", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "ts"), "test"),
}
_KNOWN_TOKENS = MASK_TOKENS | IMAGE_TOKENS | FILLER_TOKENS | SPLIT_TOKENS.keys()
_COMPOUND_TOKEN_PATTERN = re.compile(r"^(train|val|valid|test)(annot|labels?|masks?|images?|imgs?|gt|set|data|list)$")


@lru_cache(maxsize=4096)
def tokenize_name(name: str) -> tuple[str, ...]:
    """Return lowercase words and numbers without leading zeros: ``imagesTr_02`` gives ``("images", "tr", "2")``."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    tokens = (token for word in words for token in _COMPOUND_TOKEN_PATTERN.sub(r"\1 \2", word).split())
    return tuple((token.lstrip("0") or "0") if token.isdigit() else token for token in tokens)


def infer_role(name: str) -> str | None:
    """Return ``"mask"`` or ``"image"`` if a token of ``name`` implies that role."""
    tokens = set(tokenize_name(name))
    if tokens & MASK_TOKENS:
        return "mask"
    return "image" if tokens & IMAGE_TOKENS else None


@lru_cache(maxsize=4096)
def get_identifier_tokens(name: str) -> tuple[str, ...]:
    """Return the tokens of ``name`` that indicate neither a role nor a split."""
    return tuple(token for token in tokenize_name(name) if token not in _KNOWN_TOKENS)


def parse_split_name(name: str) -> str | None:
    """Return the split that a token of ``name`` indicates. A name with both train and val tokens is train."""
    splits = {SPLIT_TOKENS[token] for token in tokenize_name(name) if token in SPLIT_TOKENS}
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


def parse_strict_split_name(name: str) -> str | None:
    """Return the split of a name that has no other words, such as ``train_images``, ``val2017`` or ``testB``."""
    has_other_words = any(len(token) > 1 and not token.isdigit() for token in get_identifier_tokens(name))
    if has_other_words or name.lower() in ("tr", "ts"):
        return None
    return parse_split_name(name)
