"""Find or create the MLflow run of a run or sweep directory.

The lookup uses the ID that the directory stores, so a crash at any point cannot lead to a duplicate MLflow run.
"""

import re
import shlex
from dataclasses import dataclass
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Param, RunTag
from mlflow.exceptions import MlflowException

from segcore.errors import SegcoreError
from segcore.runs.run import Run
from segcore.runs.sweep import Sweep
from segcore.storage import parse_storage_path
from segcore.tracking.store import MlflowStore
from segcore.tracking.ui import add_saved_view

ID_TAG = "segcore.id"
SYNC_HASH_TAG = "segcore.synced"  # It holds a hash of the directory's records, and is empty while the run is open.


@dataclass
class TrackedRun:
    """An open MLflow run. ``metrics`` caches the values that it already has, by metric key and then by step."""

    id: str
    experiment_id: str
    artifact_uri: str
    metrics: dict[str, dict[int, float]]


class MlflowRunIndex:
    def __init__(self, client: MlflowClient, store: MlflowStore) -> None:
        self._client = client
        self._store = store

    def find_run(self, run_or_sweep: Run | Sweep, record_id: str, experiment_name: str) -> Any:
        """Return the MLflow run of a directory whose stored ID is ``record_id``, or None if there is none.

        A copied directory has the same ID as its original. The MLflow run belongs to the original, and passes to the
        copy only if the original no longer exists.
        """
        experiment_id = self._get_or_create_experiment(experiment_name, run_or_sweep)
        sanitized_id = re.sub(r"[^0-9a-f]", "", record_id)
        candidates = self._client.search_runs([experiment_id], f"tags.`{ID_TAG}` = '{sanitized_id}'")

        path = str(run_or_sweep)
        path_tag = get_path_tag(run_or_sweep)
        for mlflow_run in candidates:
            if mlflow_run.data.tags.get(path_tag, path) == path:
                return mlflow_run
        for mlflow_run in candidates:
            original = type(run_or_sweep)(parse_storage_path(mlflow_run.data.tags[path_tag]))
            if not _exists_with_id(original, record_id):
                return mlflow_run
        return None

    def open_run(
        self,
        run_or_sweep: Run | Sweep,
        record_id: str,
        experiment_name: str,
        start_time: float | None,
        tags: dict[str, str],
        params: dict[str, Any],
    ) -> TrackedRun:
        """Find or create the directory's MLflow run, log ``tags`` and ``params``, and set its status to RUNNING.

        ``start_time`` is a Unix time in seconds, and applies only to a new MLflow run.
        """
        tags = tags | {
            ID_TAG: record_id,
            get_path_tag(run_or_sweep): str(run_or_sweep),
            "mlflow.runName": run_or_sweep.directory.name,
        }
        mlflow_run = self.find_run(run_or_sweep, record_id, experiment_name)
        if mlflow_run is None:
            experiment_id = self._get_or_create_experiment(experiment_name, run_or_sweep)
            start_milliseconds = to_milliseconds(start_time) if start_time else None
            mlflow_run = self._client.create_run(experiment_id, start_milliseconds, tags)

        info = mlflow_run.info
        self._log_params_and_tags(mlflow_run, params, tags | {SYNC_HASH_TAG: ""})
        if info.status != "RUNNING":
            self._client.update_run(info.run_id, "RUNNING")
        metrics = {key: self._fetch_metric_values(info.run_id, key) for key in mlflow_run.data.metrics}
        return TrackedRun(info.run_id, info.experiment_id, info.artifact_uri, metrics)

    def _log_params_and_tags(self, mlflow_run: Any, params: dict[str, Any], tags: dict[str, str]) -> None:
        """Log new parameters. MLflow parameters are immutable, so a value that changed on resume becomes a tag."""
        logged_params = mlflow_run.data.params
        new_params = []
        run_tags = [RunTag(key, value) for key, value in tags.items()]
        for key, value in params.items():
            if value is None or key == "name":
                continue
            text = str(value)
            if key not in logged_params:
                new_params.append(Param(key, text))
            if logged_params.get(key, text) != text or f"now.{key}" in mlflow_run.data.tags:
                run_tags.append(RunTag(f"now.{key}", text))
        self._client.log_batch(mlflow_run.info.run_id, params=new_params, tags=run_tags)

    def _fetch_metric_values(self, run_id: str, key: str) -> dict[int, float]:
        """Return the most recently logged value at each step."""
        points = sorted(self._client.get_metric_history(run_id, key), key=lambda point: point.timestamp)
        return {point.step: point.value for point in points}

    def _get_or_create_experiment(self, name: str, run_or_sweep: Run | Sweep) -> str:
        """Return the experiment's ID. ``run_or_sweep`` is used only in the error for a deleted experiment."""
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            tags = {"mlflow.experimentKind": "custom_model_development"}
            experiment_id = self._client.create_experiment(name, self._store.artifact_uri, tags)
            experiment = self._client.get_experiment(experiment_id)
        if experiment.lifecycle_stage != "active":
            raise MlflowException(
                f"experiment={name} was deleted in MLflow. Restore it, or log to another experiment: "
                f"{_format_resume_command(run_or_sweep)} experiment=OTHER"
            )
        add_saved_view(self._client, experiment)
        return experiment.experiment_id


def get_path_tag(run_or_sweep: Run | Sweep) -> str:
    """Return the key of the tag that holds the directory's path: ``segcore.run`` or ``segcore.sweep``."""
    return f"segcore.{run_or_sweep.kind}"


def to_milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def _format_resume_command(run_or_sweep: Run | Sweep) -> str:
    """Return the shell command that resumes a run or a sweep. A trial is resumed through its sweep."""
    parent_sweep = Sweep(run_or_sweep.directory.parent)
    if isinstance(run_or_sweep, Run) and parent_sweep.exists():
        run_or_sweep = parent_sweep
    command = "sweep" if isinstance(run_or_sweep, Sweep) else "train"
    directory = run_or_sweep.directory
    return shlex.join(["segcore", command, f"storage={directory.parent}", f"name={directory.name}"])


def _exists_with_id(run_or_sweep: Run | Sweep, record_id: str) -> bool:
    try:
        return run_or_sweep.exists() and run_or_sweep.read_info().id == record_id
    except (SegcoreError, OSError):  # The directory is not readable from this machine, so assume that it exists.
        return True
