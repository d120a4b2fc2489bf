"""Receives the training loop's metrics in the submitting process."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from segcore.render.terminal import format_percent
from segcore.runs.run import HistoryRow
from segcore.tracking.tracker import Tracker
from segcore.training.job import Job

logger = logging.getLogger(__name__)


@dataclass
class ProgressReporter:
    """A ``Reporter`` that updates the progress bar, logs validation scores and forwards metrics to MLflow."""

    job: Job
    tracker: Tracker
    stop_event: threading.Event
    update_progress: Callable[[int, str], None]
    latest_metrics: HistoryRow = field(default_factory=dict)

    def report(self, row: HistoryRow) -> None:
        self.latest_metrics |= row
        step = int(row["step"])
        if len(row) > 1:  # A row with only the step has no metrics.
            self.tracker.log(self.job.run.directory, row)
        if "val_miou" in row:
            miou = format_percent(row["val_miou"])
            pixel_accuracy = format_percent(row["val_pixel_accuracy"])
            logger.info(f"Step {step}: val mIoU {miou}, pixel accuracy {pixel_accuracy}")
        self.update_progress(step, self._format_status())

    def should_stop(self) -> bool:
        return self.stop_event.is_set()

    def _format_status(self) -> str:
        metrics = self.latest_metrics
        if "train_loss" not in metrics:
            return ""
        return f"loss {metrics['train_loss']:.3f}, {metrics['images_per_second']:.0f} images/s"
