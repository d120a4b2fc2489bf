"""Run the training loop on Ray Train workers.

Ray Train's checkpoints and retries are not used. The run directory is the only record of progress, so a run can move
between Ray and a single machine, and only transient failures are retried.
"""

import logging
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer

from segcore.cluster.events import (
    LogEvent,
    MetricsEvent,
    WorkerEvent,
    connect_worker,
    open_event_queue,
    run_with_event_polling,
)
from segcore.cluster.nodes import get_current_node_id
from segcore.cluster.placement import Placement
from segcore.cluster.ray_private_api import get_draining_node_ids
from segcore.cluster.rendezvous import PrivateTorchConfig
from segcore.cluster.serialization import register_code_by_value
from segcore.errors import DatasetReadError, Failure, Interrupted, SegcoreError, UserError
from segcore.planning.profiling import TimingReporter, profile_job
from segcore.runs.lease import Lease
from segcore.training.compilation import CompilationError, disable_compilation
from segcore.training.error_classification import format_out_of_memory_message, is_transient_error
from segcore.training.history import Reporter
from segcore.training.job import Job
from segcore.training.trainer import fit

logger = logging.getLogger(__name__)

MAX_FAILURE_REASON_LENGTH = 200

WorkerFunction = Callable[[Job, Lease, torch.device, Reporter], None]


@dataclass(frozen=True)
class _WorkerArguments:
    job: Job
    lease: Lease
    placement: Placement
    event_queue: Any
    function: WorkerFunction


def fit_on_ray(job: Job, lease: Lease, placement: Placement, reporter: Reporter) -> None:
    """Run ``fit`` on Ray workers. If a worker is lost or its node is drained, new workers resume the run.

    Raises:
        Interrupted: ``reporter`` requested a stop, or the driver's node is being drained.
        Failure: Workers failed more than ``max_failures`` times, or raised an error that a retry would repeat.
        UserError: A worker ran out of memory.
    """
    logger.info(f"On Ray: {placement}")
    _run_with_retries(job, lease, placement, reporter, fit, is_done=lambda: job.run.read_result() is not None)


def profile_on_ray(job: Job, lease: Lease, placement: Placement, reporter: TimingReporter) -> None:
    """Run ``profile_job`` on Ray workers. The measurements are collected in ``reporter``."""
    _run_with_retries(job, lease, placement, reporter, profile_job, is_done=lambda: bool(reporter.rows))


def fit_in_worker(
    job: Job, lease: Lease, placement: Placement, reporter: Reporter, function: WorkerFunction = fit
) -> None:
    """Run ``function`` in the calling worker, and convert deterministic errors to ``Failure``, which is not retried."""
    try:
        function(job, lease, placement.configure_worker(), reporter)
    except Exception as error:
        if isinstance(error, SegcoreError) or is_transient_error(error):
            raise
        raise Failure(
            f"Training failed with an error that a retry would repeat:\n{traceback.format_exc().strip()}"
        ) from error


def _run_with_retries(
    job: Job,
    lease: Lease,
    placement: Placement,
    reporter: Reporter,
    function: WorkerFunction,
    is_done: Callable[[], bool],
) -> None:
    for factory in job.custom_code.values():
        register_code_by_value(factory)
    max_failures = job.config.max_failures
    failure_count = 0
    while not is_done():
        try:
            _run_attempt(job, lease, placement, reporter, function)
        except Interrupted:
            if reporter.should_stop() or get_current_node_id() in get_draining_node_ids():
                raise
            logger.info("A node is being drained. The run has saved a checkpoint, and resumes on other workers.")
        except CompilationError as error:
            job = disable_compilation(job, error)
        except TrainingFailedError as error:
            message = str(error)
            if "OutOfMemoryError" in message or "running low on memory" in message:
                raise UserError(format_out_of_memory_message(job.config)) from error
            failure_count += 1
            if failure_count > max_failures:
                raise Failure(
                    f"Workers failed {failure_count} times, which exceeds max_failures={max_failures}. "
                    f"The run can be resumed. The last error was:\n{message}"
                ) from error
            reason = message.strip().splitlines()[-1][:MAX_FAILURE_REASON_LENGTH]
            logger.info(
                f"A worker failed ({reason}). "
                f"Restarting from the latest checkpoint (retry {failure_count} of {max_failures})."
            )


def _run_attempt(job: Job, lease: Lease, placement: Placement, reporter: Reporter, function: WorkerFunction) -> None:
    """Start one group of workers, and forward their events to ``reporter`` until they end."""
    worker_errors: list[SegcoreError] = []

    def on_event(event: WorkerEvent) -> None:
        if isinstance(event, MetricsEvent):
            reporter.report(event.row)
        elif isinstance(event, LogEvent):
            logger.info(event.text)
        elif event.error:
            worker_errors.append(event.error)

    is_elastic = placement.min_workers != placement.max_workers
    with open_event_queue() as event_queue, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as ray_directory:
        trainer = TorchTrainer(
            _run_worker,
            train_loop_config={"arguments": _WorkerArguments(job, lease, placement, event_queue, function)},
            torch_config=PrivateTorchConfig(backend="nccl" if placement.gpus else "gloo"),
            scaling_config=ScalingConfig(
                num_workers=placement.worker_range if is_elastic else placement.min_workers,
                use_gpu=bool(placement.gpus),
                resources_per_worker=placement.resources,
                label_selector=placement.label_selector or None,
            ),
            run_config=RunConfig(name="segcore", storage_path=ray_directory),
        )
        try:
            has_ended = run_with_event_polling(event_queue, placement, trainer.fit, on_event, reporter.should_stop)
            if not has_ended:
                raise Interrupted(
                    f"Stopped while no worker was running. To resume, run again with name={job.config.name}"
                )
        except TrainingFailedError:
            if not worker_errors:  # An error that a worker reported is more specific, and is raised below.
                raise

    # Any other error takes precedence over an interruption.
    for error in worker_errors:
        if not isinstance(error, Interrupted):
            raise error
    if worker_errors:
        raise worker_errors[0]


def _run_worker(train_loop_config: dict[str, _WorkerArguments]) -> None:
    """Run as the entry point of each Ray Train worker."""
    arguments = train_loop_config["arguments"]
    with connect_worker(arguments.event_queue, arguments.job.run.directory.name) as reporter:
        try:
            fit_in_worker(arguments.job, arguments.lease, arguments.placement, reporter, arguments.function)
        except (Interrupted, DatasetReadError) as error:  # All workers raise these together, so all can exit normally.
            reporter.report_completion(error)
        except SegcoreError as error:
            reporter.report_completion(error)
            raise
