"""Send updates to MLflow from a background thread, so that a slow or failing MLflow never affects training."""

import hashlib
import logging
import shlex
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from segcore.runs.lease import is_lease_held
from segcore.runs.run import HistoryRow, Run
from segcore.runs.sweep import Sweep
from segcore.storage import StoragePath
from segcore.tracking.store import MlflowStore, configure_mlflow_environment
from segcore.tracking.ui import format_runs_url_fragment

if TYPE_CHECKING:
    from segcore.tracking.synchronizer import MlflowSynchronizer

logger = logging.getLogger(__name__)

FLUSH_INTERVAL_SECONDS = 3
MAX_ERROR_MESSAGE_LENGTH = 400
PENDING_SYNC_DIRECTORY = ".untracked"


@dataclass
class _PendingUpdate:
    rows: list[HistoryRow] = field(default_factory=list)
    status: str | None = None


class Tracker:
    """Queues updates for the runs and sweeps of one storage, and sends them to MLflow periodically.

    For each directory that is still unsent at ``close()``, a marker file is written to ``<storage>/.untracked``. The
    next tracker in that storage sends the directory.

    Attributes:
        run_ids: The MLflow run ID of each directory that has been sent.
    """

    def __init__(self, storage: StoragePath, enabled: bool = True) -> None:
        self.run_ids: dict[StoragePath, str] = {}
        self._experiment_ids: dict[StoragePath, str] = {}
        self._storage = storage
        self._store = MlflowStore.from_storage(storage)
        self._pending_sync_directory = storage / PENDING_SYNC_DIRECTORY
        self._is_enabled = enabled
        self._synchronizer: MlflowSynchronizer | None = None

        # These two record which warnings have been logged, so that they are not repeated.
        self._is_unreachable = False
        self._rejected_directories: set[StoragePath] = set()

        self._pending_updates: dict[StoragePath, _PendingUpdate] = {}
        self._lock = threading.Lock()
        self._close_event = threading.Event()
        self._thread = threading.Thread(target=self._run_flush_loop, daemon=True)
        if enabled:
            configure_mlflow_environment()
            self._thread.start()

    def log(self, directory: StoragePath, *rows: HistoryRow, status: str | None = None) -> None:
        """Queue an update for a run or sweep directory. See ``MlflowSynchronizer.update`` for the arguments."""
        with self._lock:
            update = self._pending_updates.setdefault(directory, _PendingUpdate())
            update.rows += rows
            update.status = status or update.status

    def format_ui_hint(self, directory: StoragePath) -> str:
        """Return the URL or the command that shows a directory in MLflow. The directory must be in ``run_ids``."""
        if self._store.is_server:
            return f"{str(self._store).rstrip('/')}/{format_runs_url_fragment(self._experiment_ids[directory])}"
        if self._store.directory in (None, Path("runs").absolute()):
            return "segcore ui"
        return shlex.join(["segcore", "ui", "--storage", str(self._store.directory)])

    def discard_pending_updates(self) -> None:
        with self._lock:
            self._pending_updates = {}

    def close(self) -> None:
        """Stop the background thread, and send the remaining updates, including those that earlier trackers left."""
        if not self._is_enabled:
            return
        self._close_event.set()
        self._thread.join()

        directory_by_marker = self._enqueue_marked_directories()
        self._flush()
        for marker_path, directory in directory_by_marker.items():
            if directory not in self._pending_updates:
                marker_path.delete()

        if self._pending_updates:
            for directory, update in self._pending_updates.items():
                self._write_marker(directory, update.status or "KILLED")
            logger.info(
                "Some updates have not reached MLflow. The next run in this storage sends them, "
                f"or you can run: segcore sync {shlex.quote(str(self._storage))}"
            )

    def _enqueue_marked_directories(self) -> dict[StoragePath, StoragePath]:
        """Queue the directories that earlier trackers could not send. Return the directory of each marker file."""
        marker_names = [entry.path for entry in self._pending_sync_directory.walk() if entry.path.endswith(".json")]
        directory_by_marker = {}
        for name in marker_names:
            marker_path = self._pending_sync_directory / name
            marker = marker_path.read_json()
            directory = self._storage / marker["folder"]
            directory_by_marker[marker_path] = directory
            if directory in self._pending_updates or directory in self.run_ids:
                continue
            if (Run(directory).exists() or Sweep(directory).exists()) and not is_lease_held(directory):
                self.log(directory, status=marker["status"])
        return directory_by_marker

    def _write_marker(self, directory: StoragePath, status: str) -> None:
        relative_path = str(directory).removeprefix(f"{self._storage}/")
        path_hash = hashlib.sha256(relative_path.encode()).hexdigest()[:16]
        marker_path = self._pending_sync_directory / f"{path_hash}.json"
        marker_path.write_json({"folder": relative_path, "status": status})

    def _run_flush_loop(self) -> None:
        while not self._close_event.wait(FLUSH_INTERVAL_SECONDS):
            self._flush()

    def _flush(self) -> None:
        """Send the pending updates, and requeue those that fail."""
        with self._lock:
            updates = self._pending_updates
            self._pending_updates = {}

        try:
            for directory in list(updates):
                if self._send_update(directory, updates[directory]):
                    del updates[directory]
        except Exception as error:  # No error is fatal, because the run directory has all the data.
            if not self._is_unreachable:
                logger.warning(
                    f"Cannot write to MLflow at {self._store}: {format_mlflow_error(error, self._store)}\n"
                    "No data is lost: the updates will be sent later."
                )
            self._is_unreachable = True
            self._synchronizer = None

        with self._lock:
            for directory, failed in updates.items():
                newer = self._pending_updates.get(directory, _PendingUpdate())
                merged = _PendingUpdate(failed.rows + newer.rows, newer.status or failed.status)
                self._pending_updates[directory] = merged

    def _send_update(self, directory: StoragePath, update: _PendingUpdate) -> bool:
        """Send one update, and return whether it succeeded.

        This raises only if MLflow is unreachable, so that an error in one directory does not block the others.
        """
        if self._synchronizer is None:
            # Importing MLflow takes seconds, so it is deferred to the first flush, usually on the background thread.
            from segcore.tracking.synchronizer import MlflowSynchronizer

            self._synchronizer = MlflowSynchronizer(self._store)

        try:
            tracked_run = self._synchronizer.update(directory, update.rows, update.status)
        except Exception as error:
            if not self._synchronizer.is_reachable():
                raise
            self._synchronizer.invalidate(directory)
            if directory not in self._rejected_directories:
                logger.warning(f"Cannot send {directory} to MLflow: {format_mlflow_error(error, self._store)}")
            self._rejected_directories.add(directory)
            return False

        self.run_ids[directory] = tracked_run.id
        self._experiment_ids[directory] = tracked_run.experiment_id
        if self._is_unreachable:
            logger.info("MLflow is reachable again.")
            self._is_unreachable = False
        return True


def format_mlflow_error(error: Exception, store: MlflowStore) -> str:
    """Return the first line of the error's message, without the credentials of the store's URI."""
    message = str(error).replace(store.uri, str(store)) or type(error).__name__
    return message.splitlines()[0][:MAX_ERROR_MESSAGE_LENGTH]
