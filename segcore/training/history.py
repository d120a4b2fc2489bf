"""Tracks a run's step count, elapsed time and loss, and reports its metrics."""

import math
import time
from typing import Protocol

import torch
from torch import Tensor

from segcore.errors import DivergenceError
from segcore.runs.run import Checkpoint, HistoryRow, RunState
from segcore.training.distributed import ProcessGroup
from segcore.training.job import Job


class Reporter(Protocol):
    """The interface between the training loop and its caller."""

    def report(self, row: HistoryRow) -> None:
        """Receive ``{"step": step}`` after every step, and each new history row. Only rank 0 calls this."""

    def should_stop(self) -> bool:
        """Return whether to stop. If any worker returns True after a step, all save and raise ``Interrupted``."""


class TrainingHistory:
    """Accumulates the progress of a run, and appends rows of metrics to ``state.history``.

    Attributes:
        current: The progress that the next checkpoint will record.
        saved_step: The step of the latest checkpoint, or None if there is none.
    """

    def __init__(
        self, job: Job, state: RunState, group: ProcessGroup, device: torch.device, reporter: Reporter
    ) -> None:
        self._job = job
        self._state = state
        self._group = group
        self._reporter = reporter
        self.current = state.checkpoints[0].model_copy() if state.checkpoints else Checkpoint()
        self.saved_step = self.current.step if state.checkpoints else None
        # A checkpoint stores the unlogged loss summed over the workers, so only one worker restores it.
        unlogged_loss = self.current.unlogged_loss if group.is_rank_zero else 0
        self._loss_sum = torch.tensor(unlogged_loss, dtype=torch.float64, device=device)
        self._last_update_time = time.monotonic()
        self._throughput_start_step = self.current.step
        self._throughput_start_seconds = self.current.step_seconds

    def add_step(self, loss: Tensor) -> None:
        """Count one step, with this worker's term of its ``loss``. Only a step that logs synchronizes with the GPU."""
        self._loss_sum += loss
        self.current.step += 1
        self.current.matrix = None
        self._report({"step": self.current.step})
        if self._job.schedule.should_log(self.current.step):
            self._log_loss()
        self.update_timers(is_step_time=True)

    def add_validation(self, confusion_matrix: list[list[int]]) -> None:
        """Append the validation scores of the current step. The caller reports them with ``report_latest``."""
        self.current.matrix = confusion_matrix
        scores = self._job.info.compute_scores(confusion_matrix)
        row = {
            "step": self.current.step,
            "time": time.time(),
            "val_miou": scores["miou"],
            "val_pixel_accuracy": scores["pixel_accuracy"],
        }
        for class_name, iou in scores["per_class_iou"].items():
            if iou is not None:
                row[f"val_iou/{class_name}"] = iou
        self._state.history.append(row)

    def report_latest(self) -> None:
        self._report(self._state.history[-1])

    def update_timers(self, is_step_time: bool) -> None:
        """Add the time since the last call to ``current.seconds``, and to ``step_seconds`` if ``is_step_time``."""
        now = time.monotonic()
        elapsed_seconds = now - self._last_update_time
        self._last_update_time = now
        self.current.seconds += elapsed_seconds
        if is_step_time:
            self.current.step_seconds += elapsed_seconds

    def reduce_unlogged_loss(self, weights_are_finite: bool = True) -> float:
        """Return the loss summed over the workers, and over the steps since it was last logged.

        Raises:
            DivergenceError: On every worker, if any worker's loss is not finite or its ``weights_are_finite`` is False.
        """
        local_loss_sum = self._loss_sum + (0 if weights_are_finite else math.nan)
        loss_sum = self._group.all_reduce_sum(local_loss_sum).item()
        if math.isfinite(loss_sum):
            return loss_sum
        if self.saved_step is None:
            checkpoint_status = "No checkpoint was saved"
        else:
            checkpoint_status = f"The checkpoint of step {self.saved_step} is kept"
        raise DivergenceError(
            f"The loss or the weights became NaN by step {self.current.step}. {checkpoint_status}. "
            f"Try a lower lr than {self._job.config.lr:g}."
        )

    def _log_loss(self) -> None:
        step = self.current.step
        last_logged_step = next((row["step"] for row in reversed(self._state.history) if "train_loss" in row), 0)
        mean_loss = self.reduce_unlogged_loss() / (step - last_logged_step)
        self._loss_sum.zero_()
        self.update_timers(is_step_time=True)
        row = {
            "step": step,
            "time": time.time(),
            "train_loss": mean_loss,
            "lr": self._job.config.lr * self._job.schedule.get_lr_factor(step - 1),
            "images_per_second": self._measure_throughput(),
        }
        self._state.history.append(row)
        self.report_latest()

    def _measure_throughput(self) -> float:
        """Return the images per second since the last call."""
        image_count = (self.current.step - self._throughput_start_step) * self._job.config.batch_size
        elapsed_seconds = self.current.step_seconds - self._throughput_start_seconds
        self._throughput_start_step = self.current.step
        self._throughput_start_seconds = self.current.step_seconds
        return image_count / elapsed_seconds

    def _report(self, row: HistoryRow) -> None:
        if self._group.is_rank_zero:
            self._reporter.report(row)
