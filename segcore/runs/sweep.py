"""A sweep's directory, which contains ``sweep.json``, one run directory for each trial, and ``report/``."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from segcore.config.fields import SettingCategory
from segcore.errors import UserError
from segcore.runs.directory import VersionedDirectory
from segcore.runs.migrations import migrate_sweep_record
from segcore.runs.run import Run, RunInfo
from segcore.storage import StoragePath

FORMAT = 3
REPLICATE_KEYS = ("seed", "fold")  # Trials that differ only in these settings form one group.


class Trial(BaseModel):
    """One entry of ``sweep.json``.

    Attributes:
        name: The name of the trial's run directory.
        settings: All settings that affect the scores, as requested, before computed defaults are filled in.
        contents: The content hashes of the dataset, the ``init`` weights and any custom code, by setting.
    """

    name: str
    settings: dict[str, Any]
    contents: dict[str, str] = {}


class SweepInfo(BaseModel):
    """The content of ``sweep.json``.

    Attributes:
        tied: The settings that vary together, and therefore count as one factor.
        search: Whether the trials were sampled from ranges rather than listed in a grid.
        failures: The error of each trial whose last attempt failed, by name. Running the sweep again retries them.
    """

    format: int = FORMAT
    id: str
    experiment: str
    preset: str | None = None
    trials: list[Trial]
    tied: list[str]
    search: bool
    failures: dict[str, str] = {}


def serialize_settings(settings: Mapping[str, Any]) -> str:
    """Return canonical JSON for flat ``settings``, which ignores their order and treats 1.0 as 1."""
    canonical = dict(settings)
    for key, value in settings.items():
        if isinstance(value, float) and value.is_integer():
            canonical[key] = int(value)
    return json.dumps(canonical, sort_keys=True)


def get_group_settings(trial: Trial, run_info: RunInfo | None = None) -> dict[str, Any]:
    """Return the settings that ``trial`` shares with the other seeds and folds of its group.

    Args:
        trial: The trial.
        run_info: The record of the trial's run. The run may have been resumed outside the sweep with other settings
            that affect the scores, such as ``precision``. Those then replace the trial's.
    """
    settings = {key: value for key, value in trial.settings.items() if key not in REPLICATE_KEYS}
    if run_info:
        settings |= run_info.get_config().to_flat_dict(SettingCategory.AFFECTS_SCORES)
    return settings


def get_group_key(trial: Trial, run_info: RunInfo | None = None) -> str:
    """Return a key that is equal for exactly those trials whose scores may be pooled. See ``get_group_settings``."""
    return serialize_settings(get_group_settings(trial, run_info))


class Sweep(VersionedDirectory):
    """Reads and writes the files in a sweep's directory."""

    kind = "sweep"

    @property
    def artifact_directory(self) -> StoragePath:
        return self.directory / "report"

    def get_run(self, trial: Trial) -> Run:
        return Run(self.directory / trial.name)

    def read_info(self) -> SweepInfo:
        """Return the migrated ``sweep.json``. Raise ``UserError`` if it is missing or has a newer format."""
        record = migrate_sweep_record(self._read_info_json(FORMAT), self._read_run_record)
        return SweepInfo(**record | {"format": FORMAT})

    def _read_run_record(self, trial_name: str) -> dict[str, Any] | None:
        run = Run(self.directory / trial_name)
        return run.read_info().model_dump() if run.exists() else None

    def write_info(self, info: SweepInfo) -> None:
        self._info_path.write_json(info.model_dump())

    def find_best_group_runs(self) -> list[Run]:
        """Return the finished runs of the group with the highest mean validation mIoU.

        Raises:
            UserError: If no trial has finished.
        """
        runs_by_group = defaultdict(list)
        mious_by_group = defaultdict(list)
        for trial in self.read_info().trials:
            run = self.get_run(trial)
            result = run.read_result()
            if not result or result.status != "finished":
                continue
            run_info = run.read_info()
            final_checkpoint = run.read_state().checkpoints[0]
            group_key = get_group_key(trial, run_info)
            runs_by_group[group_key].append(run)
            mious_by_group[group_key].append(run_info.compute_scores(final_checkpoint.matrix)["miou"])
        if not runs_by_group:
            raise UserError(f"No trial of {self} has finished.")
        best_key = max(mious_by_group, key=lambda key: statistics.mean(mious_by_group[key]))
        return runs_by_group[best_key]
