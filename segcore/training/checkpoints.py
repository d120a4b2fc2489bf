"""Writes a run's checkpoints in a background thread, and loads the checkpoint to resume from."""

import hashlib
import logging
import re
import time
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from segcore.data.dataset import SplitDataset
from segcore.errors import Failure
from segcore.inference.segmenter import Segmenter
from segcore.runs import checkpoint_format
from segcore.runs.lease import Lease
from segcore.runs.run import Checkpoint, CorruptCheckpointError, HistoryRow, Run, RunResult, RunState
from segcore.runtime import memory
from segcore.runtime.device import get_device_name
from segcore.training.artifacts import write_artifacts
from segcore.training.distributed import ProcessGroup
from segcore.training.history import TrainingHistory
from segcore.training.job import Job
from segcore.training.optimizers import OptimizerContainer

logger = logging.getLogger(__name__)

MAX_CHECKPOINT_COUNT = 2  # The best checkpoint is kept in addition to these.
_CHECKPOINT_NAME_PATTERN = re.compile(r"(step|best)-\d{8,}-[0-9a-f]{8}\.safetensors")


def load_resume_state(run: Run, verbose: bool) -> tuple[RunState, dict[str, Tensor]]:
    """Load the newest checkpoint of ``run`` that is not corrupt.

    Args:
        run: The run, which may have no checkpoint yet.
        verbose: Whether to log the step, and any corrupt checkpoint.

    Returns:
        The run's state as of that checkpoint, and the checkpoint's tensors, which are empty if there is no checkpoint.

    Raises:
        Failure: If every checkpoint is corrupt.
    """
    state = run.read_state()
    tensors: dict[str, Tensor] = {}
    messages = []
    while state.checkpoints and not tensors:
        try:
            _, tensors = checkpoint_format.load_checkpoint(run, state.checkpoints[0])
        except CorruptCheckpointError as error:
            if len(state.checkpoints) == 1:
                raise Failure(f"{error} There is no earlier checkpoint. Start a new run with another name.") from error
            state.checkpoints.pop(0)
            messages.append(f"{error} Falling back to the previous checkpoint.")
    if state.best:
        try:
            run.read_checkpoint_bytes(state.best)
        except CorruptCheckpointError as error:
            state.best = None
            messages.append(f"{error} The best checkpoint of the remaining steps will replace it.")
    if state.checkpoints:
        step = state.checkpoints[0].step
        state.history = [row for row in state.history if row["step"] <= step]
        messages.append(f"Resuming from step {step}.")
    if verbose:
        for message in messages:
            logger.info(message)
    return state, tensors


class CheckpointManager:
    """Saves the checkpoints and the result of a run.

    Every worker must call these methods, and only rank 0 writes. A checkpoint is written in a background thread while
    training continues. An error in that thread is raised by the next ``save`` or ``wait``.
    """

    def __init__(
        self,
        job: Job,
        lease: Lease,
        state: RunState,
        history: TrainingHistory,
        segmenter: Segmenter,
        optimizers: OptimizerContainer,
        group: ProcessGroup,
    ) -> None:
        self._job = job
        self._lease = lease
        self._state = state
        self._history = history
        self._segmenter = segmenter
        self._optimizers = optimizers
        self._group = group
        self._provenance_tensors: dict[str, Tensor] = {}
        image_ids = job.run.read_trained_image_ids()
        if image_ids is not None:
            self._provenance_tensors[checkpoint_format.TRAINED_IMAGE_IDS_KEY] = torch.from_numpy(image_ids)
        self._last_save_time = time.monotonic()
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def is_save_due(self) -> bool:
        """Return whether ``checkpoint_seconds`` have passed since the last save. Only rank 0 can return True."""
        elapsed_seconds = time.monotonic() - self._last_save_time
        return self._group.is_rank_zero and elapsed_seconds > self._job.config.checkpoint_seconds

    def save(self) -> None:
        """Start writing a checkpoint of the current step. Raise ``DivergenceError`` if its values are not finite."""
        checkpoint = self._history.current
        weights = self._segmenter.network.state_dict()
        weight_sums = torch.stack([tensor.sum() for tensor in weights.values() if tensor.is_floating_point()])
        weights_are_finite = bool(weight_sums.isfinite().all())
        checkpoint.unlogged_loss = self._history.reduce_unlogged_loss(weights_are_finite)
        checkpoint.peak_bytes = max(checkpoint.peak_bytes, memory.get_peak_memory_bytes(self._segmenter.device))
        self._history.update_timers(is_step_time=False)
        if self._group.is_rank_zero:
            self._submit_write(checkpoint, weights)
        self._history.saved_step = checkpoint.step
        self._last_save_time = time.monotonic()

    def wait(self) -> None:
        """Block until the pending checkpoint, if any, is written."""
        pending_write = self._pending_write
        self._pending_write = None
        if pending_write:
            pending_write.result()

    def finish(self, result: RunResult, val: SplitDataset) -> None:
        """Write the artifacts and the ``result`` of a run that has completed all its steps."""
        self.wait()
        (is_best_missing,) = self._group.all_reduce_any(self._group.is_rank_zero and not self._state.best)
        if is_best_missing:  # The stored best checkpoint was corrupt, and no validation has run since the resume.
            self.save()
        if self._group.is_rank_zero:
            self.wait()
            self._lease.check_ownership()
            assert self._state.best
            write_artifacts(self._job.run, self._segmenter.eval(), val, self._history.current, self._state.best)
            self._write_result(result)

    def abort(self, result: RunResult) -> None:
        """Write the ``result`` of a diverged run, and its complete history, which shows how it diverged."""
        if self._group.is_rank_zero:
            self.wait()
            self._lease.check_ownership()
            self._job.run.write_record(self._state)
            self._write_result(result)

    def _write_result(self, result: RunResult) -> None:
        device_name = get_device_name(self._segmenter.device)
        result.hardware = f"{self._group.world_size} × {device_name}, {self._segmenter.precision}"
        self._job.run.write_record(result)

    def _submit_write(self, checkpoint: Checkpoint, weights: dict[str, Tensor]) -> None:
        """Copy the state to the CPU. The background thread serializes, hashes and writes that copy."""
        model_tensors = {f"model.{name}": tensor for name, tensor in weights.items()} | self._provenance_tensors
        optimizer_tensors = {f"optimizer.{name}": tensor for name, tensor in self._optimizers.state_dict().items()}
        self.wait()
        self._pending_write = self._executor.submit(
            self._write_checkpoint,
            checkpoint.model_copy(),
            list(self._state.history),
            checkpoint_format.take_snapshot(model_tensors),
            checkpoint_format.take_snapshot(optimizer_tensors),
        )

    def _write_checkpoint(
        self,
        checkpoint: Checkpoint,
        history: list[HistoryRow],
        model_tensors: dict[str, Tensor],
        optimizer_tensors: dict[str, Tensor],
    ) -> None:
        state = self._state
        step_checkpoint, content = self._serialize(checkpoint, "step", model_tensors | optimizer_tensors)
        files = {step_checkpoint.file: content}
        previous_checkpoints = [previous for previous in state.checkpoints if previous.step != checkpoint.step]
        state.checkpoints = [step_checkpoint, *previous_checkpoints][:MAX_CHECKPOINT_COUNT]
        if self._is_new_best(checkpoint):
            state.best, content = self._serialize(checkpoint, "best", model_tensors)
            files[state.best.file] = content
        self._commit_files(state.model_copy(update={"history": history}), files)

    def _serialize(self, checkpoint: Checkpoint, prefix: str, tensors: dict[str, Tensor]) -> tuple[Checkpoint, bytes]:
        """Return a copy of ``checkpoint`` with its file name and checksum set, and the content of that file."""
        spec = self._job.spec.model_copy(update={"step": checkpoint.step})
        content = checkpoint_format.serialize_snapshot(spec, tensors)
        checksum = hashlib.sha256(content).hexdigest()
        # With the checksum in its name, a file that the stored state refers to is never overwritten by other content.
        file = f"checkpoints/{prefix}-{checkpoint.step:08}-{checksum[:8]}.safetensors"
        return checkpoint.model_copy(update={"file": file, "sha256": checksum}), content

    def _is_new_best(self, checkpoint: Checkpoint) -> bool:
        if not checkpoint.is_validated:
            return False
        return not self._state.best or self._compute_miou(checkpoint) >= self._compute_miou(self._state.best)

    def _compute_miou(self, checkpoint: Checkpoint) -> float:
        return self._job.info.compute_scores(checkpoint.matrix)["miou"]

    def _commit_files(self, state: RunState, files: dict[str, bytes]) -> None:
        """Write ``files``, then the ``state`` that refers to them, and then delete the files that it supersedes."""
        run = self._job.run
        self._lease.check_ownership()
        for file, content in files.items():
            (run.directory / file).write(content)
        self._lease.check_ownership()
        run.write_record(state)

        referenced_files = {checkpoint.file for checkpoint in (*state.checkpoints, state.best) if checkpoint}
        checkpoint_directory = run.directory / "checkpoints"
        for entry in list(checkpoint_directory.walk()):
            if f"checkpoints/{entry.path}" not in referenced_files and _CHECKPOINT_NAME_PATTERN.fullmatch(entry.path):
                (checkpoint_directory / entry.path).delete()
        run.initial_weights_path.delete()
