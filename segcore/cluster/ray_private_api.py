"""Wrappers for Ray functionality that has no public API. These imports are why Ray's minor version is pinned."""

from collections import Counter
from typing import Any

import ray
from ray._private.state import available_resources_per_node, state
from ray._private.utils import get_num_cpus
from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply


def get_container_cpu_count() -> int:
    return int(get_num_cpus())


def get_draining_node_ids() -> set[str]:
    """Return the IDs of the nodes that are being drained.

    Ray Train's public notification is not used: it is a barrier, lags by seconds, and does not reach Tune trials.
    """
    return set(state.get_draining_nodes())


def get_available_resources() -> dict[str, dict[str, float]]:
    """Return the free resources of each running node, by node ID."""
    return available_resources_per_node()


def fetch_kuberay_config(name: str, namespace: str) -> dict[str, Any]:
    """Fetch a RayCluster with this pod's service account, and convert it to an autoscaler config."""
    return AutoscalingConfigProducer(name, namespace)()


def has_autoscaler_reported() -> bool:
    """Return whether an autoscaler has registered with the cluster."""
    return _get_gcs_client().internal_kv_exists(b"AutoscalerMetricsAddress", None)


def is_placement_group_infeasible(group: Any) -> bool:
    """Return whether the autoscaler has evaluated a placement group and cannot start a node for it."""
    status = GetClusterStatusReply.FromString(_get_gcs_client().get_cluster_status())
    infeasible_requests = status.autoscaling_state.infeasible_gang_resource_requests
    return any(group.id.hex() in request.details for request in infeasible_requests)


def describe_autoscaler_activity() -> str:
    """Return a sentence about the nodes that are starting or failed to start, or an empty string if there are none."""
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    pending_counts = Counter(node.ray_node_type_name for node in status.pending_nodes)
    for launch in status.pending_launches:
        pending_counts[launch.ray_node_type_name] += launch.count
    if pending_counts:
        pending_nodes = ", ".join(f"{count} × {node_type}" for node_type, count in pending_counts.items())
        return f"The autoscaler is starting {pending_nodes}."
    if status.failed_launches:
        latest = max(status.failed_launches, key=lambda launch: launch.failed_ts_s or 0)
        return f"The autoscaler could not start a node of type {latest.ray_node_type_name}: {latest.details}"
    return ""


def _get_gcs_client() -> Any:
    return ray._private.worker.global_worker.gcs_client
