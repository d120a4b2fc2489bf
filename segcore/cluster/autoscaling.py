"""Request workers from a cluster, starting nodes through its autoscaler where necessary."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import ray
import torch
from ray.util import placement_group, remove_placement_group

from segcore.cluster.nodes import GPU_LABEL, Cluster, get_local_cluster, list_live_nodes, subtract_used_resources
from segcore.cluster.placement import (
    Placement,
    choose_gpu_fraction,
    compute_cpu_placement,
    compute_placement,
    select_cpu_nodes,
)
from segcore.cluster.ray_private_api import is_placement_group_infeasible
from segcore.cluster.session import connect_to_ray, has_cluster
from segcore.cluster.wait_logger import ResourceWaitLogger
from segcore.config.schema import Config
from segcore.planning.hardware import Hardware, detect_cpu_hardware, detect_gpu_hardware, get_gpu_bytes
from segcore.runtime.device import check_gpu

RESOURCE_POLL_SECONDS = 1


@contextmanager
def request_placements(
    configs: Sequence[Config], estimate_gpu_bytes: Callable[[], float] | None = None
) -> Iterator[list[Placement]]:
    """Connect to Ray, and yield one placement for each config. The runs divide the cluster between them.

    Args:
        configs: One config per run.
        estimate_gpu_bytes: Returns the GPU memory that the largest run needs. If it is passed, small runs share GPUs.

    Raises:
        UserError: The cluster can never provide the resources that a config requests.
    """
    is_local = not has_cluster()
    distinct_configs = {_get_resource_key(config): config for config in configs}

    def check_local_resources() -> None:
        for config in distinct_configs.values():
            compute_placement(config, get_local_cluster())

    with connect_to_ray(check_local_resources) as cluster:
        if not cluster.is_fully_known:
            for config in distinct_configs.values():
                _start_min_workers(config)
            cluster = replace(cluster, nodes=list_live_nodes())

        gpu_fraction = 1.0
        if estimate_gpu_bytes:

            def get_memory_fraction() -> float:
                return estimate_gpu_bytes() / get_gpu_bytes(_get_smallest_gpu() if is_local else None)

            gpu_fraction = choose_gpu_fraction(configs, cluster, get_memory_fraction)

        placements = {}
        for key, config in distinct_configs.items():
            if gpu_fraction < 1:
                config = config.model_copy(update={"gpus": gpu_fraction})
            placement = compute_placement(config, cluster, len(configs))
            placements[key] = _limit_to_free_cpu_capacity(placement, cluster)
        yield [placements[_get_resource_key(config)] for config in configs]


def request_task_placement(cluster: Cluster) -> Placement:
    """Return the placement for Ray tasks that use one CPU each."""
    if not cluster.is_fully_known:
        _request_resources("CPU", 1, worker_count=1, description="a worker with 1 CPU")
        cluster = replace(cluster, nodes=list_live_nodes())
    placement = compute_cpu_placement(worker_range=(1, 1), cpus=1, cluster=cluster)
    return _limit_to_free_cpu_capacity(placement, cluster)


def detect_cluster_hardware(config: Config, run_count: int = 1) -> Hardware:
    """Return the hardware that each of ``run_count`` runs would get, without starting a local Ray instance."""
    if has_cluster():
        with request_placements([config] * run_count) as placements:
            placement = placements[0]
    else:
        placement = compute_placement(config, get_local_cluster(), run_count)
    if placement.gpus:
        return detect_gpu_hardware(config, None if has_cluster() else _get_smallest_gpu())
    return detect_cpu_hardware(config, placement.cpus * placement.min_workers)


def _get_resource_key(config: Config) -> tuple:
    """Return a key that is equal for configs that request the same resources."""
    return config.device, config.workers, config.cpus, config.gpus


def _get_smallest_gpu() -> torch.device:
    """Return the GPU of this machine that has the least memory."""
    check_gpu()
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return min(devices, key=get_gpu_bytes)


def _start_min_workers(config: Config) -> None:
    """Make an autoscaler with unknown node types start the run's minimum worker count, which reveals their sizes."""
    min_workers = config.worker_range[0]
    if config.device != "cpu":
        gpus = config.gpus or 1
        if _request_resources("GPU", gpus, 1, "a GPU, if the cluster can start one (device=cpu skips this request)"):
            _request_resources("GPU", gpus, min_workers, f"the GPUs of workers={config.workers}")
            return
    if config.device != "cuda":
        _request_resources("CPU", config.cpus or 1, min_workers, f"the CPUs of workers={config.workers}")


def _request_resources(resource: str, amount: float, worker_count: int, description: str) -> bool:
    """Wait until the cluster has ``amount`` of ``resource`` for each worker, without keeping it reserved.

    Returns:
        False if the autoscaler can never provide the resources.
    """
    label_selector = {GPU_LABEL: "!true"} if resource == "CPU" else {}
    bundles = [{resource: amount}] * worker_count
    group = placement_group(bundles, bundle_label_selector=[label_selector] * worker_count)
    try:
        is_unavailable = ray.available_resources().get(resource, 0) < amount * worker_count
        wait_logger = ResourceWaitLogger(description, log_immediately=is_unavailable)
        while not group.wait(RESOURCE_POLL_SECONDS):
            # The autoscaler also reports a request as infeasible while it is at its node limit and other jobs use the
            # nodes, so that report is final only if the resource is idle.
            is_idle = ray.available_resources().get(resource, 0) == ray.cluster_resources().get(resource, 0)
            if is_idle and is_placement_group_infeasible(group):
                return False
            wait_logger.poll()
        return True
    finally:
        remove_placement_group(group)


def _limit_to_free_cpu_capacity(placement: Placement, cluster: Cluster) -> Placement:
    """Limit a CPU placement to the capacity that other jobs leave free, waiting until its minimum fits.

    Ray starts a GPU node for CPU work when all other nodes are full. The limit is unnecessary if every GPU node that
    could start has ``GPU_LABEL``, which the placement's label selector excludes.
    """
    startable_gpu_nodes = [node for node in cluster.nodes if node.gpus and not node.is_running]
    if placement.gpus or all(node.labels.get(GPU_LABEL) == "true" for node in startable_gpu_nodes):
        return placement

    wait_logger = None
    while True:
        free_capacity = placement.compute_capacity(subtract_used_resources(select_cpu_nodes(cluster)))
        if free_capacity >= placement.min_workers:
            return placement.limit_slots(free_capacity)
        if wait_logger is None:
            wait_logger = ResourceWaitLogger(f"other jobs to release resources for {placement}", log_immediately=True)
        wait_logger.poll()
        time.sleep(RESOURCE_POLL_SECONDS)
