"""The ``sync`` command, which updates MLflow to match every run and sweep in a storage."""

import logging
from collections import Counter
from functools import cache
from pathlib import PurePosixPath

from segcore.errors import Failure, UserError
from segcore.runs.lease import is_lease_held
from segcore.runs.run import Run
from segcore.runs.sweep import Sweep
from segcore.storage import StoragePath
from segcore.tracking.store import MlflowStore, configure_mlflow_environment
from segcore.tracking.tracker import PENDING_SYNC_DIRECTORY, format_mlflow_error

logger = logging.getLogger(__name__)


def sync_storage(storage: StoragePath, missing_ok: bool = False) -> Counter[str]:
    """Send every run and sweep in ``storage`` that is missing or outdated in MLflow.

    Returns:
        The number of runs and sweeps by outcome: ``sent``, ``up to date``, ``running`` or ``not tracked``.

    Raises:
        UserError: ``storage`` is itself a run or a sweep, or it has no runs and ``missing_ok`` is False.
        Failure: MLflow is unreachable, or it rejected a run.
    """
    counts: Counter[str] = Counter()
    runs_and_sweeps = list_runs_and_sweeps(storage)
    if not runs_and_sweeps:
        if missing_ok:
            return counts
        raise UserError(f"The storage {storage} does not exist, or contains no runs.")

    configure_mlflow_environment()
    from segcore.tracking.synchronizer import MlflowSynchronizer

    store = MlflowStore.from_storage(storage)
    pending_markers = list((storage / PENDING_SYNC_DIRECTORY).walk())
    synchronizer = MlflowSynchronizer(store)
    is_running = cache(is_lease_held)  # On S3, checking a lease takes seconds.
    failure_count = 0
    for run_or_sweep in runs_and_sweeps:
        directory = run_or_sweep.directory
        is_trial = directory.parent != storage
        lease_directory = directory.parent if is_trial else directory
        try:
            if not _is_tracked(run_or_sweep):
                counts["not tracked"] += 1
            elif is_running(lease_directory):  # The job that holds the lease sends its own updates.
                counts["running"] += 1
            elif synchronizer.is_up_to_date(run_or_sweep):
                counts["up to date"] += 1
            else:
                synchronizer.update(directory, [], _get_fallback_status(run_or_sweep))
                counts["sent"] += 1
        except Exception as error:  # The errors of MLflow's backends have no common base class.
            reason = format_mlflow_error(error, store)
            if not synchronizer.is_reachable():
                raise Failure(f"Cannot write to MLflow at {store}: {reason}") from error
            logger.warning(f"Cannot send {run_or_sweep}: {reason}")
            failure_count += 1

    if failure_count:
        raise Failure(
            f"Failed to send {failure_count:,} of {len(runs_and_sweeps):,} runs to MLflow at {store}. "
            "The warnings above name them."
        )
    for marker in pending_markers:
        (storage / PENDING_SYNC_DIRECTORY / marker.path).delete()
    return counts


def list_runs_and_sweeps(storage: StoragePath) -> list[Run | Sweep]:
    """List the runs and trials, followed by the sweeps. Sending a trial can open its sweep, which is closed last."""
    paths = sorted(PurePosixPath(entry.path) for entry in storage.walk())
    if PurePosixPath("run.json") in paths or PurePosixPath("sweep.json") in paths:
        raise UserError(f"{storage} is a single run or sweep. Pass the storage that contains it: {storage.parent}")

    sweep_directories = [path.parent for path in paths if path.name == "sweep.json" and len(path.parts) == 2]
    runs = []
    for path in paths:
        is_top_level = len(path.parts) == 2
        if path.name == "run.json" and (is_top_level or path.parent.parent in sweep_directories):
            runs.append(Run(storage / str(path.parent)))
    sweeps = [Sweep(storage / str(directory)) for directory in sweep_directories]
    return [*runs, *sweeps]


def _is_tracked(run_or_sweep: Run | Sweep) -> bool:
    """Return a run's ``track`` setting. A sweep is tracked if any of its trials is."""
    if isinstance(run_or_sweep, Run):
        return run_or_sweep.read_info().config["track"]
    return any(run.exists() and _is_tracked(run) for run in _list_trial_runs(run_or_sweep))


def _get_fallback_status(run_or_sweep: Run | Sweep) -> str:
    """Return the MLflow status of a directory that no job is writing to. A run's stored result overrides it."""
    if isinstance(run_or_sweep, Sweep) and all(run.read_result() for run in _list_trial_runs(run_or_sweep)):
        return "FINISHED"
    return "KILLED"


def _list_trial_runs(sweep: Sweep) -> list[Run]:
    return [sweep.get_run(trial) for trial in sweep.read_info().trials]
