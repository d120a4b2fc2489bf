"""Shows the progress of a sweep: as a live table in a terminal, and as plain lines in a log."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from rich.console import Group, RenderableType

from segcore.errors import SegcoreError
from segcore.render import terminal
from segcore.render.terminal import format_percent
from segcore.runs.run import HistoryRow, RunResult
from segcore.tracking.tracker import Tracker
from segcore.training.job import Job

logger = logging.getLogger(__name__)

MAX_DISPLAYED_TRIALS = 16
SUMMARY_INTERVAL_SECONDS = 3 * terminal.LOG_INTERVAL_SECONDS


@dataclass
class _TrialProgress:
    job: Job
    status: str
    latest_metrics: HistoryRow
    update_time: float = 0

    @property
    def is_pending(self) -> bool:
        return self.status in ("waiting", "running")

    @property
    def step(self) -> float:
        return self.latest_metrics.get("step", 0)

    def format_cells(self) -> list[str]:
        loss = self.latest_metrics.get("train_loss")
        return [
            self.status,
            f"{self.step:.0f}/{self.job.schedule.steps}",
            "-" if loss is None else f"{loss:.3f}",
            format_percent(self.latest_metrics.get("val_miou")),
        ]


class SweepProgress:
    """A ``SweepObserver`` that displays the events of all trials and forwards them to MLflow.

    Attributes:
        failures: The error message of each trial that failed, by trial name.
    """

    def __init__(self, jobs: Mapping[str, Job], tracker: Tracker, stop_event: threading.Event) -> None:
        self.failures: dict[str, str] = {}
        self._tracker = tracker
        self._stop_event = stop_event
        self._trials: dict[str, _TrialProgress] = {}
        for name, job in jobs.items():
            result = job.run.read_result()
            latest_metrics = {key: value for row in job.run.read_state().history for key, value in row.items()}
            self._trials[name] = _TrialProgress(job, result.status if result else "waiting", latest_metrics)
        self._start_time = time.monotonic()
        self._last_summary_time = self._start_time
        self._initial_remaining_steps = self._count_remaining_steps()

    def should_stop(self) -> bool:
        return self._stop_event.is_set()

    def list_pending_trials(self) -> list[str]:
        return [name for name, progress in self._trials.items() if progress.is_pending]

    def report(self, trial: str, row: HistoryRow) -> None:
        now = time.monotonic()
        progress = self._trials[trial]
        progress.latest_metrics = progress.latest_metrics | row
        progress.update_time = now
        if progress.status == "waiting":
            progress.status = "running"
        if len(row) > 1:  # A row with only the step has no metrics.
            self._tracker.log(progress.job.run.directory, row)
        if not terminal.console.is_terminal and now - self._last_summary_time > SUMMARY_INTERVAL_SECONDS:
            self._last_summary_time = now
            logger.info(self._format_summary())

    def log_trial_message(self, trial: str, message: str) -> None:
        logger.info(f"{trial}: {message}")

    def stop_early(self, trial: str) -> None:
        run = self._trials[trial].job.run
        if not run.read_result():
            run.write_record(RunResult(status="stopped", message="The search stopped this trial early."))
            self.on_trial_end(trial, None)

    def on_trial_end(self, trial: str, error: SegcoreError | None) -> None:
        progress = self._trials[trial]
        result = progress.job.run.read_result()
        progress.update_time = time.monotonic()
        if result:
            progress.status = result.status
            message = result.message
        else:
            progress.status = "failed"
            message = str(error)
            self.failures[trial] = message
        # The tracker uses this status only if the run has no stored result.
        self._tracker.log(progress.job.run.directory, status="FAILED")
        if progress.status in ("diverged", "failed") or not terminal.console.is_terminal:
            score = f"val mIoU {format_percent(progress.latest_metrics.get('val_miou'))}"
            logger.info(f"{trial} {progress.status}: {message or score}")

    def close(self) -> None:
        """Mark the MLflow runs of the trials that are still running as killed."""
        for progress in self._trials.values():
            if progress.status == "running":
                self._tracker.log(progress.job.run.directory, status="KILLED")

    def _count_remaining_steps(self) -> float:
        pending_trials = [progress for progress in self._trials.values() if progress.is_pending]
        return sum(progress.job.schedule.steps - progress.step for progress in pending_trials)

    def _format_summary(self) -> str:
        status_counts = Counter(progress.status for progress in self._trials.values())
        summary = ", ".join(f"{count} {status}" for status, count in status_counts.items())
        remaining_steps = self._count_remaining_steps()
        completed_steps = self._initial_remaining_steps - remaining_steps
        if completed_steps > 0:
            seconds_per_step = (time.monotonic() - self._start_time) / completed_steps
            summary += f"; about {terminal.format_duration(seconds_per_step * remaining_steps)} left"
        return summary

    def __rich__(self) -> RenderableType:
        recent_names = sorted(self._trials, key=lambda name: -self._trials[name].update_time)[:MAX_DISPLAYED_TRIALS]
        rows = [[name, *progress.format_cells()] for name, progress in self._trials.items() if name in recent_names]
        table = terminal.build_table(["trial", "status", "step", "loss", "val mIoU"], rows)
        return Group(table, self._format_summary())
