"""Compute the CPUs and GPUs that each worker requests, and reject requests that the cluster can never satisfy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from segcore.cluster.nodes import GPU_LABEL, MAX_NODES_PER_TYPE, Cluster, Node
from segcore.config.schema import Config
from segcore.errors import UserError
from segcore.runtime.device import select_device

MAX_CPUS_PER_GPU_WORKER = 6
MAX_WORKERS_PER_CPU = 4
MAX_TRIALS_PER_GPU = 4
MIN_CPUS_PER_SHARED_TRIAL = 2
ROUNDING_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Placement:
    """The resource request of one run.

    Attributes:
        worker_range: The minimum and maximum number of workers.
        cpus: The CPUs per worker.
        gpus: The GPUs per worker.
        slots: The number of such workers that all runs together may request at once.
        label_selector: The Ray label selector that a worker's node must match.
    """

    worker_range: tuple[int, int]
    cpus: float
    gpus: float = 0
    slots: int = 0
    label_selector: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        resources = " and ".join(f"{amount:g} {name}" for name, amount in self.resources.items())
        if self.max_workers == 1:
            return f"1 worker with {resources}"
        if self.min_workers == self.max_workers:
            return f"{self.max_workers} workers with {resources} each"
        return f"{self.min_workers} to {self.max_workers} workers with {resources} each"

    @property
    def min_workers(self) -> int:
        return self.worker_range[0]

    @property
    def max_workers(self) -> int:
        return self.worker_range[1]

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}

    def compute_capacity(self, nodes: Sequence[Node]) -> int:
        """Return the number of workers that fit on ``nodes``."""
        capacity = 0
        for node in nodes:
            worker_count = node.cpus / self.cpus
            if self.gpus:
                worker_count = min(worker_count, node.gpus / self.gpus)
            capacity += math.floor(worker_count + ROUNDING_TOLERANCE)
        return capacity

    def limit_slots(self, slots: int) -> "Placement":
        """Return a copy that requests at most ``slots`` workers at once."""
        return replace(self, slots=slots, worker_range=(self.min_workers, min(self.max_workers, slots)))

    def configure_worker(self) -> torch.device:
        """Limit the calling worker's PyTorch threads to its CPUs, and return its device."""
        torch.set_num_threads(max(1, int(self.cpus)))
        return select_device("cuda" if self.gpus else "cpu")


def compute_placement(config: Config, cluster: Cluster, run_count: int = 1) -> Placement:
    """Return the placement of one run, when ``run_count`` runs with this config divide the cluster between them.

    Raises:
        UserError: The cluster can never provide the resources that ``config`` requests.
    """
    if config.device.startswith("cuda:"):
        raise UserError(
            f"device={config.device} is not supported on Ray, which assigns the GPUs itself. "
            "Set device=cuda, and select GPUs with CUDA_VISIBLE_DEVICES."
        )
    gpu_nodes = [node for node in cluster.nodes if node.gpus]
    if config.device == "cuda" or (config.device == "auto" and gpu_nodes):
        return _select_first_feasible([_compute_gpu_placement(config, gpu_nodes)], gpu_nodes, cluster)
    return compute_cpu_placement(config.worker_range, config.cpus, cluster, run_count)


def compute_cpu_placement(
    worker_range: tuple[int, int], cpus: float | None, cluster: Cluster, run_count: int = 1
) -> Placement:
    """Return a placement without GPUs.

    If ``cpus`` is None, each worker gets the largest CPU count with which all ``run_count`` runs fit at once, and at
    least one CPU. Workers get a fraction of a CPU only if a single run does not fit otherwise.
    """
    nodes = select_cpu_nodes(cluster)
    excludes_gpu_nodes = cluster.has_autoscaler and not any(node.gpus for node in nodes)
    label_selector = {GPU_LABEL: "!true"} if excludes_gpu_nodes else {}

    def make_candidate(cpus_per_worker: float) -> Placement:
        return Placement(worker_range, _round_cpu_request(cpus_per_worker), label_selector=label_selector)

    if cpus:
        return _select_first_feasible([make_candidate(cpus)], nodes, cluster)

    candidates = []
    max_node_cpus = int(max((node.cpus for node in nodes), default=0))
    for cpu_count in range(max_node_cpus, 0, -1):
        candidate = make_candidate(cpu_count)
        if candidate.compute_capacity(nodes) >= candidate.max_workers * run_count:
            candidates.append(candidate)
    candidates += [make_candidate(1 / worker_count) for worker_count in range(1, MAX_WORKERS_PER_CPU + 1)]
    return _select_first_feasible(candidates, nodes, cluster)


def select_cpu_nodes(cluster: Cluster) -> list[Node]:
    """Return the nodes that CPU work may use.

    Under an autoscaler, CPU work must neither start a GPU node nor keep one running. It uses running GPU nodes only if
    the cluster has no other nodes with CPUs.
    """
    cpu_nodes = [node for node in cluster.nodes if node.cpus and not node.gpus]
    if cluster.has_autoscaler and cpu_nodes:
        return cpu_nodes
    return [node for node in cluster.nodes if node.is_running]


def choose_gpu_fraction(configs: Sequence[Config], cluster: Cluster, get_memory_fraction: Callable[[], float]) -> float:
    """Return the fraction of a GPU for each trial of a sweep. Trials share GPUs only if they outnumber them.

    Args:
        configs: One config per trial.
        cluster: The cluster that runs the trials.
        get_memory_fraction: Returns the largest fraction of a GPU's memory that any trial needs.
    """
    gpu_nodes = [node for node in cluster.nodes if node.gpus]
    can_share = all(not config.gpus and config.workers == "1" and config.device != "cpu" for config in configs)
    if not (gpu_nodes and can_share):
        return 1
    cpus_per_trial = max(config.cpus or MIN_CPUS_PER_SHARED_TRIAL for config in configs)
    trials_per_gpu = min(
        MAX_TRIALS_PER_GPU,
        math.ceil(len(configs) / sum(node.gpus for node in gpu_nodes)),
        int(_compute_cpus_per_gpu(gpu_nodes) / cpus_per_trial),
    )
    if trials_per_gpu > 1:
        trials_per_gpu = min(trials_per_gpu, int(1 / get_memory_fraction()))
    return math.floor(100 / max(trials_per_gpu, 1)) / 100


def _compute_gpu_placement(config: Config, gpu_nodes: Sequence[Node]) -> Placement:
    min_workers, max_workers = config.worker_range
    gpus = config.gpus or 1
    if gpus < 1 and max_workers > 1:
        raise UserError(
            f"gpus={gpus:g} requires workers=1, not workers={config.workers}: a run's workers cannot share a GPU."
        )
    total_gpus = sum(node.gpus for node in gpu_nodes)
    if total_gpus < min_workers * gpus:
        raise UserError(
            f"workers={config.workers} needs {min_workers * gpus:g} GPUs, but only {total_gpus:g} are available. "
            "Reduce workers, or set device=cpu."
        )
    cpus = config.cpus or min(_compute_cpus_per_gpu(gpu_nodes) * gpus, MAX_CPUS_PER_GPU_WORKER)
    return Placement(config.worker_range, _round_cpu_request(cpus), gpus)


def _compute_cpus_per_gpu(gpu_nodes: Sequence[Node]) -> float:
    """Return the lowest ratio of CPUs to GPUs among the nodes."""
    return min(node.cpus / node.gpus for node in gpu_nodes)


def _select_first_feasible(candidates: Sequence[Placement], nodes: Sequence[Node], cluster: Cluster) -> Placement:
    """Return the first candidate whose minimum worker count fits on ``nodes``, with its ``slots`` set."""
    for placement in candidates:
        capacity = placement.compute_capacity(nodes)
        if capacity < placement.min_workers:
            continue
        if not cluster.is_fully_known:
            return replace(placement, slots=MAX_NODES_PER_TYPE)
        if cluster.has_autoscaler:
            return placement.limit_slots(capacity)
        # The worker range is not limited: more machines may join later, and requesting them starts no node.
        return replace(placement, slots=capacity)

    smallest = candidates[-1]
    total_cpus = sum(node.cpus for node in nodes)
    message = f"Cannot schedule {smallest}: the eligible nodes have {total_cpus:g} CPUs in total."
    if not smallest.gpus and any(node.gpus and not node.is_running for node in cluster.nodes):
        message += " CPU work starts no GPU node, so add CPU workers to the cluster."
    raise UserError(message)


def _round_cpu_request(cpus: float) -> float:
    """Round down to an amount that Ray accepts: an integer, or a fraction below 1."""
    if cpus >= 1:
        return math.floor(cpus)
    return max(math.floor(cpus * 100) / 100, 0.01)
