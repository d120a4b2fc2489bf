import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from segcore import UserError
from segcore.cluster.nodes import Cluster, Node
from segcore.cluster.placement import choose_gpu_fraction, compute_placement
from segcore.config.parsing import build_config

HEAD_NODE = Node(cpus=0)
GPU_CLUSTER = Cluster([HEAD_NODE, Node(cpus=16, gpus=2), Node(cpus=16, gpus=2)])
STARTABLE_NODES = [Node(cpus=2, is_running=False)] * 3 + [Node(cpus=6, gpus=1, is_running=False)] * 8
AUTOSCALING_CLUSTER = Cluster([HEAD_NODE, Node(cpus=2), *STARTABLE_NODES], has_autoscaler=True)


@pytest.mark.parametrize(
    ("settings", "cluster", "run_count", "expected_resources", "expected_slots"),
    [
        ({}, Cluster([Node(8)]), 1, {"CPU": 8}, 1),
        ({"workers": 3}, Cluster([Node(8), Node(4)]), 1, {"CPU": 4}, 3),
        ({"workers": 3}, Cluster([Node(2)]), 1, {"CPU": 0.5}, 4),
        ({"workers": "1:8"}, Cluster([Node(2)]), 1, {"CPU": 1}, 2),
        ({}, Cluster([Node(8)]), 30, {"CPU": 1}, 8),
        ({"workers": 4}, GPU_CLUSTER, 1, {"CPU": 6, "GPU": 1}, 4),
        ({"gpus": 0.25}, GPU_CLUSTER, 30, {"CPU": 2, "GPU": 0.25}, 16),
        ({"device": "cpu"}, GPU_CLUSTER, 1, {"CPU": 16}, 2),
        ({"workers": 2}, AUTOSCALING_CLUSTER, 1, {"CPU": 6, "GPU": 1}, 8),
        ({"device": "cpu"}, AUTOSCALING_CLUSTER, 30, {"CPU": 1}, 8),
    ],
)
def test_placement_divides_cluster_between_workers(settings, cluster, run_count, expected_resources, expected_slots):
    placement = compute_placement(build_config(settings), cluster, run_count)
    assert placement.resources == expected_resources
    assert placement.slots == expected_slots


@pytest.mark.parametrize(
    ("settings", "cluster", "message"),
    [
        ({"workers": 5}, GPU_CLUSTER, "needs 5 GPUs, but only 4"),
        ({"workers": 2, "gpus": 0.5}, GPU_CLUSTER, "cannot share"),
        ({"cpus": 32}, GPU_CLUSTER, "Cannot schedule 1 worker with 32 CPU"),
        ({"device": "cpu", "cpus": 4}, AUTOSCALING_CLUSTER, "starts no GPU node"),
    ],
)
def test_infeasible_request_raises_user_error(settings, cluster, message):
    with pytest.raises(UserError, match=message):
        compute_placement(build_config(settings), cluster)


@pytest.mark.parametrize(
    ("settings", "cluster", "trial_count", "memory_fraction", "expected"),
    [
        ({}, GPU_CLUSTER, 30, 0.1, 0.25),
        ({}, GPU_CLUSTER, 30, 0.3, 0.33),
        ({}, GPU_CLUSTER, 30, 0.6, 1),
        ({}, GPU_CLUSTER, 30, float("inf"), 1),
        ({}, GPU_CLUSTER, 4, 0.1, 1),
        ({}, GPU_CLUSTER, 6, 0.1, 0.5),
        ({}, AUTOSCALING_CLUSTER, 30, 0.1, 0.33),
        ({"cpus": 8}, GPU_CLUSTER, 30, 0.1, 1),
        ({"gpus": 1}, GPU_CLUSTER, 30, 0.1, 1),
        ({"workers": 2}, GPU_CLUSTER, 30, 0.1, 1),
        ({}, Cluster([Node(8)]), 30, 0.1, 1),
    ],
)
def test_small_trials_share_gpus(settings, cluster, trial_count, memory_fraction, expected):
    assert choose_gpu_fraction([build_config(settings)] * trial_count, cluster, lambda: memory_fraction) == expected


@given(
    nodes=st.lists(st.builds(Node, cpus=st.integers(0, 8), gpus=st.integers(0, 1), is_running=st.booleans())),
    max_workers=st.integers(1, 8),
    run_count=st.integers(1, 40),
)
def test_cpu_placement_never_requires_new_gpu_node(nodes, max_workers, run_count):
    allowed_nodes = [node for node in nodes if node.is_running or not node.gpus]
    assume(any(node.cpus for node in allowed_nodes))
    config = build_config({"device": "cpu", "workers": f"1:{max_workers}"})

    placement = compute_placement(config, Cluster(nodes, has_autoscaler=True), run_count)

    assert placement.max_workers <= placement.slots
    assert placement.slots <= placement.compute_capacity(allowed_nodes)
