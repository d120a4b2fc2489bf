"""Locates a run's training data, and tracks which images its weights were trained on."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath

import numpy as np
from torch import Tensor

from segcore.config.schema import Config
from segcore.data.image_hashing import get_image_ids
from segcore.data.manifest import Manifest
from segcore.data.prepare.builtin_datasets import BUILTIN_DATASETS
from segcore.data.prepare.discovery.class_tables import BUILTIN_TABLES
from segcore.data.resolve import PreparedDataset, resolve_dataset
from segcore.errors import UserError
from segcore.runs.checkpoint_format import TRAINED_IMAGE_IDS_KEY
from segcore.runs.run import Run, RunInfo
from segcore.storage import StoragePath, parse_storage_path

# These sentinels mark an array of image IDs as incomplete. Both arise only from files stored before release 0.3.0.
UNKNOWN_IMAGES_ID = 0  # A run's data or its `init` run no longer exists.
RESIZED_IMAGES_ID = 1  # The shards were resized, and do not record the hashes of the original images.

# A relative `data` path is searched for in the storage, in the project, and one level higher for a sweep's trial.
MAX_ANCESTOR_DEPTH = 3


def resolve_source_paths(config: Config) -> dict[str, str | None]:
    """Return the ``RunInfo`` fields ``source`` and ``table``: ``data`` and ``classes``, with paths made absolute."""
    source = config.data
    if source not in BUILTIN_DATASETS:
        source = str(parse_storage_path(source))
    table = config.classes
    if table is not None and table not in BUILTIN_TABLES:
        table = str(parse_storage_path(table))
    return {"source": source, "table": table}


def find_training_data(run: Run) -> PreparedDataset | None:
    """Return the dataset that ``run`` was trained on, with its fold and ``train_images`` limit applied.

    If no dataset has the run's fingerprint, return the one that is now at its path, or None if there is none.
    """
    info = run.read_info()
    dataset = _find_stored_shards(run, info) or _prepare_from_source(run, info)
    return dataset.select_subset(info.get_config()) if dataset else None


def _find_stored_shards(run: Run, info: RunInfo) -> PreparedDataset | None:
    """Return the shards that the run read, from their recorded path or from the storage's copy in ``.data/``."""
    recorded_path = parse_storage_path(info.data)
    copy_name = f".data/{recorded_path.name}"
    for path in (recorded_path, run.directory.parent / copy_name, run.directory.parent.parent / copy_name):
        with suppress(UserError):
            manifest = Manifest.find(path)
            if manifest and manifest.fingerprint == info.fingerprint:
                return PreparedDataset(path, manifest)
    return None


def _prepare_from_source(run: Run, info: RunInfo) -> PreparedDataset | None:
    """Return the first candidate source that has the run's fingerprint, or else the first that can be read."""
    fallback = None
    for source, table in dict.fromkeys(_iter_candidate_sources(run, info)):
        with suppress(UserError):
            dataset = resolve_dataset(source, table)
            if dataset.manifest.scaler.band_count == 4 and not info.bands:  # The run read RGBA images as RGB.
                dataset = resolve_dataset(source, table, drop_alpha=True)
            if dataset.manifest.fingerprint == info.fingerprint:
                return dataset
            fallback = fallback or dataset
    return fallback


def _iter_candidate_sources(run: Run, info: RunInfo) -> Iterator[tuple[str, str | None]]:
    """Yield possible paths of the data and its class table, which may have been moved together with the run."""
    source = info.config["data"]
    table = info.config["classes"]
    if info.source:
        yield info.source, info.table
    is_relative_path = source not in BUILTIN_DATASETS and "://" not in source and not PurePath(source).is_absolute()
    if is_relative_path:
        ancestor = run.directory
        for _ in range(MAX_ANCESTOR_DEPTH):
            ancestor = ancestor.parent
            has_table = table and table not in BUILTIN_TABLES and (ancestor / table).is_file()
            yield str(ancestor / source), str(ancestor / table) if has_table else table
    yield source, table


def get_train_image_ids(dataset: PreparedDataset) -> np.ndarray:
    """Return the sorted, unique IDs of the training split, of any pseudo-labeled images, and of their teacher's."""
    image_ids = np.unique(get_image_ids(*dataset, "train"))
    if pseudo_labels := dataset.manifest.pseudo_labels:
        pseudo_manifest = dataset.manifest.model_copy(update={"splits": {"train": pseudo_labels.split}})
        image_ids = np.union1d(image_ids, get_image_ids(dataset.path, pseudo_manifest, "train"))
        image_ids = merge_parent_ids(image_ids, np.frombuffer(pseudo_labels.teacher_image_ids, "<i8"))
    has_original_hashes = bool(dataset.manifest.get_split("train").shards[0].sample_keys)
    if dataset.manifest.resize and not has_original_hashes:
        return np.union1d(image_ids, [RESIZED_IMAGES_ID])
    return image_ids


def merge_parent_ids(image_ids: np.ndarray, parent_ids: np.ndarray | None) -> np.ndarray:
    """Return the union of a run's training image IDs and those of its ``init`` run, which are None if unknown."""
    if parent_ids is None:
        parent_ids = np.array([UNKNOWN_IMAGES_ID])
    elif RESIZED_IMAGES_ID in parent_ids and not np.isin(parent_ids, image_ids).all():
        parent_ids = np.append(parent_ids, UNKNOWN_IMAGES_ID)
    return np.union1d(image_ids, parent_ids)


def find_trained_image_ids(origin: StoragePath, tensors: Mapping[str, Tensor]) -> np.ndarray:
    """Return the IDs of the images that a checkpoint's run and all its ``init`` runs were trained on.

    Args:
        origin: The checkpoint file or the run directory.
        tensors: The checkpoint's tensors.
    """
    if TRAINED_IMAGE_IDS_KEY in tensors:
        return tensors[TRAINED_IMAGE_IDS_KEY].numpy()
    return _reconstruct_trained_image_ids(origin)


def _reconstruct_trained_image_ids(origin: StoragePath) -> np.ndarray:
    """Compute the IDs from the run's data, for a checkpoint from before release 0.3.0.

    This may prepare the dataset, which is too expensive for a migration that is applied on every read.
    """
    run = Run(origin.parent.parent if origin.is_file() else origin)
    if not run.exists():
        return np.array([UNKNOWN_IMAGES_ID])
    stored_ids = run.read_trained_image_ids()
    if stored_ids is not None:
        return stored_ids
    info = run.read_info()
    dataset = find_training_data(run)
    if not dataset or dataset.manifest.fingerprint != info.fingerprint:
        return np.array([UNKNOWN_IMAGES_ID])
    image_ids = get_train_image_ids(dataset)
    if not info.config["init"]:
        return image_ids
    parent_path = parse_storage_path(info.config["init"])
    parent_ids = None if parent_path == run.directory else _reconstruct_trained_image_ids(parent_path)
    return merge_parent_ids(image_ids, parent_ids)


def count_leaked_images(
    image_ids: np.ndarray, trained_ids: np.ndarray, duplicate_count: int | None = None
) -> int | None:
    """Return how many of ``image_ids`` are in ``trained_ids``, or None if none are but ``trained_ids`` is incomplete.

    Args:
        image_ids: The IDs of the images that are scored.
        trained_ids: The result of ``find_trained_image_ids``.
        duplicate_count: For a split of the run's dataset, how many of its images the manifest also lists under train.
    """
    count = max(int(np.isin(image_ids, trained_ids).sum()), duplicate_count or 0)
    is_incomplete = UNKNOWN_IMAGES_ID in trained_ids or (RESIZED_IMAGES_ID in trained_ids and duplicate_count is None)
    return None if is_incomplete and not count else count


def format_leakage_warning(leaked_count: int | None, image_count: int) -> str | None:
    """Return the warning for a result of ``count_leaked_images``, or None if no image has leaked."""
    if leaked_count is None:
        return "The training images of these weights are not all known, so they may include some of these images."
    if leaked_count:
        return (
            f"{leaked_count:,} of these {image_count:,} images were trained on, by this run, its init run or its "
            "teacher. This inflates the scores."
        )
    return None
