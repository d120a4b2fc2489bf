"""The conditions that stop a run early. All workers stop at the same step, so that a checkpoint can be saved first."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from segcore.errors import DatasetReadError, Interrupted, SegcoreError
from segcore.training.history import Reporter


class StopCondition:
    """One worker's reasons to stop: a request from its reporter, or a dataset that can no longer be read."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._read_error: DatasetReadError | None = None

    def is_requested(self) -> bool:
        """Return whether this worker has a reason to stop. The caller reduces the result over the workers."""
        return self._read_error is not None or self._reporter.should_stop()

    @contextmanager
    def capture_read_error(self) -> Iterator[None]:
        """Suppress a ``DatasetReadError`` in the block, and record it as a reason to stop."""
        try:
            yield
        except DatasetReadError as error:
            self._read_error = error

    def make_error(self, step: int, run_name: str) -> SegcoreError:
        """Return the error to raise once the checkpoint of ``step`` is saved."""
        if self._read_error:
            return DatasetReadError(f"{self._read_error} The run is saved at step {step}.")
        name_argument = shlex.quote(f"name={run_name}")
        return Interrupted(f"Stopped and saved at step {step}. To resume, run again with {name_argument}")
