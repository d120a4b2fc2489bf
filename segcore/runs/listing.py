"""Summarizes the runs in a storage directory from their own files."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NotRequired, TypedDict

from segcore.config.fields import SettingCategory
from segcore.config.schema import get_setting_category, get_setting_metadata
from segcore.errors import SegcoreError, UserError
from segcore.runs.lease import is_lease_held
from segcore.runs.migrations import migrate_config_record
from segcore.runs.run import FORMAT, RunInfo, RunResult, RunState
from segcore.runs.sweep import Sweep
from segcore.runtime.threads import map_in_threads
from segcore.storage import S3Path, StoragePath, check_format_version

EXCLUDED_DIRECTORIES = ("mlflow-artifacts",)
S3_READ_THREAD_COUNT = 32
LEASE_CHECK_THREAD_COUNT = 64


class RunSummary(TypedDict):
    """One run. A value is None if it is not known yet, or if the run is unreadable."""

    name: str  # The path relative to the storage, which is "SWEEP/TRIAL" for a trial.
    run: str  # The run's directory.
    settings: dict[str, Any]  # Only the settings that differ among the listed runs.
    group: str | None  # The group of a trial.
    step: int | None
    steps: int | None
    miou: float | None  # The validation mIoU of the best checkpoint.
    final_miou: float | None
    train_seconds: float | None
    parameters: int | None
    state: str  # One of "running", "unfinished", "finished", "diverged", "stopped" and "unreadable".
    message: NotRequired[str]  # The reason why the run is unreadable.


class RunListing(TypedDict):
    """The result of ``segcore.list_runs``."""

    storage: str
    runs: list[RunSummary]
    differing: list[str]  # The names of the settings that differ among the runs.


def read_run_listing(storage: StoragePath) -> RunListing:
    """Return the runs in ``storage``, including the trials of its sweeps. Raise ``UserError`` if there are none."""
    summaries = _read_all_summaries(storage)
    if not summaries:
        raise UserError(f"{storage} does not exist, or contains no runs.")
    _mark_running(storage, [summary for summary in summaries if summary["state"] == "unfinished"])

    all_settings = [summary["settings"] for summary in summaries if summary["settings"]]
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    differing_keys = [
        key for key in keys if any(settings.get(key) != all_settings[0].get(key) for settings in all_settings)
    ]
    for summary in summaries:
        summary["settings"] = {key: summary["settings"][key] for key in differing_keys if key in summary["settings"]}
    return {"storage": str(storage), "runs": summaries, "differing": differing_keys}


def _read_all_summaries(storage: StoragePath) -> list[RunSummary]:
    thread_count = S3_READ_THREAD_COUNT if isinstance(storage, S3Path) else 1

    def read_summaries(names: Sequence[str]) -> Iterator[RunSummary | None]:
        return map_in_threads((partial(_read_summary, storage, name) for name in names), thread_count)

    names = sorted(
        name for name in storage.list_directories() if not name.startswith(".") and name not in EXCLUDED_DIRECTORIES
    )
    summaries = []
    for name, summary in zip(names, read_summaries(names), strict=True):
        if summary:
            summaries.append(summary)
        elif Sweep(storage / name).exists():
            trial_names = [f"{name}/{trial_name}" for trial_name in sorted((storage / name).list_directories())]
            summaries += filter(None, read_summaries(trial_names))
    return summaries


def _mark_running(storage: StoragePath, summaries: Sequence[RunSummary]) -> None:
    """Set the state to "running" where a job holds the lease of the run, or that of its sweep."""

    def get_lease_directories(summary: RunSummary) -> list[StoragePath]:
        directory = storage / summary["name"]
        return [directory] if summary["group"] is None else [directory, directory.parent]

    directories = list({directory for summary in summaries for directory in get_lease_directories(summary)})
    checks = map_in_threads((partial(is_lease_held, directory) for directory in directories), LEASE_CHECK_THREAD_COUNT)
    leased_directories = {directory for directory, is_held in zip(directories, checks, strict=True) if is_held}
    for summary in summaries:
        if leased_directories.intersection(get_lease_directories(summary)):
            summary["state"] = "running"


def _read_summary(storage: StoragePath, name: str) -> RunSummary | None:
    """Return None if the directory is not a run.

    The methods of ``Run`` check that a file exists before they read it. This reads the files directly, which halves
    the number of S3 requests, and does not validate the history.
    """
    directory = storage / name
    summary = RunSummary(
        name=name,
        run=str(directory),
        settings={},
        group=None,
        step=None,
        steps=None,
        miou=None,
        final_miou=None,
        train_seconds=None,
        parameters=None,
        state="unreadable",
    )
    try:
        info_record = _read_optional_json(directory / "run.json")
        if info_record is None:
            return None
        check_format_version(directory, info_record["format"], FORMAT)
        info = RunInfo(**migrate_config_record(info_record))
        result_record = _read_optional_json(directory / "result.json")
        state_record = _read_optional_json(directory / "state.json") or {}
        state = RunState(**state_record | {"history": []})
        summary["state"] = RunResult(**result_record).status if result_record else "unfinished"
    except (SegcoreError, ValueError, LookupError, TypeError) as error:
        summary["message"] = str(error)
        return summary

    summary["settings"] = {key: value for key, value in info.config.items() if _is_listed_setting(key)}
    summary["group"] = info.group
    summary["step"] = 0
    summary["steps"] = info.config["steps"]
    summary["parameters"] = info.parameters
    if state.checkpoints:
        latest_checkpoint = state.checkpoints[0]
        summary["step"] = latest_checkpoint.step
        summary["train_seconds"] = latest_checkpoint.seconds
        if state.best:
            summary["miou"] = info.compute_scores(state.best.matrix)["miou"]
        if summary["state"] == "finished":
            summary["final_miou"] = info.compute_scores(latest_checkpoint.matrix)["miou"]
    return summary


def _read_optional_json(path: StoragePath) -> Any:
    try:
        return path.read_json()
    except FileNotFoundError:
        return None


def _is_listed_setting(key: str) -> bool:
    is_known = key in get_setting_metadata() or key.startswith("model_args.")
    return is_known and get_setting_category(key) is not SettingCategory.OPERATIONAL
