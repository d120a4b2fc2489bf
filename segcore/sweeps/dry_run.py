"""Describes the trials of a sweep without running them."""

import logging
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, TypedDict

from segcore.config.schema import Config
from segcore.errors import format_count
from segcore.render import terminal
from segcore.runs.sweep import Sweep, Trial, get_group_key, get_group_settings
from segcore.sweeps import statistics
from segcore.sweeps.comparisons import select_comparable_pairs
from segcore.sweeps.groups import TrialGroup
from segcore.sweeps.search_space import SweepPlan
from segcore.sweeps.settings import DEFAULT_SETTINGS, find_varying_keys, format_group_name
from segcore.sweeps.trials import RequestedTrial

logger = logging.getLogger(__name__)

PENDING_STATUS = "to run"


class PlannedTrial(TypedDict):
    name: str
    config: dict[str, Any]
    status: str  # One of "to run", "finished", "diverged" and "stopped".


class DryRunResult(TypedDict):
    """The result of ``segcore.sweep(dry_run=True)``."""

    sweep: str  # The sweep's directory.
    trials: list[PlannedTrial]
    too_few_seeds: bool  # Whether no comparison could be significant, whatever the scores.
    seeds_needed: int | None  # The seeds per group that a significant result needs, or None if no test depends on it.


def describe_trials(
    sweep: Sweep, plan: SweepPlan, trials: Sequence[Trial], requested_trials: Sequence[RequestedTrial]
) -> DryRunResult:
    """Log a table of the requested groups, and return the requested trials. ``trials`` are all trials of the sweep."""
    varying_keys = find_varying_keys([trial.settings for trial in trials])
    planned_trials: list[PlannedTrial] = []
    seeds_by_group = defaultdict(list)
    pending_counts: Counter[str] = Counter()
    for requested in requested_trials:
        result = sweep.get_run(requested.trial).read_result()
        settings = requested.config.to_flat_dict()
        if "score_train" not in requested.config.model_fields_set:
            settings["score_train"] = True  # A sweep enables it by default.
        status = result.status if result else PENDING_STATUS
        planned_trials.append({"name": requested.trial.name, "config": settings, "status": status})

        group_name = format_group_name(requested.trial.settings, varying_keys)
        seeds_by_group[group_name].append(str(requested.config.seed))
        pending_counts[group_name] += status == PENDING_STATUS

    rows = [
        [name, ", ".join(dict.fromkeys(seeds)), str(pending_counts[name])] for name, seeds in seeds_by_group.items()
    ]
    terminal.log_table(terminal.build_table(["group", "seeds", "trials to run"], rows))
    shared_settings = _format_shared_settings(requested_trials[0].config, varying_keys)
    logger.info(f"{format_count(len(planned_trials), 'trial')} in {sweep}, all with {shared_settings}")

    sample_sizes = [] if plan.is_search else _list_sample_sizes(trials, plan.tied_keys)
    seeds_needed = statistics.compute_required_seed_count(len(sample_sizes)) if sample_sizes else None
    min_p_values = [statistics.compute_min_p_value(*sizes) for sizes in set(sample_sizes)]
    too_few_seeds = bool(sample_sizes) and min(min_p_values) * len(sample_sizes) >= statistics.ALPHA
    if too_few_seeds and seeds_needed:
        logger.warning(
            f"Too few seeds for any verdict: with {format_count(len(sample_sizes), 'comparison')}, a statistically "
            f"significant result needs at least {seeds_needed} seeds per group, as with seed=0..{seeds_needed - 1}."
        )
    return {"sweep": str(sweep), "trials": planned_trials, "too_few_seeds": too_few_seeds, "seeds_needed": seeds_needed}


def _list_sample_sizes(trials: Sequence[Trial], tied_keys: Sequence[str]) -> list[tuple[int, int]]:
    """Return the two seed counts of each comparison. Cross-validation compares folds, so it has no such limit."""
    seed_counts = Counter(map(get_group_key, trials))
    settings_by_key = {get_group_key(trial): get_group_settings(trial) for trial in trials}
    groups = [TrialGroup(key, settings) for key, settings in settings_by_key.items()]
    pairs = select_comparable_pairs(groups, tied_keys)
    if any(first.fold_count for first, _ in pairs):
        return []
    return [(seed_counts[first.name], seed_counts[second.name]) for first, second in pairs]


def _format_shared_settings(config: Config, varying_keys: Sequence[str]) -> str:
    """Format ``data`` and the non-default settings that all trials share as command-line arguments."""
    arguments = [
        f"{key}={value}"
        for key, value in config.to_flat_dict().items()
        if key not in (*varying_keys, "name") and (key == "data" or value != DEFAULT_SETTINGS.get(key))
    ]
    return shlex.join(arguments)
