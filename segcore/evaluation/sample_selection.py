"""Selects the labeled images on which a trained model is evaluated, and tracks their overlap with its training set."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from segcore.config.parsing import build_config
from segcore.data.bands import IntensityScaler
from segcore.data.dataset import Dataset, SplitDataset
from segcore.data.image_hashing import get_image_ids
from segcore.data.manifest import SPLITS, Manifest
from segcore.data.resolve import PreparedDataset, resolve_dataset
from segcore.data.shards import Sample
from segcore.data.split_validity import find_split_faults
from segcore.errors import UserError
from segcore.evaluation.dataset_compatibility import check_dataset_compatibility
from segcore.inference.trained_model import TrainedModel
from segcore.labels import IGNORE_INDEX
from segcore.runs import provenance
from segcore.runs.run import Run
from segcore.runs.sweep import Sweep
from segcore.storage import StoragePathLike


@dataclass(frozen=True)
class SampleSelection:
    """A subset of a prepared dataset.

    Attributes:
        name: The name of a split, ``all``, or ``unseen`` for the images that the model was not trained on.
        indices: The selected sample indices of each split.
        train_overlap_count: The number of selected images that the model was trained on, or None if it is unknown.
        is_training_data: Whether the model was trained on this dataset's train split.
    """

    name: str
    indices: dict[str, np.ndarray]
    train_overlap_count: int | None
    is_training_data: bool

    def __len__(self) -> int:
        return sum(len(indices) for indices in self.indices.values())

    def find_faults(self, dataset: PreparedDataset) -> list[str]:
        """Return a warning for each property of the selection that makes its scores unreliable."""
        return find_split_faults(*dataset, self.name, self.indices, check_train=self.is_training_data)

    def get_groups(self, dataset: PreparedDataset) -> list[str | None]:
        """Return the group of each selected image."""
        groups = []
        for split, indices in self.indices.items():
            split_groups = dataset.manifest.get_groups(split)
            groups += [split_groups[index] for index in indices]
        return groups

    def get_split_names(self, dataset: PreparedDataset, train_ids: np.ndarray) -> list[str]:
        """Return the split of each selected image.

        A train and val split that segcore generated for another dataset says nothing about this model. Those images
        are named ``train`` if their ID is in ``train_ids``, and ``unseen`` otherwise.
        """
        has_unrelated_splits = not self.is_training_data and dataset.manifest.held_out
        names = []
        for split, indices in self.indices.items():
            if has_unrelated_splits and split != "test":
                train_mask = np.isin(get_image_ids(*dataset, split)[indices], train_ids)
                names += ["train" if is_train else "unseen" for is_train in train_mask]
            else:
                names += [split] * len(indices)
        return names


def select_samples(
    model: TrainedModel, data: StoragePathLike | None, classes: str | None, split: str | None
) -> tuple[PreparedDataset, SampleSelection, bool]:
    """Resolve the arguments ``data``, ``classes`` and ``split`` of ``segcore.evaluate``.

    Returns:
        The dataset, the selected samples, and whether the dataset is the run's and has changed since training.

    Raises:
        UserError: The dataset cannot be found, or does not have ``split``.
    """
    if data:
        dataset = resolve_dataset(data, classes, should_log_splits=split in SPLITS)
        return dataset, _select_from_other_dataset(dataset, split, read_model_train_ids(model)), False

    dataset, has_changed = _resolve_run_dataset(model)
    if split == "all" and model.spec.config.get("train_images"):
        # split=all includes the training images that `train_images` excluded.
        config = build_config(model.spec.config | {"train_images": None})
        full_manifest = Manifest.find(dataset.path) or dataset.manifest
        dataset = PreparedDataset(dataset.path, full_manifest).select_subset(config)
    if has_changed:
        selection = _select_from_other_dataset(dataset, split or "val", read_model_train_ids(model))
    else:
        selection = _select_from_run_dataset(dataset, split or "val", model)
    return dataset, selection, has_changed


def read_model_train_ids(model: TrainedModel) -> np.ndarray:
    """Return the IDs of the images that ``model`` was trained on, including those of its ``init`` runs."""
    return provenance.find_trained_image_ids(model.source_path, model.provenance_tensors)


def make_sample_readers(
    model: TrainedModel, dataset: PreparedDataset, selection: SampleSelection
) -> list[Callable[[], Sample]]:
    """Return a function for each selected sample that reads it with the class indices and scaling of ``model``.

    Raises:
        UserError: The dataset is incompatible with ``model``.
    """
    directory, manifest = dataset
    check_dataset_compatibility(model.spec, manifest)
    label_mapping = np.full(256, IGNORE_INDEX, np.uint8)
    label_mapping[: len(manifest.names)] = [model.classes.index(name) for name in manifest.names]
    scaler = model.spec.scaler
    if not scaler.white_level and not scaler.bands:  # An 8-bit model reads 16-bit data with the data's white level.
        scaler = IntensityScaler(manifest.white_level)
    scaled_dataset = Dataset(directory, manifest.with_scaler(scaler))

    def read_sample(samples: SplitDataset, index: int) -> Sample:
        sample = samples[index]
        return sample._replace(mask=label_mapping[sample.mask])

    readers: list[Callable[[], Sample]] = []
    for split, indices in selection.indices.items():
        samples = scaled_dataset.get_split(split)
        readers += [partial(read_sample, samples, index) for index in indices]
    return readers


def _resolve_run_dataset(model: TrainedModel) -> tuple[PreparedDataset, bool]:
    """Return the dataset that the run of ``model`` was trained on, and whether it has changed since."""
    if model.source_path.is_file() or Sweep(model.source_path).exists():
        raise UserError(f"{model.source_path} is a checkpoint file or a sweep, so it has no default data. Pass --data.")
    run = Run(model.source_path)
    info = run.read_info()
    dataset = provenance.find_training_data(run)
    if not dataset:
        raise UserError(f"The data of {run} was not found at {info.config['data']}. Pass its current path as --data.")
    if dataset.manifest.fingerprint == info.fingerprint:
        return dataset, False
    train_ids = read_model_train_ids(model)
    are_all_ids_known = provenance.UNKNOWN_IMAGES_ID not in train_ids
    if are_all_ids_known and not np.isin(get_image_ids(*dataset, "train"), train_ids).any():
        raise UserError(
            f"{info.config['data']} no longer contains any image that this run was trained on. "
            "To evaluate on it anyway, pass it as --data."
        )
    return dataset, True


def _select_from_run_dataset(dataset: PreparedDataset, split: str, model: TrainedModel) -> SampleSelection:
    manifest = dataset.manifest
    splits = list(manifest.splits) if split == "all" else [split]
    indices = {name: np.arange(manifest.get_split(name).images) for name in splits}
    # The manifest gives the overlap without hashing images, unless a setting changed the set of training images.
    overlap_count: int | None = sum(
        len(indices[name]) if name == "train" else manifest.count_train_duplicates(name) for name in splits
    )
    config = model.spec.config
    # The teacher that made pseudo-labels may have been trained on these images too.
    if manifest.pseudo_labels or any(config.get(key) for key in ("init", "folds", "train_images")):
        image_ids = np.concatenate([get_image_ids(*dataset, name) for name in splits])
        min_overlap_count = 0 if config.get("train_images") else overlap_count
        overlap_count = provenance.count_leaked_images(image_ids, read_model_train_ids(model), min_overlap_count)
    return SampleSelection(split, indices, overlap_count, is_training_data=True)


def _select_from_other_dataset(dataset: PreparedDataset, split: str | None, train_ids: np.ndarray) -> SampleSelection:
    """Select ``split``. The default is the source's val split, or else the images that are not in ``train_ids``."""
    manifest = dataset.manifest
    if split is None and "val" in manifest.splits and not manifest.held_out:
        split = "val"
    if split is None:  # The test split is used only on request, or if it is the only split.
        splits = [name for name in manifest.splits if name != "test"] or ["test"]
    else:
        splits = list(manifest.splits) if split == "all" else [split]
    image_ids = {name: get_image_ids(*dataset, name) for name in splits}
    indices = {name: np.arange(len(image_ids[name])) for name in splits}
    selection_name = split or "all"

    if split is None:
        unseen_indices = {name: np.flatnonzero(~np.isin(image_ids[name], train_ids)) for name in splits}
        unseen_count = sum(map(len, unseen_indices.values()))
        if 0 < unseen_count < sum(map(len, image_ids.values())):
            indices = {name: unseen_indices[name] for name in splits if len(unseen_indices[name])}
            is_whole_val_split = list(indices) == ["val"] and unseen_count == len(image_ids["val"])
            selection_name = "val" if is_whole_val_split else "unseen"

    selected_ids = np.concatenate([image_ids[name][indices[name]] for name in indices])
    overlap_count = provenance.count_leaked_images(selected_ids, train_ids)
    is_training_data = "train" in manifest.splits and bool(np.isin(get_image_ids(*dataset, "train"), train_ids).all())
    return SampleSelection(selection_name, indices, overlap_count, is_training_data)
