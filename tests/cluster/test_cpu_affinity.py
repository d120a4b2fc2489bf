import os
import subprocess
import sys

import pytest

SINGLE_CORE_SCRIPT = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from segcore.cluster.session import connect_to_ray
with connect_to_ray() as cluster:
    import ray
    print([node.cpus for node in cluster.nodes])
    print(ray.get(ray.remote(lambda: os.nice(0)).remote()) - os.nice(0))
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_local_ray_inherits_cpu_affinity_and_priority():
    output = subprocess.check_output([sys.executable, "-c", SINGLE_CORE_SCRIPT], text=True)

    node_cpus, niceness_increment = output.splitlines()
    assert node_cpus == "[1.0]"
    assert niceness_increment == "0"
