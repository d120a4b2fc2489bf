"""Run the trials of a sweep on Ray Tune.

A single-worker trial trains inside Tune's actor, which is reused, so it starts no process. For a multi-worker trial,
the actor is a driver that reserves no CPU, and Ray Train reserves all of its workers at once. No trial holds one
resource while it waits for another, so a sweep cannot deadlock on a cluster of any size.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ray import tune
from ray.tune.progress_reporter import TrialProgressCallback
from ray.tune.schedulers import ASHAScheduler

from segcore.cluster.events import (
    LogEvent,
    MetricsEvent,
    WorkerEvent,
    WorkerReporter,
    connect_worker,
    open_event_queue,
    run_with_event_polling,
)
from segcore.cluster.placement import Placement
from segcore.cluster.serialization import register_code_by_value
from segcore.cluster.train import fit_in_worker, fit_on_ray
from segcore.errors import Failure, Interrupted, SegcoreError
from segcore.runs.lease import Lease
from segcore.runs.run import HistoryRow
from segcore.training.job import Job

# Tune rejects an empty resource request, so the driver of a multi-worker trial requests a negligible amount of memory.
TRIAL_DRIVER_RESOURCES = {"memory": 2**20}

TrialJobs = Mapping[str, tuple[Job, Placement]]  # The keys are trial names.


class SweepObserver(Protocol):
    """Receives the events of all trials on the driver."""

    def report(self, trial_name: str, row: HistoryRow, /) -> None: ...
    def log_trial_message(self, trial_name: str, message: str, /) -> None: ...
    def on_trial_end(self, trial_name: str, error: SegcoreError | None, /) -> None: ...
    def stop_early(self, trial_name: str, /) -> None: ...
    def should_stop(self) -> bool: ...


def run_trials(trials: TrialJobs, lease: Lease, observer: SweepObserver, search: bool) -> None:
    """Run the trials in order, until all have ended or ``observer.should_stop()`` returns True.

    Args:
        trials: The job and placement of each trial.
        lease: The lease on the sweep directory.
        observer: Receives metrics, log messages and errors. A failed trial is reported here, not raised.
        search: Stop unpromising trials early with ASHA.
    """
    jobs = [job for job, _ in trials.values()]
    placements = [placement for _, placement in trials.values()]
    for job in jobs:
        for factory in job.custom_code.values():
            register_code_by_value(factory)

    def get_trial_resources(tune_config: dict[str, str]) -> tune.PlacementGroupFactory:
        _, placement = trials[tune_config["trial"]]
        if placement.max_workers > 1:
            return tune.PlacementGroupFactory([TRIAL_DRIVER_RESOURCES])
        return tune.PlacementGroupFactory([placement.resources], bundle_label_selector=[placement.label_selector])

    def on_event(event: WorkerEvent) -> None:
        if isinstance(event, MetricsEvent):
            observer.report(event.run_name, event.row)
        elif isinstance(event, LogEvent):
            observer.log_trial_message(event.run_name, event.text)
        else:
            observer.on_trial_end(event.run_name, event.error)

    with open_event_queue() as event_queue, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as tune_directory:
        trainable = tune.with_parameters(_run_trial, trials=trials, lease=lease, event_queue=event_queue, search=search)
        tuner = tune.Tuner(
            tune.with_resources(trainable, get_trial_resources),
            param_space={"trial": tune.grid_search(list(trials))},
            tune_config=tune.TuneConfig(
                scheduler=_NotifyingASHAScheduler(observer.stop_early) if search else None,
                max_concurrent_trials=_get_max_concurrent_trials(placements),
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                name="segcore",
                storage_path=tune_directory,
                verbose=0,
                callbacks=[_NoOpProgressCallback()],
                failure_config=tune.FailureConfig(max_failures=max(job.config.max_failures for job in jobs)),
            ),
        )

        def run_tuner() -> None:
            for result in tuner.fit():
                if result.error and not observer.should_stop():
                    last_line = str(result.error).strip().splitlines()[-1]
                    observer.on_trial_end(result.config["trial"], Failure(last_line))

        run_with_event_polling(event_queue, placements[0], run_tuner, on_event, observer.should_stop)


def _get_max_concurrent_trials(placements: Sequence[Placement]) -> int:
    # Only CPU work on an autoscaling cluster has a label selector. Requesting more than is certain to fit there could
    # start a GPU node.
    if any(placement.label_selector for placement in placements):
        return min(placement.slots // placement.max_workers for placement in placements)
    return max(placement.slots // placement.min_workers for placement in placements)


def _run_trial(tune_config: dict[str, str], trials: TrialJobs, lease: Lease, event_queue: Any, search: bool) -> None:
    """Run one trial inside a Tune actor."""
    trial_name = tune_config["trial"]
    job, placement = trials[trial_name]
    with connect_worker(event_queue, trial_name) as worker_reporter:
        tune_reporter = _TuneReporter(worker_reporter, job.schedule.steps)
        if search:
            # The scheduler of a resumed search starts without state, so the stored validations are replayed.
            for row in job.run.read_state().history:
                tune_reporter.report_to_scheduler(row)
        if job.run.read_result() or worker_reporter.is_stopping:
            return

        reporter = tune_reporter if search else worker_reporter
        try:
            if placement.max_workers > 1:
                fit_on_ray(job, lease, placement, reporter)
            else:
                fit_in_worker(job, lease, placement, reporter)
            worker_reporter.report_completion(None)
        except Interrupted:
            if not worker_reporter.is_stopping:
                raise  # The node is being drained. Raising makes Tune retry the trial on another node.
        except SegcoreError as error:
            worker_reporter.report_completion(error)


class _TuneReporter:
    """A reporter that also sends validations to Tune's scheduler, which can end the trial with ``SystemExit``."""

    def __init__(self, reporter: WorkerReporter, total_steps: int) -> None:
        self._reporter = reporter
        self._total_steps = total_steps

    def report(self, row: HistoryRow) -> None:
        self._reporter.report(row)
        self.report_to_scheduler(row)

    def should_stop(self) -> bool:
        return self._reporter.should_stop()

    def report_to_scheduler(self, row: HistoryRow) -> None:
        if "val_miou" in row and row["step"] < self._total_steps:
            tune.report({"miou": row["val_miou"], "percent": 100 * row["step"] / self._total_steps})


class _NotifyingASHAScheduler(ASHAScheduler):
    """ASHA that calls ``on_stop`` with the name of each trial that it stops.

    At 20% and again at 60% of their steps, only the best third of the trials reported so far continue.
    """

    def __init__(self, on_stop: Callable[[str], None]) -> None:
        super().__init__(time_attr="percent", metric="miou", mode="max", max_t=100, grace_period=20, reduction_factor=3)
        self._on_stop = on_stop

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(controller, trial, result)
        if decision == self.STOP:
            self._on_stop(trial.config["trial"])
        return decision

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles the scheduler, and the callback cannot be pickled.
        return {key: value for key, value in vars(self).items() if key != "_on_stop"}


class _NoOpProgressCallback(TrialProgressCallback):
    """Replaces Tune's default callback, which prints every finished trial even with ``verbose=0``."""

    def on_trial_complete(self, *args: Any, **kwargs: Any) -> None:
        pass
