"""Runs one training job from the submitting process: plans it, takes its lease, trains it and logs its result."""

import logging
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, cast

from segcore import models
from segcore.config import user_code
from segcore.config.parsing import get_preset_name, read_settings
from segcore.config.schema import Config
from segcore.execution.executor import MAX_LAUNCH_SECONDS, Executor, create_executor, detect_hardware
from segcore.execution.progress import ProgressReporter
from segcore.execution.signals import handle_stop_signals
from segcore.execution.storage_path import resolve_storage_and_name
from segcore.execution.train_result import TrainResult, read_train_result
from segcore.models.pretrained import get_license
from segcore.planning.cost_model import MIN_AVAILABLE_FRACTION, with_expected_seconds
from segcore.planning.hardware import Hardware
from segcore.planning.planner import Planner
from segcore.render import terminal
from segcore.render.log_handler import BOLD
from segcore.render.notebook import NotebookResult
from segcore.runs.lease import Lease, acquire_lease
from segcore.runs.provenance import format_leakage_warning
from segcore.runs.run import Run
from segcore.runs.sweep import Sweep
from segcore.storage import parse_storage_path
from segcore.tracking.context import start_tracking
from segcore.tracking.tracker import Tracker
from segcore.training.job import Job

logger = logging.getLogger(__name__)

NOTEBOOK_FIGURES = ("learning_curve.png", "predictions.png")


def run_training(
    base: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
    *,
    on_ray: bool,
    start_time: float,
    default_model: str | None = None,
    reserved_seconds: float = 0,
) -> TrainResult:
    """Train or resume a run. ``segcore.train`` documents ``base``, ``settings`` and ``on_ray``.

    Args:
        start_time: The Unix time from which the setting ``minutes`` counts.
        default_model: The model of a new run that specifies neither ``model`` nor ``init``.
        reserved_seconds: The part of ``minutes`` that the caller spends on other work.
    """
    job = plan_training(base, settings, on_ray, default_model, reserved_seconds)
    elapsed_seconds = time.time() - start_time + reserved_seconds
    with ExitStack() as stack:
        executor = None
        if not job.has_ended:
            launch_time = time.time()
            executor = stack.enter_context(create_executor(job.config, on_ray))
            elapsed_seconds += min(time.time() - launch_time, MAX_LAUNCH_SECONDS)
            if executor.placement:
                job = job.with_shared_data()

        storage = job.run.directory.parent
        sweep = Sweep(storage)
        if job.info.group is not None and sweep.exists():
            # The run is a trial, and its sweep must not run it concurrently.
            stack.enter_context(acquire_lease(sweep.directory))
            storage = sweep.directory.parent
        lease = stack.enter_context(acquire_lease(job.run.directory))

        _log_job_summary(job)
        if executor and not job.stored_info:
            job = _resolve_duration(job, executor, lease, elapsed_seconds)
        job = job.write_run_files()
        _log_schedule(job)

        tracker = stack.enter_context(start_tracking(lease, storage, job.config.track))
        if executor and not job.run.read_result():
            _fit_with_progress(job, executor, lease, tracker)
        else:
            logger.info("This run has ended already.")
        # This raises if the run diverged, which must happen before the tracker closes the MLflow run.
        result = read_train_result(job.run)
        terminal.log_table(terminal.build_class_score_table(dict(result)))

    # The tracker works in the background, so the ID is only certain to be known after it has closed.
    result["mlflow_run_id"] = tracker.run_ids.get(job.run.directory)
    _log_result(job, result, tracker)
    figure_paths = [job.run.artifact_directory / filename for filename in NOTEBOOK_FIGURES]
    figure_readers = [path.read for path in figure_paths if path.is_file()]
    return cast(TrainResult, NotebookResult(result).with_display(_format_headline(result), figure_readers))


def plan_training(
    base: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
    on_ray: bool,
    default_model: str | None = None,
    reserved_seconds: float = 0,
) -> Job:
    """Validate the arguments of ``run_training`` and return its job. Nothing is written to the run's directory."""
    settings, custom_code = user_code.replace_callables_with_names(settings)
    overrides = read_settings(base, settings)
    preset = get_preset_name(base)
    storage, name = resolve_storage_and_name(overrides)
    run = Run(parse_storage_path(storage) / name) if name else None
    if run:
        run.check_no_foreign_files()
    if run and run.exists():
        if preset and run.read_info().preset == preset:
            # The preset may have changed since, and the run has stored its original values.
            overrides = read_settings(None, settings)
    elif default_model and not overrides.get("init"):
        overrides.setdefault("model", default_model)
    planner = Planner(custom_code, partial(_detect_available_hardware, on_ray, reserved_seconds))
    return planner.plan_job(overrides | {"storage": storage}, run.directory if run else None, preset)


def _detect_available_hardware(on_ray: bool, reserved_seconds: float, config: Config) -> Hardware:
    """Return the run's hardware, with its speed scaled by the fraction of ``minutes`` that is not reserved."""
    hardware = detect_hardware(config, on_ray)
    if not (config.minutes and hardware.encoding_rate):
        return hardware
    available_fraction = max(1 - reserved_seconds / (60 * config.minutes), MIN_AVAILABLE_FRACTION)
    return replace(hardware, encoding_rate=available_fraction * hardware.encoding_rate)


def _resolve_duration(job: Job, executor: Executor, lease: Lease, elapsed_seconds: float) -> Job:
    """Time a new job, either to convert ``minutes`` to steps or to estimate how long its automatic plan takes."""
    # On a GPU, the measurement would add too much to a short run to be worth only an estimate.
    if not job.config.minutes and (not job.info.plan or executor.has_gpus(job.config)):
        return job
    timing = executor.measure_timing(job, lease)
    elapsed_seconds += timing.profiling_seconds
    if job.config.minutes:
        return timing.fit_to_time_budget(job, elapsed_seconds)
    return with_expected_seconds(job, elapsed_seconds + timing.estimate_total_seconds(job))


def _fit_with_progress(job: Job, executor: Executor, lease: Lease, tracker: Tracker) -> None:
    schedule = job.schedule
    with (
        handle_stop_signals() as stop_event,
        terminal.show_progress("Training", schedule.steps, schedule.count_crop_pixels) as update_progress,
    ):
        executor.fit(job, lease, ProgressReporter(job, tracker, stop_event, update_progress))


def _log_job_summary(job: Job) -> None:
    config = job.config
    splits = job.manifest.splits
    dataset_name = "synthetic street scenes" if config.data == "demo" else config.data
    train_image_count = len(set(job.manifest.get_sample_order("train")))  # Distillation repeats some images.
    logger.info(
        f"{config.name}: {config.model} ({job.info.parameters:,} trainable parameters) on {dataset_name} "
        f"({train_image_count:,} train, {splits['val'].images:,} val, {len(job.spec.classes)} classes)",
        extra=BOLD,
    )
    if not job.stored_info:
        for choice in job.info.plan:
            logger.info(f"  {choice}")
        for warning in (*job.info.notes, *job.info.split_faults):
            logger.warning(f"  {warning}")
    encoder = models.get_encoder_name(config.model, job.spec.model_args)
    if encoder and job.info.pretrained_checksum:
        logger.info(f"  Pretrained weights: {encoder}, license {get_license(encoder)}")


def _log_schedule(job: Job) -> None:
    config = job.config
    message = (
        f"{config.steps:,} steps with batch size {config.batch_size} and crop {config.to_flat_dict()['crop']}, "
        f"{config.optimizer.name} with lr={config.lr:g}"
    )
    if job.info.expected_seconds and not job.stored_info:
        message += f". Expected: {terminal.format_duration(job.info.expected_seconds)} in total"
    logger.info(message)


def _format_headline(result: TrainResult) -> str:
    return (
        f"Val {terminal.format_score_summary(dict(result))} (best weights, step {result['best_step']}); "
        f"{terminal.format_duration(result['train_seconds'])} at {result['images_per_second']:.0f} images/s."
    )


def _log_result(job: Job, result: TrainResult, tracker: Tracker) -> None:
    logger.info(_format_headline(result), extra=BOLD)
    val_image_count = job.manifest.get_split("val").images
    if leakage_warning := format_leakage_warning(result["trained_on_images"], val_image_count):
        logger.warning(leakage_warning)
    for warning in (*result["split_faults"], *result["notes"]):
        logger.warning(warning)
    if job.info.pretrained_checksum:
        logger.info("These scores use pretrained weights.")
    logger.info(f"Run:     {job.run}\nFigures: {job.run.artifact_directory}")
    if job.run.directory in tracker.run_ids:
        logger.info(f"MLflow:  {tracker.format_ui_hint(job.run.directory)}")
