"""Discover the nodes that a cluster has, and the nodes that its autoscaler can start.

Ray reports only running nodes to a driver. The other nodes are read from the autoscaler's own config: the file that
``ray start --autoscaling-config`` names, or KubeRay's RayCluster resource.
"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import ray
import torch
import yaml

from segcore.cluster import ray_private_api
from segcore.runtime.environment import count_available_cpus

MAX_NODES_PER_TYPE = 1024  # KubeRay's default limit is two billion, which is too many to enumerate.
HEAD_NODE_RESOURCE = "node:__internal_head__"

# A node type with this label is never started for CPU work, even when all other nodes are full.
GPU_LABEL = "segcore/gpu"


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float = 0
    is_running: bool = True  # This is False for a node that the autoscaler can start.
    labels: Mapping[str, str] = field(default_factory=dict)
    id: str = ""


@dataclass(frozen=True)
class Cluster:
    nodes: list[Node]
    has_autoscaler: bool = False
    is_fully_known: bool = True  # This is False if the autoscaler's node types are unreadable, so `nodes` is partial.


def get_current_node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def get_local_cluster() -> Cluster:
    """Describe this machine as a cluster of one node, without starting Ray."""
    return Cluster([Node(count_available_cpus(), torch.cuda.device_count())])


def list_live_nodes() -> list[Node]:
    return [
        Node(
            cpus=node["Resources"].get("CPU", 0),
            gpus=node["Resources"].get("GPU", 0),
            labels=node["Labels"],
            id=node["NodeID"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def subtract_used_resources(nodes: Sequence[Node]) -> list[Node]:
    """Return copies of ``nodes`` that have only their free CPUs and GPUs."""
    available_by_node_id = ray_private_api.get_available_resources()
    free_nodes = []
    for node in nodes:
        if node.id in available_by_node_id:
            available = available_by_node_id[node.id]
            node = replace(node, cpus=available.get("CPU", 0), gpus=available.get("GPU", 0))
        free_nodes.append(node)
    return free_nodes


def discover_cluster() -> Cluster:
    """Describe the cluster that this driver is connected to."""
    has_monitor, config = _run_on_head(_read_monitor_config)
    is_kuberay = "RAY_CLUSTER_NAME" in os.environ and not has_monitor
    if is_kuberay:
        config = _run_on_head(_read_kuberay_config)

    live_nodes = list_live_nodes()
    startable_nodes = list_startable_nodes(config, live_nodes) if config else None
    if startable_nodes is not None:
        return Cluster(live_nodes + startable_nodes, has_autoscaler=True)
    if config or is_kuberay or (not has_monitor and ray_private_api.has_autoscaler_reported()):
        return Cluster(live_nodes, has_autoscaler=True, is_fully_known=False)
    return Cluster(live_nodes)


def list_startable_nodes(config: Mapping[str, Any], live_nodes: list[Node]) -> list[Node] | None:
    """List the nodes that the autoscaler ``config`` allows in addition to ``live_nodes``.

    Returns:
        None if a worker type does not declare its CPU count, which is then known only after a node has started.
    """
    cluster_limit = config.get("max_workers", MAX_NODES_PER_TYPE)
    unmatched_sizes = [(node.cpus, node.gpus) for node in live_nodes]
    startable_nodes = []
    for name, node_type in config["available_node_types"].items():
        is_head = name == config.get("head_node_type")
        type_limit = node_type.get("max_workers", 0 if is_head else cluster_limit)
        max_workers = min(type_limit, cluster_limit, MAX_NODES_PER_TYPE)
        resources = node_type.get("resources", {})
        if max_workers and "CPU" not in resources:
            return None

        # Live nodes are matched to node types by their CPU and GPU counts.
        size = (resources.get("CPU", 0), resources.get("GPU", 0))
        node_count = max_workers + 1 if is_head else max_workers
        for _ in range(node_count):
            if size in unmatched_sizes:
                unmatched_sizes.remove(size)
            elif max_workers:
                startable_nodes.append(Node(*size, is_running=False, labels=node_type.get("labels", {})))
    return startable_nodes


def _run_on_head(function: Callable[[], Any]) -> Any:
    node_id = get_current_node_id()
    if any(node["NodeID"] == node_id and HEAD_NODE_RESOURCE in node["Resources"] for node in ray.nodes()):
        return function()
    task = ray.remote(function).options(num_cpus=0, resources={HEAD_NODE_RESOURCE: 0.001})
    return ray.get(task.remote())


def _read_monitor_config() -> tuple[bool, dict[str, Any] | None]:
    """Find the autoscaler monitor process that ``ray start`` launched for this cluster.

    Returns:
        Whether a usable monitor was found, and its config. A monitor without a config never starts a node.
    """
    gcs_port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        args = process.info["cmdline"] or []
        options = dict(arg.split("=", 1) for arg in args if arg.startswith("--") and "=" in arg)
        is_monitor = any(Path(arg).match("autoscaler/*/monitor.py") for arg in args if arg.endswith(".py"))
        if not is_monitor or not options.get("--gcs-address", "").endswith(f":{gcs_port}"):
            continue
        if "--autoscaling-config" not in options:
            return True, None
        try:
            config_path = Path(process.cwd(), Path(options["--autoscaling-config"]).expanduser())
            return True, yaml.safe_load(config_path.read_bytes())
        except (OSError, psutil.Error):  # The process belongs to another user.
            return False, None
    return False, None


def _read_kuberay_config() -> dict[str, Any] | None:
    logging.getLogger("ray.autoscaler").setLevel(logging.CRITICAL)
    try:
        return ray_private_api.fetch_kuberay_config(
            os.environ["RAY_CLUSTER_NAME"], os.environ.get("RAY_CLUSTER_NAMESPACE", "")
        )
    except OSError:  # No service account token is mounted, or it lacks permission to read the RayCluster.
        return None
