"""Run plain functions as Ray tasks. ``prepare`` uses this to write shards on a whole cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import ray

from segcore.cluster.autoscaling import request_task_placement
from segcore.cluster.placement import Placement
from segcore.cluster.session import connect_to_ray, initialize_worker
from segcore.cluster.wait_logger import ResourceWaitLogger
from segcore.errors import SegcoreError
from segcore.runtime.threads import TaskRunner


@contextmanager
def open_ray_task_runner() -> Iterator[TaskRunner]:
    """Connect to Ray, and yield a function that runs tasks on one CPU each and yields their results in order."""
    with connect_to_ray() as cluster:
        yield partial(_run_tasks, request_task_placement(cluster))


def _run_tasks(placement: Placement, tasks: Iterable[Callable[[], Any]]) -> Iterator[Any]:
    remote_function = _run_task.options(label_selector=placement.label_selector)
    wait_logger: ResourceWaitLogger | None = ResourceWaitLogger.from_placement(placement)
    remaining_tasks = iter(tasks)
    ordered_refs: list[Any] = []
    running_refs: list[Any] = []
    while True:
        # Submitting more tasks than there are CPUs would make the autoscaler start a GPU node for them.
        for task in islice(remaining_tasks, placement.slots - len(running_refs)):
            ref = remote_function.remote(task)
            running_refs.append(ref)
            ordered_refs.append(ref)
        if not running_refs:
            return

        finished_refs, running_refs = ray.wait(running_refs, timeout=1, fetch_local=False)
        if finished_refs:
            wait_logger = None
        elif wait_logger:
            wait_logger.poll()

        while ordered_refs and ordered_refs[0] not in running_refs:
            result = ray.get(ordered_refs.pop(0))
            if isinstance(result, SegcoreError):
                raise result
            yield result


@ray.remote(num_cpus=1)
def _run_task(task: Callable[[], Any]) -> Any:
    initialize_worker()
    try:
        return task()
    except SegcoreError as error:  # If it were raised, Ray would wrap its message in a traceback.
        return error
