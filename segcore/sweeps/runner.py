"""Runs the pending trials of a sweep on Ray, and then writes the report."""

import logging
import os
import shlex
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from rich.live import Live

from segcore.config import user_code
from segcore.config.fields import SettingCategory
from segcore.config.parsing import get_preset_name
from segcore.config.schema import Config
from segcore.errors import Interrupted, UserError, format_count
from segcore.execution.executor import detect_hardware
from segcore.execution.signals import handle_stop_signals
from segcore.execution.storage_path import resolve_storage_and_name
from segcore.planning.planner import Planner
from segcore.render import terminal
from segcore.render.log_handler import BOLD
from segcore.runs.directory import generate_unique_name
from segcore.runs.lease import Lease, acquire_lease
from segcore.runs.run import Run
from segcore.runs.sweep import Sweep, SweepInfo, Trial
from segcore.storage import StoragePath, parse_storage_path
from segcore.sweeps.dry_run import DryRunResult, describe_trials
from segcore.sweeps.jobs import estimate_max_gpu_bytes, plan_trial_jobs, resolve_time_budgets
from segcore.sweeps.progress import SweepProgress
from segcore.sweeps.report import write_report
from segcore.sweeps.report_schema import SweepReport
from segcore.sweeps.search_space import SweepPlan, build_sweep_plan
from segcore.sweeps.settings import Settings, omit_keys
from segcore.sweeps.trials import SourceResolver, resolve_trials
from segcore.tracking.context import start_tracking
from segcore.tracking.tracker import Tracker
from segcore.training.job import Job

if TYPE_CHECKING:
    from segcore.cluster.placement import Placement

logger = logging.getLogger(__name__)


def run_sweep(
    base: str | os.PathLike[str] | None, settings: Mapping[str, Any], dry_run: bool
) -> SweepReport | DryRunResult:
    """Create, resume or extend a sweep. ``segcore.sweep`` documents the arguments."""
    settings, custom_code = user_code.replace_callables_with_names(settings)
    plan = build_sweep_plan(base, settings)
    planner = Planner(custom_code, partial(detect_hardware, on_ray=True, run_count=len(plan.trial_settings)))
    storage, name = resolve_storage_and_name(plan.trial_settings[0])
    sweep = Sweep(parse_storage_path(storage) / (name or generate_unique_name("sweep")))
    sweep.check_no_foreign_files()

    stored_info = _read_stored_info(sweep)
    preset = get_preset_name(base)
    if preset and stored_info and stored_info.preset == preset:
        # The preset may have changed since, and the stored trials have its original values.
        plan = build_sweep_plan(None, settings)
    stored_runs = [run for run in map(sweep.get_run, stored_info.trials) if run.exists()] if stored_info else []
    if dry_run and not stored_runs:  # The data may not be available yet, so it is not read.
        resolver = SourceResolver(planner.add_inherited_settings)
    else:
        resolver = SourceResolver(planner.add_inherited_settings, partial(_hash_trial_sources, planner))
    has_scores = any(result and result.status == "finished" for result in map(Run.read_result, stored_runs))
    trials, requested_trials = resolve_trials(plan, stored_info if stored_runs else None, resolver, has_scores)
    if dry_run:
        return describe_trials(sweep, plan, trials, requested_trials)

    operational_settings = _get_operational_settings(plan, stored_runs) | {"storage": storage}
    jobs = plan_trial_jobs(planner, sweep, trials, requested_trials, operational_settings)
    info = _build_sweep_info(plan, trials, jobs, preset, stored_info)
    return _execute_sweep(sweep, info, stored_info, jobs, parse_storage_path(storage))


def _read_stored_info(sweep: Sweep) -> SweepInfo | None:
    return sweep.read_info() if sweep.exists() else None


def _hash_trial_sources(planner: Planner, config: Config) -> dict[str, str]:
    hashes = {"data": planner.resolve_dataset(config).manifest.fingerprint}
    if config.init:
        with suppress(UserError):  # Only a new trial needs the `init` run, and planning it raises this error again.
            hashes["init"] = planner.read_init_weights(config.init).checksum
    for key, code in planner.load_custom_code(config).items():
        if code_hash := user_code.hash_source_code(code):
            hashes[key] = code_hash
    return hashes


def _get_operational_settings(plan: SweepPlan, stored_runs: Sequence[Run]) -> Settings:
    """Return the settings that control where and how trials run: those of a stored trial, overridden by ``plan``."""
    if stored_runs:
        stored_settings = stored_runs[0].read_info().get_config().to_flat_dict(SettingCategory.OPERATIONAL)
        defaults = omit_keys(stored_settings, "validate_every")  # It depends on each trial's number of steps.
    else:
        defaults = {"score_train": True}
    operational_keys = Config().to_flat_dict(SettingCategory.OPERATIONAL)
    return defaults | {key: value for key, value in plan.trial_settings[0].items() if key in operational_keys}


def _build_sweep_info(
    plan: SweepPlan, trials: list[Trial], jobs: Mapping[str, Job], preset: str | None, stored_info: SweepInfo | None
) -> SweepInfo:
    info = SweepInfo(
        id=uuid.uuid4().hex,
        experiment=_get_shared_config(jobs).experiment,
        preset=preset,
        trials=trials,
        tied=plan.tied_keys,
        search=plan.is_search,
    )
    if stored_info:
        info.id = stored_info.id
        info.preset = stored_info.preset
        info.tied = plan.tied_keys or stored_info.tied
        info.failures = omit_keys(stored_info.failures, *jobs)  # The requested trials are retried.
    return info


def _get_shared_config(jobs: Mapping[str, Job]) -> Config:
    """Return the config of one job, for its operational settings, which are the same in all jobs."""
    return next(iter(jobs.values())).config


def _execute_sweep(
    sweep: Sweep, info: SweepInfo, stored_info: SweepInfo | None, jobs: dict[str, Job], storage: StoragePath
) -> SweepReport:
    with ExitStack() as stack:
        placements = {}
        if not all(job.has_ended for job in jobs.values()):
            placements = stack.enter_context(_request_trial_placements(jobs))
            jobs = {name: job.with_gpu_fraction(placements[name].gpus) for name, job in jobs.items()}

        lease = stack.enter_context(acquire_lease(sweep.directory))
        if _read_stored_info(sweep) != stored_info:
            raise UserError(f"Another job has changed {sweep} while this one was starting. Run this command again.")
        sweep.write_info(info)
        jobs = {name: job if job.has_ended else job.with_shared_data() for name, job in jobs.items()}
        jobs = resolve_time_budgets(jobs, placements, lease)
        jobs = {name: job.write_run_files() for name, job in jobs.items()}

        tracker = stack.enter_context(start_tracking(lease, storage, _get_shared_config(jobs).track))
        _run_pending_trials(sweep, info, jobs, placements, lease, tracker)
        report = write_report(sweep)

    if sweep.directory in tracker.run_ids:
        logger.info(f"MLflow: {tracker.format_ui_hint(sweep.directory)}")
    report["mlflow_run_id"] = tracker.run_ids.get(sweep.directory)
    return report


@contextmanager
def _request_trial_placements(jobs: Mapping[str, Job]) -> Iterator[dict[str, "Placement"]]:
    """Connect to Ray, and yield the resources of each trial by name."""
    from segcore.cluster.autoscaling import request_placements

    # Trials with a time budget do not share a GPU, because their step time is measured on a whole one.
    has_time_budget = any(job.info.minutes for job in jobs.values())
    estimate_gpu_bytes = None if has_time_budget else partial(estimate_max_gpu_bytes, jobs)
    with request_placements([job.config for job in jobs.values()], estimate_gpu_bytes) as placements:
        gpu_fraction = placements[0].gpus
        if not _get_shared_config(jobs).gpus and 0 < gpu_fraction < 1:
            logger.info(f"{round(1 / gpu_fraction)} trials share each GPU. To compare their speed, set gpus=1.")
        yield dict(zip(jobs, placements, strict=True))


def _run_pending_trials(
    sweep: Sweep,
    info: SweepInfo,
    jobs: Mapping[str, Job],
    placements: Mapping[str, "Placement"],
    lease: Lease,
    tracker: Tracker,
) -> None:
    """Run the trials that have no result and record their failures. Raise ``Interrupted`` after a stop signal."""
    with handle_stop_signals() as stop_event, closing(SweepProgress(jobs, tracker, stop_event)) as progress:
        pending_names = progress.list_pending_trials()
        ended_names = [name for name in jobs if name not in pending_names]
        trial_count = format_count(len(jobs), "trial")
        logger.info(f"{sweep.directory.name}: {trial_count}, {len(pending_names)} of them to run", extra=BOLD)
        for name in ended_names:  # A sweep that was killed may not have sent these to MLflow.
            tracker.log(jobs[name].run.directory, status="FINISHED")
        if not pending_names:
            return

        from segcore.cluster.sweep import run_trials

        # A resumed search replays its ended trials first, so that the scheduler has their scores.
        scheduled_names = ended_names + pending_names if info.search else pending_names
        trial_jobs = {name: (jobs[name], placements[name]) for name in scheduled_names}
        with Live(progress, console=terminal.console, transient=True, refresh_per_second=2, redirect_stdout=False):
            run_trials(trial_jobs, lease, progress, info.search)
        sweep.write_info(info.model_copy(update={"failures": info.failures | progress.failures}))
        if progress.list_pending_trials():
            name_argument = shlex.quote(f"name={sweep.directory.name}")
            raise Interrupted(f"Stopped and saved. To resume, run the command again with {name_argument}")
