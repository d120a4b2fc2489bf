"""A planned and validated run, in the form that is sent to its workers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
import yaml

from segcore import models
from segcore.config.schema import Config, ResolvedConfig
from segcore.config.user_code import CustomCode
from segcore.data.manifest import Manifest
from segcore.data.shared_storage import copy_to_shared_storage
from segcore.errors import UserError
from segcore.models.base import SegmentationModel
from segcore.runs import checkpoint_format
from segcore.runs.checkpoint_format import ModelSpec
from segcore.runs.model_code import write_model_code
from segcore.runs.run import Run, RunInfo
from segcore.storage import LocalPath, S3Path, StoragePath, parse_storage_path
from segcore.training.losses import Criterion, CrossEntropyDiceLoss, CustomLoss
from segcore.training.schedule import Schedule
from segcore.training.transfer import load_matching_weights

logger = logging.getLogger(__name__)

# These settings select where a run is tracked. They are the only ones that are updated after the run has ended.
_TRACKING_SETTINGS = ("name", "track", "experiment")


@dataclass(frozen=True)
class Job:
    """Everything that a worker needs in order to train one run.

    Attributes:
        config: The resolved settings.
        run: The run's directory.
        data_path: The directory of the prepared dataset.
        manifest: The manifest of that dataset.
        base_spec: The model's specification. ``spec`` adds ``config`` to it.
        base_info: The run's record. ``info`` adds ``config`` to it.
        custom_code: The user's callables, keyed by setting.
        stored_info: The record that was stored when the job was planned, or None for a new run.
        initial_weights: The serialized ``init`` or pretrained weights, until ``write_run_files`` moves them to the
            run's directory, where the workers read them.
        train_image_ids: The IDs of the images that the weights are trained on, until ``write_run_files`` stores them.
        gpu_fraction: The fraction of a GPU that a sweep assigned to each worker. If 0, ``config.gpus`` applies.
        has_compile_failed: Whether automatic compilation failed in an earlier attempt.
    """

    config: ResolvedConfig
    run: Run
    data_path: StoragePath
    manifest: Manifest
    base_spec: ModelSpec
    base_info: RunInfo
    custom_code: CustomCode
    stored_info: RunInfo | None = None
    initial_weights: bytes | None = None
    train_image_ids: np.ndarray | None = None
    gpu_fraction: float = 0
    has_compile_failed: bool = False

    @cached_property
    def spec(self) -> ModelSpec:
        return self.base_spec.model_copy(update={"config": self.config.to_flat_dict()})

    @cached_property
    def info(self) -> RunInfo:
        return self.base_info.model_copy(update={"config": self.config.to_flat_dict()})

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.config, self.manifest.get_split("train").images)

    @property
    def has_ended(self) -> bool:
        """Whether the run has a stored result for this job's number of steps."""
        return bool(self.run.read_result()) and self.run.read_info().config["steps"] == self.config.steps

    @property
    def custom_loss(self) -> Callable | None:
        return self.custom_code.get("loss.function")

    def count_pixels(self, split: str) -> int:
        """Return the total pixel count of the images of ``split``, after ``resize`` or ``shrink``."""
        return self.manifest.get_split(split).count_input_pixels(self.spec.resize_spec)

    def build_loss(self, device: torch.device) -> Criterion:
        if self.custom_loss:
            return CustomLoss(self.custom_loss, device)
        return CrossEntropyDiceLoss(self.config.loss, self.manifest.get_split("train"), device)

    def create_network(self, is_resuming: bool) -> SegmentationModel:
        """Create the seeded network. Unless ``is_resuming``, load its ``init`` or pretrained weights, if any."""
        torch.manual_seed(self.config.seed)
        network = build_network(self.spec, self.config, self.custom_code.get("model"), download=False)
        has_initial_weights = self.config.init or models.has_pretrained_weights(self.spec.model, self.spec.model_args)
        if has_initial_weights and not is_resuming:
            self._load_initial_weights(network)
        return network

    def _load_initial_weights(self, network: SegmentationModel) -> None:
        path = self.run.initial_weights_path
        source_spec, tensors = checkpoint_format.parse_checkpoint(self.initial_weights or path.read(), path)
        if self.config.init:
            weights = checkpoint_format.filter_by_prefix("model.", tensors)
            load_matching_weights(network, self.spec.names, source_spec, weights)
        elif encoder := network.get_pretrained_encoder():
            encoder.load_state_dict(checkpoint_format.filter_by_prefix("model.encoder.", tensors))

    def with_steps(self, steps: int, validate_every: int) -> "Job":
        """Return a copy of the job in which ``steps`` replaces the ``minutes`` setting."""
        config = self.config.model_copy(update={"steps": steps, "minutes": None, "validate_every": validate_every})
        return replace(self, config=config)

    def with_gpu_fraction(self, fraction: float) -> "Job":
        """Return the job for a worker that has ``fraction`` of a GPU, or none. The stored settings do not change."""
        return replace(self, gpu_fraction=fraction)

    def with_shared_data(self) -> "Job":
        """Return a job whose dataset other nodes can read. A local dataset is uploaded if ``storage`` is on S3."""
        storage = parse_storage_path(self.config.storage)
        if not (isinstance(self.data_path, LocalPath) and isinstance(storage, S3Path)):
            return self
        data_path = copy_to_shared_storage(self.data_path, storage)
        base_info = self.base_info.model_copy(update={"data": str(data_path)})
        return replace(self, data_path=data_path, base_info=base_info)

    def write_run_files(self) -> "Job":
        """Create the run's directory, or update its record. The caller must hold the run's lease.

        Returns:
            A copy of the job without ``initial_weights`` and ``train_image_ids``, which are now in that directory.

        Raises:
            UserError: If the stored record has changed since the job was planned.
        """
        run = self.run
        stored_info = run.read_info() if run.exists() else None
        if stored_info != self.stored_info:
            raise UserError(f"Another job has changed {run} since this command started. Run the command again.")

        info = self.info
        has_ended = self.has_ended
        if stored_info and has_ended:  # The record must keep describing how the run was trained.
            config = stored_info.config | {key: info.config[key] for key in _TRACKING_SETTINGS}
            info = stored_info.model_copy(update={"config": config, "val_trained_on": info.val_trained_on})
        else:
            run.delete_result()
        if info != stored_info:
            run.write_record(info)
            config_yaml = yaml.safe_dump(info.config, sort_keys=False, allow_unicode=True)
            (run.directory / "config.yaml").write(config_yaml.encode())

        if "model" in self.custom_code and not has_ended:
            self._write_model_code()
        if self.train_image_ids is not None:
            run.write_trained_image_ids(self.train_image_ids)
        if self.initial_weights:
            run.initial_weights_path.write(self.initial_weights)
        return replace(self, initial_weights=None, train_image_ids=None)

    def _write_model_code(self) -> None:
        failure_reason = write_model_code(self.run.directory, self.custom_code["model"], self.config.model)
        if failure_reason and self.config.track:
            _warn_once(f"MLflow gets the weights of model={self.config.model} but no model, because {failure_reason}.")


@cache
def _warn_once(message: str) -> None:
    """Log a warning that would otherwise be repeated for each trial of a sweep."""
    logger.warning(message)


def build_network(
    spec: ModelSpec, config: Config, factory: models.ModelFactory | None, download: bool
) -> SegmentationModel:
    """Create the model of ``spec``, and apply the ``save_memory`` and ``encoder_lr`` settings of ``config`` to it.

    ``factory`` and ``download`` are passed to ``models.create``.

    Raises:
        UserError: If the model cannot be created, or does not support one of those settings.
    """
    network = models.create(
        spec.model,
        len(spec.classes),
        bands=spec.scaler.band_count,
        factory=factory,
        download=download,
        **spec.model_args,
    )
    if config.save_memory and not models.enable_activation_checkpointing(network):
        raise UserError(f"save_memory=true requires a dense model. For {config.model}, increase accumulate instead.")
    if config.encoder_lr is not None and not network.get_pretrained_encoder():
        raise UserError(f"encoder_lr={config.encoder_lr:g} requires a pretrained encoder, and {config.model} has none.")
    if config.encoder_lr == 0:
        network.freeze_encoder()
    return network
