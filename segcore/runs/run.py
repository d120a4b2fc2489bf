"""A run's directory and its JSON records. The field names of the records are stored keys.

``state.json`` is the only record of which checkpoints are valid, so writing it commits a checkpoint.
"""

from __future__ import annotations

import hashlib
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from segcore.config.parsing import build_config
from segcore.config.schema import ResolvedConfig
from segcore.data.bands import BandRanges
from segcore.errors import Failure
from segcore.labels import ClassInfo
from segcore.metrics import compute_metrics
from segcore.runs.directory import VersionedDirectory
from segcore.runs.migrations import migrate_run_record
from segcore.storage import StoragePath

FORMAT = 3
TRAINED_IMAGE_IDS_FILENAME = "trained-on.bin"

# A row has "step", the metrics at that step, and the Unix "time", which runs before release 0.3.0 lack.
HistoryRow = dict[str, float]


class RunInfo(BaseModel):
    """The content of ``run.json``. Runs of earlier releases may lack the fields that have defaults.

    Attributes:
        config: The resolved flat settings.
        data: The path of the shards that the run read.
        fingerprint: The dataset's fingerprint.
        parameters: The number of trainable parameters. ``parameters_with_statistics`` adds the BatchNorm statistics.
        code: The segcore version that created the run.
        group: The name of the run's group, if it is a trial of a sweep.
        source: The ``data`` setting, with a path made absolute. ``table`` is the same for ``classes``.
        model_args: The model's arguments, including its defaults.
        normalisation: The per-band mean and standard deviation of the input normalization.
        init_checksum: The hash of the ``init`` weights.
        val_trained_on: The number of validation images that the run or its ``init`` run trains on.
        resumed_by: The other segcore versions that have resumed the run.
        pretrained_checksum: The hash of the pretrained weights that the encoder started from.
        plan: The settings that the automatic plan chose, with its reasons.
        bands: The value range of each band, which may be inherited from ``init``.
        minutes: The time budget, if the run had one.
        notes: Warnings about settings that change labels, or that were disabled because they would.
        split_faults: Problems with the validation split.
        positive_class: The index of the foreground class, if there are two classes.
        teacher: The path of the model that wrote the dataset's pseudo-labels, if it has any.
    """

    format: int = FORMAT
    id: str
    config: dict[str, Any]
    data: str
    fingerprint: str
    classes: list[ClassInfo]
    parameters: int
    parameters_with_statistics: int
    code: str
    group: str | None = None
    source: str | None = None
    table: str | None = None
    preset: str | None = None
    model_args: dict[str, Any] | None = None
    normalisation: tuple[list[float], list[float]] | None = None
    init_checksum: str | None = None
    val_trained_on: int | None = None
    resumed_by: list[str] = []
    pretrained_checksum: str | None = None
    plan: list[str] = []
    bands: BandRanges | None = None
    minutes: float | None = None
    expected_seconds: float | None = None
    notes: list[str] = []
    split_faults: list[str] = []
    positive_class: int | None = None
    teacher: str | None = None

    def get_config(self) -> ResolvedConfig:
        return ResolvedConfig.from_config(build_config(self.config))

    def compute_scores(self, confusion_matrix: list[list[int]] | None) -> dict[str, Any]:
        """Return the metrics of a stored confusion matrix over the run's classes. The matrix must not be None."""
        assert confusion_matrix
        class_names = [class_info.name for class_info in self.classes]
        return compute_metrics(class_names, confusion_matrix, self.positive_class)

    def compute_resource_usage(self, checkpoint: Checkpoint) -> dict[str, float | None]:
        """Return the run's time, throughput and peak memory up to ``checkpoint``."""
        return {
            "train_seconds": checkpoint.seconds,
            "images_per_second": checkpoint.step * self.config["batch_size"] / checkpoint.step_seconds,
            "peak_memory_gb": checkpoint.peak_bytes / 1e9 or None,
        }


class Checkpoint(BaseModel):
    """A checkpoint file, and the run's progress when it was written.

    Attributes:
        file: The path relative to the run's directory.
        seconds: The time spent in the training loop, summed over all attempts.
        step_seconds: The part of ``seconds`` that excludes validation and checkpointing.
        peak_bytes: The peak memory of rank 0 over all attempts, or 0 if it was not measured.
        unlogged_loss: The sum of the losses since the last history row.
        matrix: The validation confusion matrix, or None if this step was not validated.
    """

    file: str = ""
    sha256: str = ""
    step: int = 0
    seconds: float = 0
    step_seconds: float = 0
    peak_bytes: int = 0
    unlogged_loss: float = 0
    matrix: list[list[int]] | None = None

    @property
    def is_validated(self) -> bool:
        return self.matrix is not None


class RunState(BaseModel):
    """The content of ``state.json``."""

    checkpoints: list[Checkpoint] = []  # The latest checkpoint is first.
    best: Checkpoint | None = None
    history: list[HistoryRow] = []


class RunResult(BaseModel):
    """The content of ``result.json``, which exists only once the run has ended."""

    status: Literal["finished", "diverged", "stopped"]
    message: str = ""
    hardware: str = ""
    train_matrix: list[list[int]] | None = None


class ObjectMetrics(BaseModel):
    """The content of ``objects.json``, which caches validation metrics of a finished trial's final weights.

    Each is the mean over the classes for which it is defined.
    """

    object_f1: float | None
    detection_rate: float | None
    false_alarm_rate: float | None


class BoundaryMetrics(BaseModel):
    """The content of ``boundaries.json``, which caches a metric of a finished trial's final weights."""

    mean_iou: float  # This is the validation boundary IoU, averaged over the classes.


_RECORD_FILENAMES: dict[type[BaseModel], str] = {
    RunInfo: "run.json",
    RunState: "state.json",
    RunResult: "result.json",
    BoundaryMetrics: "boundaries.json",
    ObjectMetrics: "objects.json",
}


class CorruptCheckpointError(Failure):
    """A checkpoint file is missing, or does not match its checksum."""


class Run(VersionedDirectory):
    """Reads and writes the files in a run's directory."""

    kind = "run"

    @property
    def artifact_directory(self) -> StoragePath:
        return self.directory / "artifacts"

    @property
    def initial_weights_path(self) -> StoragePath:
        """The copy of the ``init`` weights or of a pretrained encoder, which is deleted at the first checkpoint."""
        return self.directory / "start.safetensors"

    def read_info(self) -> RunInfo:
        """Return the migrated ``run.json``. Raise ``UserError`` if it is missing or has a newer format."""
        record = migrate_run_record(self._read_info_json(FORMAT), self.directory)
        return RunInfo(**record | {"format": FORMAT})

    def read_state(self) -> RunState:
        return self._read_record(RunState) or RunState()

    def read_result(self) -> RunResult | None:
        return self._read_record(RunResult)

    def read_object_metrics(self) -> ObjectMetrics | None:
        return self._read_record(ObjectMetrics)

    def read_boundary_metrics(self) -> BoundaryMetrics | None:
        return self._read_record(BoundaryMetrics)

    def _read_record[T: BaseModel](self, record_type: type[T]) -> T | None:
        path = self.directory / _RECORD_FILENAMES[record_type]
        return record_type(**path.read_json()) if path.is_file() else None

    def write_record(self, record: RunInfo | RunState | RunResult | BoundaryMetrics | ObjectMetrics) -> None:
        """Write ``record`` to the file for its type."""
        (self.directory / _RECORD_FILENAMES[type(record)]).write_json(record.model_dump())

    def delete_result(self) -> None:
        (self.directory / _RECORD_FILENAMES[RunResult]).delete()

    def read_trained_image_ids(self) -> np.ndarray | None:
        """Return the IDs of the images that the run and its ``init`` runs train on, or None if they are not stored."""
        path = self.directory / TRAINED_IMAGE_IDS_FILENAME
        return np.frombuffer(path.read(), "<i8").astype(np.int64) if path.is_file() else None

    def write_trained_image_ids(self, image_ids: np.ndarray) -> None:
        (self.directory / TRAINED_IMAGE_IDS_FILENAME).write(image_ids.astype("<i8").tobytes())

    def read_checkpoint_bytes(self, checkpoint: Checkpoint) -> bytes:
        """Return the file's content. Raise ``CorruptCheckpointError`` if it is missing or fails its checksum."""
        path = self.directory / checkpoint.file
        try:
            content = path.read()
        except FileNotFoundError as error:
            raise CorruptCheckpointError(f"The checkpoint {path} is missing.") from error
        if hashlib.sha256(content).hexdigest() != checkpoint.sha256:
            raise CorruptCheckpointError(f"The checkpoint {path} is damaged.")
        return content
