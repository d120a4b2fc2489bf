"""Loads and caches the inputs of planning, so that the trials of a sweep read or compute each of them once."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from segcore.config import user_code
from segcore.config.schema import Config
from segcore.config.user_code import CustomCode
from segcore.data.image_hashing import get_image_ids
from segcore.data.manifest import Manifest
from segcore.data.resize_spec import ResizeSpec
from segcore.data.resolve import PreparedDataset, resolve_dataset
from segcore.data.split_validity import find_split_faults
from segcore.planning.dataset_statistics import DatasetStatistics, compute_dataset_statistics
from segcore.planning.hardware import Hardware
from segcore.planning.initial_weights import read_init_weights
from segcore.runs import provenance


class PlanningContext:
    """Provides the datasets, ``init`` weights, custom code and hardware that configs refer to.

    Args:
        code_by_name: The callables that the user passed, by the names that replace them in the settings.
        detect_hardware: Returns the hardware that a config would run on.
    """

    def __init__(self, code_by_name: CustomCode, detect_hardware: Callable[[Config], Hardware]) -> None:
        self.code_by_name = dict(code_by_name)
        self.read_init_weights = cache(read_init_weights)
        self._resolve_full_dataset = cache(resolve_dataset)
        self._detect_hardware = detect_hardware
        self._hardware_cache: dict[tuple, Hardware] = {}
        self._statistics_cache: dict[tuple, DatasetStatistics] = {}
        self._split_fault_cache: dict[tuple, list[str]] = {}
        self._image_id_cache: dict[tuple, tuple[np.ndarray, np.ndarray]] = {}

    def resolve_dataset(self, config: Config) -> PreparedDataset:
        """Return the dataset of ``config``, prepared if necessary, with its fold and ``train_images`` limit applied."""
        dataset = self._resolve_full_dataset(config.data, config.classes, config.cache_gb)
        return dataset.select_subset(config)

    def load_custom_code(self, config: Config) -> CustomCode:
        """Return the custom code of ``config`` by setting. The user must have passed its names explicitly."""
        import_paths = user_code.find_import_paths(config.to_flat_dict())
        for import_path in import_paths.values():
            if import_path not in self.code_by_name:
                self.code_by_name[import_path] = user_code.import_code(import_path)
        return {key: self.code_by_name[import_path] for key, import_path in import_paths.items()}

    def get_hardware(self, config: Config) -> Hardware:
        key = config.device, config.workers, config.cpus, config.gpus, config.precision, bool(config.minutes)
        if key not in self._hardware_cache:
            self._hardware_cache[key] = self._detect_hardware(config)
        return self._hardware_cache[key]

    def get_dataset_statistics(self, config: Config) -> DatasetStatistics:
        """Return the dataset's statistics. They are always those of fold 0, so that all folds get the same plan."""
        dataset = self.resolve_dataset(config.model_copy(update={"fold": 0}))
        key = dataset.manifest.fingerprint, config.resize, config.folds, config.train_images
        if key not in self._statistics_cache:
            statistics = compute_dataset_statistics(*dataset, config.resize, config.cache_gb)
            self._statistics_cache[key] = _add_pseudo_labeled_images(statistics, dataset.manifest, config)
        return self._statistics_cache[key]

    def get_split_faults(self, config: Config, dataset: PreparedDataset) -> list[str]:
        key = dataset.manifest.fingerprint, config.folds, config.fold, config.stratify_folds, config.train_images
        if key not in self._split_fault_cache:
            self._split_fault_cache[key] = find_split_faults(*dataset)
        return self._split_fault_cache[key]

    def get_train_and_val_ids(self, dataset: PreparedDataset) -> tuple[np.ndarray, np.ndarray]:
        """Return the image IDs of the training split and of the validation split."""
        train_rows = tuple(dataset.manifest.get_split("train").selected_rows or ())
        val_rows = tuple(dataset.manifest.get_split("val").selected_rows or ())
        key = dataset.manifest.fingerprint, train_rows, val_rows
        if key not in self._image_id_cache:
            self._image_id_cache[key] = provenance.get_train_image_ids(dataset), get_image_ids(*dataset, "val")
        return self._image_id_cache[key]


def _add_pseudo_labeled_images(statistics: DatasetStatistics, manifest: Manifest, config: Config) -> DatasetStatistics:
    """Add any pseudo-labeled images to the size of the training set. Only true labels determine the other fields."""
    if not manifest.pseudo_labels:
        return statistics
    split = manifest.pseudo_labels.split
    image_count = statistics.train_image_count + split.images
    return replace(
        statistics,
        train_image_count=image_count,
        min_image_count=image_count,  # The plan must not set `train_images`, which would drop only true labels.
        train_pixels=statistics.train_pixels + split.count_input_pixels(ResizeSpec(config.resize or manifest.resize)),
    )
