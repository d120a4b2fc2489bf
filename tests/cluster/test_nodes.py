from segcore.cluster.nodes import Node, list_startable_nodes


def make_autoscaler_config(cpu_node_resources):
    node_types = {
        "head": {"resources": {"CPU": 2}},
        "cpu": {"resources": cpu_node_resources, "max_workers": 2},
        "gpu": {"resources": {"CPU": 4, "GPU": 1}, "max_workers": 2**31},
    }
    return {"available_node_types": node_types, "head_node_type": "head", "max_workers": 3}


def test_startable_nodes_exclude_live_nodes():
    live_nodes = [Node(cpus=2), Node(cpus=2), Node(cpus=64)]
    expected = [Node(cpus=2, is_running=False)] + [Node(cpus=4, gpus=1, is_running=False)] * 3
    assert list_startable_nodes(make_autoscaler_config({"CPU": 2}), live_nodes) == expected


def test_startable_nodes_are_unknown_without_cpu_count():
    assert list_startable_nodes(make_autoscaler_config({}), []) is None
