"""Copy the contents of run and sweep directories to MLflow. Updates are idempotent: they add only what is missing."""

import hashlib
import json
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, RunTag

from segcore.runs.run import Checkpoint, HistoryRow, Run, RunInfo, RunResult, RunState
from segcore.runs.sweep import Sweep
from segcore.storage import LocalPath, StoragePath
from segcore.tracking.descriptions import format_run_description, format_sweep_description
from segcore.tracking.model import WEIGHTS_FILENAME, can_log_model, has_model, log_model
from segcore.tracking.run_lookup import SYNC_HASH_TAG, MlflowRunIndex, TrackedRun, get_path_tag, to_milliseconds
from segcore.tracking.store import MlflowStore

MLFLOW_STATUS_BY_RESULT = {"finished": "FINISHED", "diverged": "FAILED", "stopped": "KILLED"}
DESCRIPTION_TAG = "mlflow.note.content"
METRIC_BATCH_SIZE = 900
MAX_TAG_LENGTH = 5000
MIOU_TOLERANCE = 1e-9

# MLflow's table shows a metric's last value, which would hide the `lr` parameter and the average `images_per_second`.
METRIC_KEY_OVERRIDES = {"lr": "current_lr", "images_per_second": "current_images_per_second"}


class MlflowSynchronizer:
    """Writes runs and sweeps to one MLflow store. A sweep becomes the parent run of its trials."""

    def __init__(self, store: MlflowStore) -> None:
        store.initialize()
        self._store = store
        self._client = MlflowClient(store.uri)
        self._run_index = MlflowRunIndex(self._client, store)
        self._open_runs: dict[StoragePath, TrackedRun] = {}
        self._metric_keys: dict[StoragePath, dict[str, str]] = {}

    def is_reachable(self) -> bool:
        try:
            self._client.search_experiments(max_results=1)
        except Exception:  # The errors of MLflow's backends have no common base class.
            return False
        return True

    def invalidate(self, directory: StoragePath) -> None:
        """Drop the cached state of a directory's MLflow run. A write that raised an error may still have succeeded."""
        self._open_runs.pop(directory, None)

    def is_up_to_date(self, run_or_sweep: Run | Sweep) -> bool:
        """Return whether MLflow has the full contents of a directory. No job may be writing to the directory."""
        info = run_or_sweep.read_info()
        experiment_name = info.config["experiment"] if isinstance(info, RunInfo) else info.experiment
        mlflow_run = self._run_index.find_run(run_or_sweep, info.id, experiment_name)
        if mlflow_run is None or mlflow_run.info.status == "RUNNING":
            return False
        tags = mlflow_run.data.tags
        if tags.get(SYNC_HASH_TAG) != _compute_sync_hash(run_or_sweep.directory):
            return False
        if tags.get(get_path_tag(run_or_sweep)) != str(run_or_sweep):
            return False

        # The artifacts are stored outside the database, and can be lost independently of it.
        artifact_paths = self._store.list_artifact_paths(mlflow_run.info.artifact_uri)
        if isinstance(run_or_sweep, Sweep):
            return "report" in artifact_paths or not (run_or_sweep.artifact_directory / "report.json").is_file()
        result = run_or_sweep.read_result()
        best = run_or_sweep.read_state().best
        if not (result and result.status == "finished" and best):
            return True
        if "predictions.png" not in artifact_paths:
            return False
        if not can_log_model(run_or_sweep):
            return WEIGHTS_FILENAME in artifact_paths
        return has_model(self._store, mlflow_run.info.experiment_id, mlflow_run.info.run_id, best.sha256)

    def update(self, directory: StoragePath, rows: Iterable[HistoryRow], status: str | None) -> TrackedRun:
        """Update the MLflow run of a run or sweep directory, creating it if necessary.

        Args:
            directory: The run or sweep directory.
            rows: New rows of a run's history.
            status: An MLflow status. If it is set, the results and artifacts are also sent, and the MLflow run is
                terminated. A run's stored result overrides this status.
        """
        is_known_run = directory in self._metric_keys
        sweep = Sweep(directory)
        if not is_known_run and sweep.exists():
            tracked_run = self._open_sweep(sweep)
            if status:
                self._close_sweep(sweep, tracked_run, status)
            return tracked_run

        run = Run(directory)
        tracked_run = self._open_run(run)
        self._log_history(run, tracked_run, rows)
        if status:
            tracked_run = self._close_run(run, tracked_run, status)
        return tracked_run

    def _open_run(self, run: Run) -> TrackedRun:
        if run.directory in self._open_runs:
            return self._open_runs[run.directory]

        info = run.read_info()
        tags = self._build_run_tags(run, info)
        params = info.config | {
            "parameters": info.parameters,
            "parameters_with_statistics": info.parameters_with_statistics,
            "data_fingerprint": info.fingerprint,
        }
        state = run.read_state()
        tracked_run = self._run_index.open_run(
            run, info.id, info.config["experiment"], _get_start_time(state), tags, params
        )

        dataset_name = Path(info.config["data"]).name or "data"
        dataset = Dataset(dataset_name, info.fingerprint, "local", json.dumps({"uri": info.data}))
        self._client.log_inputs(tracked_run.id, [DatasetInput(dataset, [])])

        self._metric_keys[run.directory] = build_metric_keys([class_info.name for class_info in info.classes])
        self._log_history(run, tracked_run, state.history)
        self._open_runs[run.directory] = tracked_run
        return tracked_run

    def _build_run_tags(self, run: Run, info: RunInfo) -> dict[str, str]:
        tags = {"code_version": ", ".join([info.code, *info.resumed_by]), "mlflow.source.name": "segcore"}
        sweep = Sweep(run.directory.parent)
        if info.group is not None and sweep.exists():
            tags["mlflow.parentRunId"] = self._get_parent_run_id(sweep)
            tags["sweep"] = sweep.directory.name
            tags["group"] = info.group
        if info.pretrained_checksum:
            tags["pretrained_weights"] = info.pretrained_checksum
        if info.plan:
            tags["plan"] = "\n".join(info.plan)[:MAX_TAG_LENGTH]
        return tags

    def _close_run(self, run: Run, tracked_run: TrackedRun, status: str) -> TrackedRun:
        """Send everything that is missing, and terminate the MLflow run. Return it, or the run that replaced it."""
        tags = {SYNC_HASH_TAG: _compute_sync_hash(run.directory)}
        state = run.read_state()
        result = run.read_result()
        if result and result.status == "finished" and _has_conflicting_history(tracked_run, state):
            # MLflow cannot delete a metric, so the run is replaced. The old one remains among the deleted runs.
            self._client.delete_run(tracked_run.id)
            self.invalidate(run.directory)
            tracked_run = self._open_run(run)
        self._log_history(run, tracked_run, state.history)

        if result:
            status = MLFLOW_STATUS_BY_RESULT[result.status]
            tags["outcome"] = result.status
            tags["hardware"] = result.hardware
            if result.status == "finished":
                tags[DESCRIPTION_TAG] = self._log_result(run, tracked_run, state, result)
            else:
                tags[DESCRIPTION_TAG] = result.message
        end_time = state.history[-1].get("time") if state.history else None
        self._terminate_run(run.directory, tracked_run, status, tags, end_time)
        return tracked_run

    def _log_result(self, run: Run, tracked_run: TrackedRun, state: RunState, result: RunResult) -> str:
        """Log the artifacts, weights and summary metrics of a finished run, and return its description."""
        info = run.read_info()
        final = state.checkpoints[0]
        best = state.best
        assert best
        best_miou = info.compute_scores(best.matrix)["miou"]
        final_miou = info.compute_scores(final.matrix)["miou"]

        metrics = {key: value for key, value in info.compute_resource_usage(final).items() if value}
        metrics["best_step"] = best.step
        metrics["final_miou"] = final_miou
        if result.train_matrix:
            train_scores = info.compute_scores(result.train_matrix)
            metrics["train_miou"] = train_scores["miou"]
            metrics["train_pixel_accuracy"] = train_scores["pixel_accuracy"]

        self._upload_artifacts(tracked_run, run.artifact_directory)
        if can_log_model(run):
            model_id = log_model(self._store, tracked_run, run, best, final.step)
        else:
            self._upload_weights(run, tracked_run, best)
            model_id = None
        self._log_summary_metrics(tracked_run, metrics, final.step)
        self._log_summary_metrics(tracked_run, {"best_miou": best_miou}, final.step, model_id)
        return format_run_description(best.step, best_miou, final.step, final_miou, info.val_trained_on)

    def _open_sweep(self, sweep: Sweep) -> TrackedRun:
        if sweep.directory in self._open_runs:
            return self._open_runs[sweep.directory]

        info = sweep.read_info()
        first_trial = info.trials[0]
        shared_settings = {
            key: value
            for key, value in first_trial.settings.items()
            if all(trial.settings.get(key) == value for trial in info.trials)
        }
        start_time = _get_start_time(sweep.get_run(first_trial).read_state())
        tags = {"trials": str(len(info.trials)), "mlflow.source.name": "segcore"}
        tracked_run = self._run_index.open_run(sweep, info.id, info.experiment, start_time, tags, shared_settings)
        self._open_runs[sweep.directory] = tracked_run
        return tracked_run

    def _get_parent_run_id(self, sweep: Sweep) -> str:
        """Return the ID of the sweep's MLflow run, without reopening it if it is terminated."""
        if sweep.directory not in self._open_runs:
            info = sweep.read_info()
            mlflow_run = self._run_index.find_run(sweep, info.id, info.experiment)
            if mlflow_run is not None:
                return mlflow_run.info.run_id
        return self._open_sweep(sweep).id

    def _close_sweep(self, sweep: Sweep, tracked_run: TrackedRun, status: str) -> None:
        tags = {SYNC_HASH_TAG: _compute_sync_hash(sweep.directory)}
        report_path = sweep.artifact_directory / "report.json"
        if report_path.is_file():
            self._upload_artifacts(tracked_run, sweep.artifact_directory, "report")
            report = report_path.read_json()
            mean_mious = [group["statistics"]["miou"]["mean"] for group in report["groups"] if group["seeds"]]
            if mean_mious:
                self._log_summary_metrics(tracked_run, {"final_miou": max(mean_mious)}, step=0)

            report_url = f"#/experiments/{tracked_run.experiment_id}/runs/{tracked_run.id}/artifacts/report/report.html"
            report_markdown = (sweep.artifact_directory / "report.md").read().decode()
            description = format_sweep_description(report_markdown, len(report["caveats"]), report_url)
            tags["verdict"] = report["verdict"][:MAX_TAG_LENGTH]
            tags[DESCRIPTION_TAG] = description[:MAX_TAG_LENGTH]
        self._terminate_run(sweep.directory, tracked_run, status, tags, end_time=None)

    def _terminate_run(
        self, directory: StoragePath, tracked_run: TrackedRun, status: str, tags: dict[str, str], end_time: float | None
    ) -> None:
        self._client.log_batch(tracked_run.id, tags=[RunTag(key, value) for key, value in tags.items()])
        self._client.set_terminated(tracked_run.id, status, to_milliseconds(end_time) if end_time else None)
        del self._open_runs[directory]

    def _log_history(self, run: Run, tracked_run: TrackedRun, rows: Iterable[HistoryRow]) -> None:
        """Log the values that MLflow does not have yet. A resumed run repeats the steps since its last checkpoint."""
        metric_keys = self._metric_keys[run.directory]
        new_metrics = []
        for row in rows:
            step = int(row["step"])
            timestamp = to_milliseconds(row.get("time") or time.time())
            for name, value in row.items():
                if name in ("step", "time"):
                    continue
                key = metric_keys.get(name, name)
                logged_values = tracked_run.metrics.setdefault(key, {})
                if step not in logged_values:
                    logged_values[step] = value
                    new_metrics.append(Metric(key, value, timestamp, step))
        for start in range(0, len(new_metrics), METRIC_BATCH_SIZE):
            self._client.log_batch(tracked_run.id, new_metrics[start : start + METRIC_BATCH_SIZE])

    def _log_summary_metrics(
        self, tracked_run: TrackedRun, metrics: dict[str, float], step: int, model_id: str | None = None
    ) -> None:
        """Log the metrics whose value at ``step`` has changed, with a timestamp that makes them the latest values."""
        timestamp = to_milliseconds(time.time())
        changed_metrics = [
            Metric(key, value, timestamp, step, model_id)
            for key, value in metrics.items()
            if tracked_run.metrics.get(key, {}).get(step) != value
        ]
        if changed_metrics:
            self._client.log_batch(tracked_run.id, changed_metrics)

    def _upload_artifacts(
        self, tracked_run: TrackedRun, directory: StoragePath, artifact_path: str | None = None
    ) -> None:
        """Upload the files in ``directory``. It can be on S3, so they are copied to the local disk first."""
        with tempfile.TemporaryDirectory() as local_directory:
            for entry in directory.walk():
                local_path = LocalPath(Path(local_directory)) / entry.path
                local_path.write((directory / entry.path).read())
            self._store.open_artifact_repository(tracked_run.artifact_uri).log_artifacts(local_directory, artifact_path)

    def _upload_weights(self, run: Run, tracked_run: TrackedRun, checkpoint: Checkpoint) -> None:
        with tempfile.TemporaryDirectory() as local_directory:
            Path(local_directory, WEIGHTS_FILENAME).write_bytes(run.read_checkpoint_bytes(checkpoint))
            self._store.open_artifact_repository(tracked_run.artifact_uri).log_artifacts(local_directory)


def build_metric_keys(class_names: Sequence[str]) -> dict[str, str]:
    """Map the history keys that need renaming to their MLflow metric keys.

    Per-class keys contain no slash, because MLflow would show their charts in a section above the main metrics. Class
    names that collide after sanitizing get their class index as a suffix.
    """
    sanitized_names = [re.sub(r"[^\w \-]", "_", name) for name in class_names]
    name_counts = Counter(name.lower() for name in sanitized_names)
    metric_keys = dict(METRIC_KEY_OVERRIDES)
    for index, (class_name, sanitized_name) in enumerate(zip(class_names, sanitized_names, strict=True)):
        suffix = f".{index}" if name_counts[sanitized_name.lower()] > 1 else ""
        metric_keys[f"val_iou/{class_name}"] = f"val_per_class_iou.{sanitized_name}{suffix}"
    return metric_keys


def _compute_sync_hash(directory: StoragePath) -> str:
    """Hash the records that determine what MLflow shows for a run or sweep directory."""
    digest = hashlib.sha256()
    for name in ("run.json", "state.json", "result.json", "sweep.json", "report/report.json"):
        path = directory / name
        digest.update(path.read() if path.is_file() else b"-")
    return digest.hexdigest()[:16]


def _get_start_time(state: RunState) -> float | None:
    return state.history[0].get("time") if state.history else None


def _has_conflicting_history(tracked_run: TrackedRun, state: RunState) -> bool:
    """Return whether MLflow has a ``val_miou`` that the history lacks, for example after a backup was restored."""
    stored_mious = {int(row["step"]): row["val_miou"] for row in state.history if "val_miou" in row}
    logged_mious = tracked_run.metrics.get("val_miou", {})
    return any(
        step not in stored_mious or abs(stored_mious[step] - miou) > MIOU_TOLERANCE
        for step, miou in logged_mious.items()
    )
