"""Plans one training job for each requested trial."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from segcore.config.fields import SettingCategory
from segcore.config.schema import ResolvedConfig, flatten_settings
from segcore.execution.executor import Executor
from segcore.planning.memory_estimate import estimate_gpu_bytes
from segcore.planning.planner import Planner
from segcore.runs.lease import Lease
from segcore.runs.run import RunInfo
from segcore.runs.sweep import REPLICATE_KEYS, Sweep, Trial, get_group_key, serialize_settings
from segcore.sweeps.settings import Settings, find_varying_keys, format_group_name, get_trial_settings, omit_keys
from segcore.sweeps.trials import RequestedTrial
from segcore.training.job import Job

if TYPE_CHECKING:
    from segcore.cluster.placement import Placement

logger = logging.getLogger(__name__)

SPEED_INDEPENDENT_SETTINGS = (
    "name",
    *REPLICATE_KEYS,
    "lr",
    "optimizer.weight_decay",
    "optimizer.momentum",
    "loss.class_weights",
)


def plan_trial_jobs(
    planner: Planner,
    sweep: Sweep,
    trials: Sequence[Trial],
    requested_trials: Sequence[RequestedTrial],
    operational_settings: Settings,
) -> dict[str, Job]:
    """Return the job of each of ``requested_trials``, by trial name. ``trials`` are all trials of the sweep.

    The defaults and the automatic plan may have changed since the sweep was created. A new trial therefore takes what
    the user did not specify from a sibling, which is a stored trial of the same group.
    """
    varying_keys = find_varying_keys([trial.settings for trial in trials])
    stored_trials = {trial.name: trial for trial in trials if sweep.get_run(trial).exists()}
    siblings = {get_group_key(trial): sweep.get_run(trial) for trial in stored_trials.values()}
    jobs = {}
    for requested in requested_trials:
        trial = requested.trial
        run = sweep.get_run(trial)
        settings = get_trial_settings(requested.config) | operational_settings
        plan_job = partial(planner.plan_job, group=format_group_name(trial.settings, varying_keys))
        if trial.name in stored_trials:
            job = plan_job(_add_stored_settings(settings, run.read_info()), run.directory)
        elif sibling := siblings.get(get_group_key(trial)):
            sibling_info = sibling.read_info()
            model_args = flatten_settings({"model_args": sibling_info.model_args or {}})
            job = plan_job(model_args | _add_stored_settings(settings, sibling_info), run.directory)
            # The model spec now has all of the sibling's arguments. The config lists only the explicit ones, so that
            # the configs of a group differ only in the seed and the fold.
            explicit_model_args = sibling_info.get_config().model_args
            job = replace(job, config=job.config.model_copy(update={"model_args": explicit_model_args}))
        else:
            job = plan_job(settings, run.directory)
        jobs[trial.name] = job
    return jobs


def _add_stored_settings(settings: Settings, info: RunInfo) -> Settings:
    """Fill the unspecified ``settings`` from a stored run, and use that run's number of steps."""
    stored_settings = info.get_config().to_flat_dict(SettingCategory.IMMUTABLE)
    filled = settings | {key: value for key, value in stored_settings.items() if settings.get(key) is None}
    filled |= {"steps": info.config["steps"], "epochs": None, "minutes": None}
    if settings["model"] == "auto":
        filled["model"] = info.config["model"]
    return filled


def estimate_max_gpu_bytes(jobs: Mapping[str, Job]) -> float:
    distinct_jobs = {_get_cost_key(job): job for job in jobs.values()}
    return max(map(estimate_gpu_bytes, distinct_jobs.values()))


def resolve_time_budgets(
    jobs: Mapping[str, Job], placements: Mapping[str, "Placement"], lease: Lease
) -> dict[str, Job]:
    """Convert ``minutes`` to steps. Trials with the same cost per step are timed once, and get equal steps."""
    resolved_jobs = dict(jobs)
    configs_by_cost: dict[str, ResolvedConfig] = {}
    for name, job in jobs.items():
        if not job.config.minutes:
            continue
        cost_key = _get_cost_key(job)
        if cost_key not in configs_by_cost:
            logger.info(f"Measuring the step time of {name}")
            timing = Executor(placements[name]).measure_timing(job, lease)
            configs_by_cost[cost_key] = timing.fit_to_time_budget(job, timing.profiling_seconds).config
        config = configs_by_cost[cost_key]
        resolved_jobs[name] = job.with_steps(config.steps, config.validate_every)
    return resolved_jobs


def _get_cost_key(job: Job) -> str:
    """Return a key that is equal for trials whose steps take the same time and memory."""
    return serialize_settings(omit_keys(job.config.to_flat_dict(), *SPEED_INDEPENDENT_SETTINGS))
