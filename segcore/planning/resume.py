"""Configures a resumed run from its stored settings and the user's overrides, and rejects incompatible changes."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

import segcore
from segcore.config import user_code
from segcore.config.fields import SettingCategory
from segcore.config.parsing import build_config, describe_setting_changes, merge_settings
from segcore.config.schema import Config, ResolvedConfig
from segcore.data.manifest import Manifest
from segcore.data.resolve import PreparedDataset, get_reusable_class_table
from segcore.errors import UserError, format_list
from segcore.planning.context import PlanningContext
from segcore.planning.cost_model import CostModel
from segcore.planning.defaults import fill_defaults
from segcore.planning.initial_weights import needs_initial_weights
from segcore.planning.run_setup import RunSetup
from segcore.runs import provenance
from segcore.runs.migrations import matches_stored_code_name
from segcore.runs.run import Run, RunInfo
from segcore.storage import parse_storage_path
from segcore.training.schedule import Schedule


def configure_resumed_run(context: PlanningContext, overrides: Mapping[str, Any], run: Run) -> RunSetup:
    """Apply the flat ``overrides`` to the stored settings of ``run``.

    Raises:
        UserError: If the run's data is missing, its custom code is not passed again, or ``overrides`` change the run.
    """
    info = run.read_info()
    overrides = {**overrides, "name": run.directory.name}
    user_code.require_explicit_import_paths(info.config, overrides, run)
    config = build_config(_merge_stored_settings(run, info, overrides))
    _register_custom_code(context, config, overrides)
    dataset = _find_dataset(context, run, info, config, overrides)
    config = fill_defaults(config, dataset.manifest)

    stored_config = info.get_config()
    conflicts = _describe_immutable_changes(stored_config, config)
    if dataset.manifest.fingerprint != info.fingerprint:
        conflicts.append(_describe_data_change(info, config, dataset.manifest))
    if _has_init_changed(context, run, info, config):
        conflicts.append(f"init: was {stored_config.init}, now {config.init}, with different weights")
    if conflicts:
        if config.steps != stored_config.steps:
            conflicts.append(f"steps: was {stored_config.steps}, now {config.steps}")
        raise _make_conflict_error(run, conflicts)
    if config.steps != stored_config.steps:
        train_image_count = dataset.manifest.with_pseudo_labels().get_split("train").images
        config = _apply_length_change(run, info, config, train_image_count)
    return RunSetup(run, config, dataset, stored_info=info)


def _merge_stored_settings(run: Run, info: RunInfo, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored settings with ``overrides``. An override that is equivalent keeps the stored value."""
    stored_settings = info.get_config().to_flat_dict()
    settings = merge_settings(stored_settings, overrides)
    if "classes" not in overrides and settings["data"] != stored_settings["data"]:
        settings["classes"] = get_reusable_class_table(info.table or stored_settings["classes"], str(settings["data"]))
    for key in user_code.CUSTOM_CODE_SETTINGS:
        if matches_stored_code_name(stored_settings[key], settings[key]):
            settings[key] = stored_settings[key]
    if settings["model"] == "auto" and (info.plan or stored_settings["init"]):
        settings["model"] = stored_settings["model"]
    if minutes := settings.pop("minutes", None):
        settings["steps"] = _convert_minutes_to_steps(run, info, minutes)
    return settings


def _convert_minutes_to_steps(run: Run, info: RunInfo, minutes: Any) -> int:
    """Return the stored steps, plus as many as fit into any added minutes at the run's recorded step time."""
    minutes = build_config({"minutes": minutes}).minutes  # This validates the user's value.
    stored_steps = info.config["steps"]
    if minutes == info.minutes:
        return stored_steps
    change = f"minutes: was {info.minutes}, now {minutes:g}"
    if not info.minutes or minutes < info.minutes or info.group is not None:
        raise _make_conflict_error(run, [change])
    checkpoints = run.read_state().checkpoints if run.read_result() else []
    if not checkpoints:
        raise _make_conflict_error(run, [f"{change} (let it finish first)"])
    added_seconds = 60 * (minutes - info.minutes)
    return stored_steps + math.ceil(CostModel.from_checkpoint(checkpoints[0]).estimate_steps(added_seconds))


def _register_custom_code(context: PlanningContext, config: Config, overrides: Mapping[str, Any]) -> None:
    """Import the code that ``overrides`` name, and register it under its stored name, as its file may have moved."""
    stored_names = config.to_flat_dict()
    explicit_config = build_config(user_code.find_import_paths(overrides))
    for key, code in context.load_custom_code(explicit_config).items():
        context.code_by_name[stored_names[key]] = code


def _find_dataset(
    context: PlanningContext, run: Run, info: RunInfo, config: Config, overrides: Mapping[str, Any]
) -> PreparedDataset:
    if "data" in overrides or "classes" in overrides:
        return context.resolve_dataset(config)
    dataset = provenance.find_training_data(run)
    if not dataset:
        raise UserError(f"Cannot find {info.config['data']}, the dataset of {run}. Pass its current path as data=.")
    return dataset


def _describe_immutable_changes(stored_config: ResolvedConfig, config: ResolvedConfig) -> list[str]:
    """Describe the changed immutable settings, other than ``steps``."""
    stored_settings = stored_config.to_flat_dict(SettingCategory.IMMUTABLE) | {"steps": config.steps}
    return describe_setting_changes(stored_settings, config.to_flat_dict(SettingCategory.IMMUTABLE))


def _describe_data_change(info: RunInfo, config: Config, manifest: Manifest) -> str:
    message = f"data: was {info.config['data']} ({info.fingerprint}), now {config.data} ({manifest.fingerprint})"
    stored_release = info.code.partition("+")[0]
    if stored_release != segcore.__version__:
        message += f"; the files have changed, or segcore {info.code} read or split them differently"
    stored_manifest = Manifest.find(parse_storage_path(info.data))
    if stored_manifest and stored_manifest.fingerprint == info.fingerprint:
        message += "; omit data= and classes= to resume on the prepared copy of the original data"
    return message


def _has_init_changed(context: PlanningContext, run: Run, info: RunInfo, config: Config) -> bool:
    """Return whether ``init`` has different weights. They are read only if its path changed or the run needs them."""
    if not config.init:
        return config.init != info.config["init"]
    is_path_changed = config.init != info.config["init"]
    if is_path_changed or (info.init_checksum and needs_initial_weights(run)):
        return context.read_init_weights(config.init).checksum != info.init_checksum
    return False


def _apply_length_change(run: Run, info: RunInfo, config: ResolvedConfig, train_image_count: int) -> ResolvedConfig:
    """Return the config for a run whose ``steps`` differ from the stored value, or raise ``UserError``.

    The run continues unchanged if its completed steps are the same under the new schedule. Otherwise, a finished run
    gets an additional schedule cycle.
    """
    stored_config = info.get_config()
    change = f"steps: was {stored_config.steps}, now {config.steps}"
    if info.group is not None:
        raise _make_conflict_error(run, [f"{change} (it is a trial, and must match the other trials of its sweep)"])
    completed_steps = max((checkpoint.step for checkpoint in run.read_state().checkpoints), default=0)
    stored_schedule = Schedule(stored_config, train_image_count)
    if Schedule(config, train_image_count).is_continuation_of(stored_schedule, completed_steps):
        return config
    if config.steps < stored_config.steps:
        reason = f"the {completed_steps} completed steps would have had different learning rates or crop sizes"
        raise _make_conflict_error(run, [f"{change} ({reason})"])
    if completed_steps != stored_config.steps:
        raise _make_conflict_error(run, [f"{change} (let it finish first; it can then be extended)"])
    schedule = config.schedule.model_copy(update={"restarts": [*config.schedule.restarts, completed_steps]})
    return config.model_copy(update={"schedule": schedule})


def _make_conflict_error(run: Run, conflicts: list[str]) -> UserError:
    return UserError(
        f"{run} exists with other settings:{format_list(conflicts)}\n"
        f"Choose another name. To start from its weights, add {shlex.quote(f'init={run}')}."
    )
