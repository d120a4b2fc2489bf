"""Restores a ``Segmenter`` from a run, a sweep or a checkpoint file."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from segcore import models
from segcore.config.user_code import is_import_path
from segcore.errors import UserError
from segcore.inference.ensemble import Ensemble
from segcore.inference.segmenter import Segmenter
from segcore.labels import find_positive_class
from segcore.runs.checkpoint_format import (
    TRAINED_IMAGE_IDS_KEY,
    ModelSpec,
    filter_by_prefix,
    load_checkpoint,
    parse_checkpoint,
)
from segcore.runs.run import CorruptCheckpointError, Run
from segcore.runs.sweep import Sweep
from segcore.runtime.device import select_device, select_precision
from segcore.runtime.memory import disable_malloc_trimming
from segcore.storage import StoragePath, StoragePathLike, parse_storage_path

logger = logging.getLogger(__name__)

MAX_STATE_DICT_ERROR_LENGTH = 500


def read_checkpoint(source: StoragePathLike, weights: str = "best") -> tuple[ModelSpec, dict[str, Tensor]]:
    """Return the model specification and all tensors of a checkpoint.

    Args:
        source: A run directory or a checkpoint file.
        weights: Selects the checkpoint of a run, ``best`` or ``latest``. A run without a best one gives its latest.

    Raises:
        UserError: ``source`` is neither a run with a checkpoint nor a checkpoint file.
        CorruptCheckpointError: The selected checkpoint is damaged.
    """
    path = parse_storage_path(source)
    if weights not in ("best", "latest"):
        raise UserError(f"weights={weights} is invalid: it must be best or latest.")
    if path.is_file():
        return parse_checkpoint(path.read(), path)

    run = Run(path)
    run.read_info()  # This raises UserError if the directory is not a run.
    state = run.read_state()
    if not state.checkpoints:
        raise UserError(f"{run} has no checkpoint yet.")
    checkpoint = state.best if weights == "best" and state.best else state.checkpoints[0]
    try:
        return load_checkpoint(run, checkpoint)
    except CorruptCheckpointError as error:
        alternative = "latest" if weights == "best" else "best"
        raise CorruptCheckpointError(f"{error} Try --weights {alternative}.") from error


def read_weights(source: StoragePathLike, weights: str = "best") -> tuple[ModelSpec, dict[str, Tensor]]:
    """Return the model specification and the network's state dict. The arguments are those of ``read_checkpoint``."""
    spec, tensors = read_checkpoint(source, weights)
    return spec, filter_by_prefix("model.", tensors)


def load_segmenter(
    source: StoragePathLike, *, weights: str, model: str | models.ModelFactory | None, device: str, precision: str
) -> tuple[Segmenter, dict[str, Tensor]]:
    """Load a run, a checkpoint file, or the ensemble of a sweep's best group. ``segcore.load`` documents the arguments.

    Returns:
        The segmenter in eval mode, and the provenance tensors. These hold the IDs of the training images under
        ``TRAINED_IMAGE_IDS_KEY``, if every checkpoint records them.
    """
    source_path = parse_storage_path(source)
    torch_device = select_device(device)
    sweep = Sweep(source_path)
    is_sweep = sweep.exists()
    paths = [run.directory for run in sweep.find_best_group_runs()] if is_sweep else [source_path]

    specs = []
    networks = []
    trained_image_ids = []
    for path in paths:
        spec, tensors = read_checkpoint(path, weights)
        factory = _resolve_custom_factory(spec, model, source)
        specs.append(_migrate_positive_class(spec, path))
        networks.append(_restore_network(spec, filter_by_prefix("model.", tensors), factory))
        if TRAINED_IMAGE_IDS_KEY in tensors:
            trained_image_ids.append(tensors[TRAINED_IMAGE_IDS_KEY])
    if is_sweep:
        _check_same_preprocessing(specs, source)
        logger.info(f"Averaging the {len(paths)} finished runs of {Run(paths[0]).read_info().group}.")

    disable_malloc_trimming()
    network = Ensemble(networks) if len(networks) > 1 else networks[0]
    segmenter = Segmenter(specs[0], network, select_precision(precision, torch_device)).eval().to(torch_device)
    provenance_tensors = {}
    if len(trained_image_ids) == len(paths):
        provenance_tensors[TRAINED_IMAGE_IDS_KEY] = torch.cat(trained_image_ids)
    return segmenter, provenance_tensors


def _resolve_custom_factory(
    spec: ModelSpec, model: str | models.ModelFactory | None, source: StoragePathLike
) -> models.ModelFactory | None:
    """Return the factory ``model`` if ``spec`` describes a custom model, and None for a built-in model."""
    if not is_import_path(spec.model):
        return None
    if model is None:
        raise UserError(
            f"{source} was trained with the custom model {spec.model!r}, and segcore never imports code that a "
            "checkpoint names. If you trust that code, pass it explicitly: --model FILE.py:NAME, or "
            "load(run, model=...)."
        )
    return models.resolve_factory(model) if model else None


def _migrate_positive_class(spec: ModelSpec, path: StoragePath) -> ModelSpec:
    """Add ``positive_class`` to a two-class checkpoint of release 0.4.0 or earlier, which did not record it.

    The class is inferred from the run's validation pixel counts, so it matches the scores that the run reported.
    """
    if spec.positive_class is not None or len(spec.classes) != 2:
        return spec
    run = Run(path.parent.parent if path.is_file() else path)
    best_checkpoint = run.read_state().best if run.exists() else None
    pixel_counts = [1, 0]  # Without validation counts, class 1 is assumed to be the rarer class.
    if best_checkpoint and best_checkpoint.matrix:
        pixel_counts = np.sum(best_checkpoint.matrix, axis=1).tolist()
    return spec.model_copy(update={"positive_class": find_positive_class(spec.names, pixel_counts)})


def _restore_network(spec: ModelSpec, state_dict: dict[str, Tensor], factory: models.ModelFactory | None) -> nn.Module:
    network = models.create(
        spec.model, len(spec.classes), bands=spec.scaler.band_count, factory=factory, download=False, **spec.model_args
    )
    try:
        network.load_state_dict(state_dict)
    except RuntimeError as error:
        details = str(error)[:MAX_STATE_DICT_ERROR_LENGTH]
        raise UserError(f"The weights of {spec.model} do not fit this model: {details}") from error
    return network


def _check_same_preprocessing(specs: Sequence[ModelSpec], source: StoragePathLike) -> None:
    settings = [(spec.mean, spec.std, spec.scaler.white_level, spec.bands, spec.resize_spec) for spec in specs]
    if any(run_settings != settings[0] for run_settings in settings):
        raise UserError(
            f"The best runs of {source} normalize or resize their images differently, so they cannot be averaged. "
            "Pass one of the runs instead."
        )
