"""Matches the trials that a command requests to the stored ones, and names the new ones.

The checks here ensure that trials are only pooled if their settings, data and code are the same.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from segcore.config import user_code
from segcore.config.fields import SettingCategory
from segcore.config.parsing import build_config, get_overridden_keys, merge_settings
from segcore.config.schema import AUTO_CONFIGURED_MODELS, Config, filter_by_category, has_computed_default
from segcore.data.resolve import get_reusable_class_table
from segcore.errors import UserError, format_list
from segcore.runs.migrations import matches_stored_code_name
from segcore.runs.sweep import REPLICATE_KEYS, SweepInfo, Trial, serialize_settings
from segcore.sweeps.search_space import SweepPlan, check_trial_count
from segcore.sweeps.settings import (
    DEFAULT_SETTINGS,
    Settings,
    find_varying_keys,
    format_group_name,
    get_trial_settings,
    omit_keys,
)

MAX_GROUP_NAME_LENGTH = 100  # This limit applies in the name of a trial's directory.
# Maps each key of `Trial.contents` to the settings that locate that source.
SETTING_KEYS_BY_SOURCE = {
    "data": ("data", "classes"),
    "init": ("init",),
    **{key: (key,) for key in user_code.CUSTOM_CODE_SETTINGS},
}


@dataclass(frozen=True)
class RequestedTrial:
    """A stored or new trial, with the config that the current command specifies for it."""

    trial: Trial
    config: Config


@dataclass(frozen=True)
class SourceResolver:
    """Reads a trial's sources: its dataset, ``init`` run and custom code. The defaults read nothing.

    Attributes:
        add_inherited_settings: Returns the settings together with those that are inherited from ``init``.
        hash_sources: Returns the content hash of each source, for ``Trial.contents``.
    """

    add_inherited_settings: Callable[[Settings], Settings] = dict
    hash_sources: Callable[[Config], dict[str, str]] = lambda config: {}


def resolve_trials(
    plan: SweepPlan, stored_info: SweepInfo | None, resolver: SourceResolver | None = None, has_scores: bool = True
) -> tuple[list[Trial], list[RequestedTrial]]:
    """Merge the trials of ``plan`` into those of a stored sweep.

    Args:
        plan: The requested trials.
        stored_info: The stored sweep, or None for a new one. It is not modified.
        resolver: Reads the sources of the trials.
        has_scores: Whether any stored trial has finished. Until then, the custom code and the settings of the
            category ``AFFECTS_SCORES`` can still be corrected.

    Returns:
        All trials of the sweep with the stored ones first, and the trials that ``plan`` requests.

    Raises:
        UserError: ``plan`` changes a setting that was fixed, or the content of a source has changed.
    """
    resolver = resolver or SourceResolver()
    trials = [trial.model_copy(deep=True) for trial in stored_info.trials] if stored_info else []
    configs = [
        build_config(settings)
        for overrides in plan.trial_settings
        for settings in _fill_from_stored_trials(overrides, trials, resolver)
    ]
    check_trial_count(len(configs))
    if not has_scores:
        _update_unscored_trials(trials, configs)
    candidates = _build_candidates(configs, trials, resolver)
    if stored_info:
        _check_compatible_extension(trials, candidates, has_type_changed=stored_info.search != plan.is_search)

    varying_keys = find_varying_keys([trial.settings for trial in trials + candidates])
    trials_by_settings = {serialize_settings(trial.settings): trial for trial in trials}
    lowercase_names = {trial.name.lower() for trial in trials}
    requested_trials = {}
    for config, candidate in zip(configs, candidates, strict=True):
        settings_key = serialize_settings(candidate.settings)
        if settings_key not in trials_by_settings:
            candidate.name = _format_trial_name(candidate.settings, config, varying_keys)
            if candidate.name.lower() in lowercase_names:  # The file system may be case-insensitive.
                candidate.name += f"_{hashlib.sha256(settings_key.encode()).hexdigest()[:6]}"
            lowercase_names.add(candidate.name.lower())
            trials_by_settings[settings_key] = candidate
            trials.append(candidate)
        trial = trials_by_settings[settings_key]
        trial.contents = candidate.contents | trial.contents
        requested_trials[settings_key] = RequestedTrial(trial, config.model_copy(update={"name": trial.name}))
    return trials, list(requested_trials.values())


def _format_trial_name(settings: Settings, config: Config, varying_keys: Sequence[str]) -> str:
    group_name = format_group_name(settings, varying_keys)[-MAX_GROUP_NAME_LENGTH:]
    fold = f" fold={config.fold}" if config.folds else ""
    return re.sub(r"[^\w.=+-]+", "_", f"{group_name}{fold} seed={config.seed}").lstrip(".")


def _fill_from_stored_trials(
    overrides: Settings, stored_trials: Sequence[Trial], resolver: SourceResolver
) -> list[Settings]:
    """Complete ``overrides`` from the stored trials, once for each combination of the other settings in them."""
    has_new_init = "init" in overrides and all(trial.settings["init"] != overrides["init"] for trial in stored_trials)
    if has_new_init or not stored_trials:
        overrides = resolver.add_inherited_settings(overrides)
    if not stored_trials:
        return [overrides]

    scored_overrides = filter_by_category(overrides, SettingCategory.IMMUTABLE, SettingCategory.AFFECTS_SCORES)
    group_overrides = omit_keys(scored_overrides, *REPLICATE_KEYS)
    matching_trials = [
        trial
        for trial in stored_trials
        if all(trial.settings.get(key) == value for key, value in group_overrides.items())
    ]
    combinations = {}
    for trial in matching_trials or stored_trials:
        inherited = _get_inherited_settings(trial, overrides)
        combinations[serialize_settings(inherited)] = inherited
    return [merge_settings(inherited, overrides) for inherited in combinations.values()]


def _get_inherited_settings(trial: Trial, overrides: Settings) -> Settings:
    """Return the settings of a stored trial that still apply after ``overrides``."""
    inherited = omit_keys(trial.settings, *get_overridden_keys(overrides))
    if inherited.get("classes") and overrides.get("data", trial.settings["data"]) != trial.settings["data"]:
        inherited["classes"] = get_reusable_class_table(inherited["classes"], str(overrides["data"]))
    if overrides.get("model") in AUTO_CONFIGURED_MODELS and trial.settings["model"] not in AUTO_CONFIGURED_MODELS:
        # An inherited default would count as explicit, which would prevent the automatic plan from choosing it.
        default_keys = [
            key for key in inherited if has_computed_default(key) and inherited[key] == DEFAULT_SETTINGS[key]
        ]
        inherited = omit_keys(inherited, *default_keys)
    user_code.require_explicit_import_paths(inherited, overrides, "This sweep")
    return inherited


def _update_unscored_trials(trials: Sequence[Trial], configs: Sequence[Config]) -> None:
    """Apply the requested ``AFFECTS_SCORES`` settings that are not swept, and discard the hashes of custom code."""
    requested_settings = [config.to_flat_dict(SettingCategory.AFFECTS_SCORES) for config in configs]
    swept_keys = find_varying_keys(requested_settings) + find_varying_keys([trial.settings for trial in trials])
    for trial in trials:
        trial.settings |= omit_keys(requested_settings[0], *swept_keys)
        trial.contents = omit_keys(trial.contents, *user_code.CUSTOM_CODE_SETTINGS)


def _build_candidates(configs: Sequence[Config], stored_trials: list[Trial], resolver: SourceResolver) -> list[Trial]:
    """Return an unnamed trial for each config, in which moved sources have the paths that the sweep stored."""
    stored_keys = {serialize_settings(trial.settings) for trial in stored_trials}
    stored_import_paths = _find_moved_code(stored_trials, configs)
    candidates: list[Trial] = []
    for config in configs:
        settings = get_trial_settings(config)
        for key, import_path in user_code.find_import_paths(settings).items():
            settings[key] = stored_import_paths.get(import_path, import_path)
        is_new = serialize_settings(settings) not in stored_keys
        candidate = Trial(name="", settings=settings, contents=resolver.hash_sources(config))
        _resolve_source_paths(candidate, stored_trials + candidates, is_new)
        candidates.append(candidate)
    return candidates


def _find_moved_code(trials: Sequence[Trial], configs: Sequence[Config]) -> dict[str, str]:
    """Map the new import path of custom code that has moved to its stored path, where the match is unique."""
    old_paths = {path for trial in trials for path in user_code.find_import_paths(trial.settings).values()}
    new_paths = {path for config in configs for path in user_code.find_import_paths(config.to_flat_dict()).values()}
    matches = [
        (new_path, old_path)
        for new_path in new_paths - old_paths
        for old_path in old_paths - new_paths
        if matches_stored_code_name(old_path, new_path)
    ]
    new_counts = Counter(new_path for new_path, _ in matches)
    old_counts = Counter(old_path for _, old_path in matches)
    return {new_path: old_path for new_path, old_path in matches if new_counts[new_path] == old_counts[old_path] == 1}


def _resolve_source_paths(candidate: Trial, other_trials: Sequence[Trial], is_new: bool) -> None:
    """Replace the candidate's ``data`` and ``init`` with the paths under which other trials have the same content.

    Raises:
        UserError: Another trial has the same path for a source, but different content.
    """
    for source, content_hash in candidate.contents.items():
        keys = SETTING_KEYS_BY_SOURCE[source]
        match = next((trial for trial in other_trials if trial.contents.get(source) == content_hash), None)
        if match and source not in user_code.CUSTOM_CODE_SETTINGS:
            candidate.settings |= {key: match.settings[key] for key in keys}
            continue
        if source == "init" and not is_new:  # An existing trial has a copy of its initial weights.
            continue
        paths = {key: candidate.settings[key] for key in keys}
        for trial in other_trials:
            if paths.items() <= trial.settings.items() and trial.contents.get(source, content_hash) != content_hash:
                raise _make_conflict_error(
                    [f"{source}: {candidate.settings[source]} has changed since the sweep's other trials were created"]
                )


def _check_compatible_extension(
    stored_trials: Sequence[Trial], candidates: Sequence[Trial], has_type_changed: bool
) -> None:
    """Allow additional values of any setting, but raise ``UserError`` if the value of a fixed one is replaced."""
    swept_keys = [*find_varying_keys([trial.settings for trial in stored_trials]), *REPLICATE_KEYS]
    stored_settings = stored_trials[0].settings
    changes = []
    for key in omit_keys(stored_settings | candidates[0].settings, *swept_keys):
        new_values = [candidate.settings.get(key) for candidate in candidates]
        if stored_settings.get(key) not in new_values:
            distinct_values = dict.fromkeys(map(str, new_values))
            changes.append(f"{key}: was {stored_settings.get(key)}, now {', '.join(distinct_values)}")
    if has_type_changed:
        changes.append("only one of the two is a search over ranges")
    if changes:
        raise _make_conflict_error(changes, " To compare the two, pass both values as a list.")


def _make_conflict_error(changes: Sequence[str], advice: str = "") -> UserError:
    return UserError(
        f"A sweep of this name exists with other settings:{format_list(changes)}\nChoose another name.{advice}"
    )
