"""Reads the stored results of a sweep's trials, and groups those that differ only in the seed and the fold."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from segcore.data.manifest import Manifest
from segcore.errors import SegcoreError
from segcore.runs.run import HistoryRow, Run, RunInfo
from segcore.runs.sweep import Sweep, SweepInfo, Trial, get_group_settings, serialize_settings
from segcore.runtime.threads import map_in_threads
from segcore.storage import parse_storage_path
from segcore.sweeps.settings import Settings, find_varying_keys, format_group_name

# These metrics are compared between groups. The ranking and the verdict use only "miou".
METRIC_TITLES = {
    "miou": "val mIoU",
    "pixel_accuracy": "val pixel accuracy",
    "boundary_iou": "val boundary IoU",
    "object_f1": "val object F1",
    "detection_rate": "val detection rate",
    "false_alarm_rate": "val false alarm rate",
    "train_miou": "train mIoU",
    "train_pixel_accuracy": "train pixel accuracy",
}
OBJECT_METRICS = ("object_f1", "detection_rate", "false_alarm_rate")
LOWER_IS_BETTER_METRICS = ("false_alarm_rate",)
COST_METRICS = ("train_seconds", "images_per_second", "peak_memory_gb")
INCOMPLETE_STATUSES = ("diverged", "stopped", "failed", "unfinished")
READ_THREAD_COUNT = 8


@dataclass
class TrialResult:
    """The stored state of one trial.

    Attributes:
        status: "finished", or one of ``INCOMPLETE_STATUSES``.
        info: The trial's ``run.json``, or None if its run has not been created.
        scores: The metrics of the final weights and the ``COST_METRICS``. It is empty unless the trial has finished.
    """

    run: Run
    seed: int
    fold: int | None
    status: str
    message: str = ""
    info: RunInfo | None = None
    history: list[HistoryRow] = field(default_factory=list)
    scores: dict[str, Any] = field(default_factory=dict)
    hardware: str = ""


@dataclass
class TrialGroup:
    """The trials whose settings differ only in the seed and the fold."""

    name: str
    settings: Settings
    results: list[TrialResult] = field(default_factory=list)

    @property
    def fold_count(self) -> int | None:
        """The number of folds, or None without cross-validation."""
        return self.settings.get("folds")

    @property
    def finished_results(self) -> list[TrialResult]:
        return self.filter_by_status("finished")

    @property
    def mean_miou(self) -> float | None:
        observations = self.get_observations("miou")
        return statistics.mean(observations) if observations else None

    def filter_by_status(self, status: str) -> list[TrialResult]:
        return [result for result in self.results if result.status == status]

    def get_metric_values(self, metric: str) -> list[float]:
        """Return the value of each finished trial that has ``metric``."""
        return [result.scores[metric] for result in self.finished_results if result.scores.get(metric) is not None]

    def compute_fold_means(self, metric: str, diverged_value: float | None = None) -> dict[int | None, float]:
        """Return each fold's mean over its seeds. A diverged trial counts as ``diverged_value``, unless it is None."""
        values_by_fold = defaultdict(list)
        for result in self.results:
            value = diverged_value if result.status == "diverged" else result.scores.get(metric)
            if value is not None:
                values_by_fold[result.fold].append(value)
        return {fold: statistics.mean(values) for fold, values in values_by_fold.items()}

    def get_observations(self, metric: str) -> list[float]:
        """Return the sample for statistical tests: one value per seed, or per fold under cross-validation."""
        if self.fold_count:
            return list(self.compute_fold_means(metric).values())
        return self.get_metric_values(metric)


def rank_groups(groups: Sequence[TrialGroup]) -> list[TrialGroup]:
    """Sort by descending mean validation mIoU. Groups without a finished trial come last."""
    return sorted(groups, key=lambda group: math.inf if group.mean_miou is None else -group.mean_miou)


def read_groups(sweep: Sweep, info: SweepInfo) -> list[TrialGroup]:
    """Return the sweep's groups in the order of its trials, each with its results sorted by seed and fold."""
    results = read_trial_results(sweep, info)
    all_settings = [get_group_settings(trial, result.info) for trial, result in zip(info.trials, results, strict=True)]
    varying_keys = find_varying_keys(all_settings)
    groups: dict[str, TrialGroup] = {}
    for settings, result in zip(all_settings, results, strict=True):
        settings_key = serialize_settings(settings)
        if settings_key not in groups:
            groups[settings_key] = TrialGroup(format_group_name(settings, varying_keys), settings)
        groups[settings_key].results.append(result)
    for group in groups.values():
        group.results.sort(key=lambda result: (result.seed, result.fold or 0))
    return list(groups.values())


def read_trial_results(sweep: Sweep, info: SweepInfo) -> list[TrialResult]:
    """Return one result for each of ``info.trials``, in the same order."""
    tasks = (partial(_read_trial_result, sweep, trial, info.failures.get(trial.name)) for trial in info.trials)
    return list(map_in_threads(tasks, READ_THREAD_COUNT))


def _read_trial_result(sweep: Sweep, trial: Trial, failure_message: str | None) -> TrialResult:
    run = sweep.get_run(trial)
    result = TrialResult(
        run=run,
        seed=trial.settings["seed"],
        fold=trial.settings.get("fold"),
        status="failed" if failure_message else "unfinished",
        message=failure_message or "",
    )
    if not run.exists():
        return result

    # A run writes result.json last. Reading it first ensures that the state of a finished run is complete.
    run_result = run.read_result()
    info = run.read_info()
    state = run.read_state()
    _migrate_missing_val_trained_on(info)
    result.info = info
    result.history = state.history
    if not run_result:
        return result

    result.status = run_result.status
    result.message = run_result.message
    result.hardware = run_result.hardware
    if run_result.status == "finished":
        final_checkpoint = state.checkpoints[0]
        result.scores = info.compute_scores(final_checkpoint.matrix) | info.compute_resource_usage(final_checkpoint)
        if boundary_metrics := run.read_boundary_metrics():
            result.scores["boundary_iou"] = boundary_metrics.mean_iou
        if object_metrics := run.read_object_metrics():
            result.scores |= object_metrics.model_dump()
        if run_result.train_matrix:
            train_scores = info.compute_scores(run_result.train_matrix)
            result.scores["train_miou"] = train_scores["miou"]
            result.scores["train_pixel_accuracy"] = train_scores["pixel_accuracy"]
    return result


def _migrate_missing_val_trained_on(info: RunInfo) -> None:
    """Set ``info.val_trained_on``, which runs from before 0.3.0 did not store, from the dataset's manifest.

    It stays None if the dataset is missing or has changed, or if the run has an ``init`` run.
    """
    if info.val_trained_on is not None or info.config["init"]:
        return
    with suppress(SegcoreError):
        manifest = Manifest.find(parse_storage_path(info.data))
        if manifest and manifest.fingerprint == info.fingerprint:
            info.val_trained_on = manifest.count_train_duplicates("val")
