"""Execute one run, either in the current process or on Ray.

``segcore.cluster`` is imported inside functions, so that a local run never imports Ray.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from segcore.config.schema import Config
from segcore.execution.signals import handle_stop_signals
from segcore.planning.cost_model import TimingProfile
from segcore.planning.hardware import Hardware, detect_local_hardware
from segcore.planning.profiling import TimingReporter, profile_job
from segcore.runs.lease import Lease
from segcore.runtime.device import select_device
from segcore.training.history import Reporter
from segcore.training.job import Job
from segcore.training.trainer import fit

if TYPE_CHECKING:
    from segcore.cluster.placement import Placement

# Launch time beyond this is assumed to be spent waiting for nodes, and does not count against the `minutes` setting.
MAX_LAUNCH_SECONDS = 30


@dataclass(frozen=True)
class Executor:
    """Trains and profiles jobs on the Ray workers of ``placement``, or in the current process if it is None."""

    placement: "Placement | None"

    def has_gpus(self, config: Config) -> bool:
        if self.placement:
            return bool(self.placement.gpus)
        return select_device(config.device).type == "cuda"

    def fit(self, job: Job, lease: Lease, reporter: Reporter) -> None:
        if self.placement:
            from segcore.cluster.train import fit_on_ray

            fit_on_ray(job, lease, self.placement, reporter)
        else:
            fit(job, lease, select_device(job.config.device), reporter)

    def measure_timing(self, job: Job, lease: Lease) -> TimingProfile:
        """Time a few steps of ``job``. On Ray, the profile includes the time to launch the workers."""
        with handle_stop_signals() as stop_event:
            reporter = TimingReporter(stop_event.is_set)
            start_time = time.monotonic()
            if not self.placement:
                profile_job(job, lease, select_device(job.config.device), reporter)
                return reporter.timing_profile

            from segcore.cluster.train import profile_on_ray

            profile_on_ray(job, lease, self.placement, reporter)

        # Training starts new workers, so it incurs the launch and the process warmup a second time.
        profile = reporter.timing_profile
        launch_seconds = min(time.monotonic() - start_time - profile.profiling_seconds, MAX_LAUNCH_SECONDS)
        return replace(
            profile,
            profiling_seconds=profile.profiling_seconds + launch_seconds,
            startup_seconds=profile.startup_seconds + profile.process_warmup_seconds + launch_seconds,
        )


@contextmanager
def create_executor(config: Config, on_ray: bool) -> Iterator[Executor]:
    """Yield the executor for a run, and stay connected to Ray for the duration of the block if it uses Ray.

    Raises:
        UserError: The device or the resources that ``config`` requests are unavailable.
    """
    if should_use_ray(config, on_ray):
        from segcore.cluster.autoscaling import request_placements

        with request_placements([config]) as (placement,):
            yield Executor(placement)
    else:
        select_device(config.device)  # This raises if the device is unavailable.
        yield Executor(None)


def detect_hardware(config: Config, on_ray: bool, run_count: int = 1) -> Hardware:
    """Return the hardware that each of ``run_count`` runs with this config would get."""
    if should_use_ray(config, on_ray):
        from segcore.cluster.autoscaling import detect_cluster_hardware

        return detect_cluster_hardware(config, run_count)
    return detect_local_hardware(config)


def should_use_ray(config: Config, on_ray: bool) -> bool:
    """Return True if ``on_ray`` is set, the run can have several workers, or ``RAY_ADDRESS`` is set."""
    max_workers = config.worker_range[1]
    return on_ray or max_workers > 1 or bool(os.environ.get("RAY_ADDRESS"))
