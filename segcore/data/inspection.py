"""Summarizes a prepared dataset, for ``segcore inspect``."""

from typing import Any, TypedDict, cast

from segcore.data import perceptual_hash
from segcore.data.dataset import Dataset
from segcore.data.manifest import Manifest
from segcore.data.sample_statistics import load_statistics
from segcore.data.split_validity import find_split_faults

MAX_NEAR_DUPLICATE_EXAMPLES = 5


class SplitSummary(TypedDict):
    images: int
    pixels: dict[str, int]  # The pixel count of each class.
    ignored: int  # The number of pixels without a label.
    missing: list[str]  # The classes that have no pixels in the split.
    sizes: dict[str, int]  # The image count for each "HxW", most common first.
    groups: int
    shards: int


class NearDuplicates(TypedDict):
    images: int  # The number of images that have a near-duplicate in the training split.
    examples: list[list[str]]  # Each pair has the name of an image and the name of its training near-duplicate.


class DatasetSummary(TypedDict):
    """The result of ``segcore.inspect``. The keys from ``format`` to ``input_record`` are those of the manifest."""

    classes: list[str]
    colours: list[list[int]]
    splits: dict[str, SplitSummary]
    format: int
    fingerprint: str
    layout: str
    mean: list[float]
    std: list[float]
    white_level: int | None
    resize: list[int] | None
    duplicates: list[list[str]]
    notes: list[str]
    revision: int
    held_out: bool
    bands: dict[str, Any] | None
    val_share: float
    group_by: str | None
    input_record: dict[str, Any]
    split_faults: dict[str, list[str]]  # The keys of this and of `near_duplicates` are split names other than "train".
    near_duplicates: dict[str, NearDuplicates]


def summarize_dataset(dataset: Dataset) -> DatasetSummary:
    manifest = dataset.manifest
    held_out_splits = [name for name in manifest.splits if name != "train"]
    summary = {
        "classes": manifest.names,
        "colours": [list(class_info.colour) for class_info in manifest.classes],
        "splits": {name: _summarize_split(manifest, name) for name in manifest.splits},
        **manifest.model_dump(mode="json", exclude={"classes", "splits", "plan", "table", "pseudo_labels"}),
        "split_faults": {name: find_split_faults(dataset.directory, manifest, name) for name in held_out_splits},
        "near_duplicates": _find_near_duplicates(dataset, held_out_splits),
    }
    return cast(DatasetSummary, summary)


def _summarize_split(manifest: Manifest, name: str) -> SplitSummary:
    split = manifest.splits[name]
    pixel_counts = dict(zip(manifest.names, split.pixels, strict=True))
    return SplitSummary(
        images=split.images,
        pixels=pixel_counts,
        ignored=split.ignored,
        missing=[class_name for class_name, count in pixel_counts.items() if not count],
        sizes=dict(sorted(split.sizes.items(), key=lambda item: -item[1])),
        groups=len(set(manifest.get_groups(name)) - {None}),
        shards=len(split.shards),
    )


def _find_near_duplicates(dataset: Dataset, held_out_splits: list[str]) -> dict[str, NearDuplicates]:
    """Return an entry for each of ``held_out_splits`` that has near-duplicates of training images."""
    if "train" not in dataset.manifest.splits or not held_out_splits:
        return {}
    train_samples = dataset.get_split("train")
    train_hashes = load_statistics(dataset.directory, dataset.manifest, "train").hashes
    near_duplicates = {}
    for name in held_out_splits:
        hashes = load_statistics(dataset.directory, dataset.manifest, name).hashes
        train_index_by_index = dict(perceptual_hash.find_matches(hashes, train_hashes).tolist())
        if not train_index_by_index:
            continue
        samples = dataset.get_split(name)
        examples = [
            [samples[index].name, train_samples[train_index].name]
            for index, train_index in list(train_index_by_index.items())[:MAX_NEAR_DUPLICATE_EXAMPLES]
        ]
        near_duplicates[name] = NearDuplicates(images=len(train_index_by_index), examples=examples)
    return near_duplicates
