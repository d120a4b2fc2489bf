"""Two machines that are joined with ``ray start``. They are network namespaces with a veth pair and no shared disk."""

import subprocess
import tempfile

import pytest

from segcore.runs.run import Run
from segcore.storage import parse_storage_path
from segcore.storage.s3 import _get_s3_client
from tests.fixtures.ray_nodes import RayHead, RayWorker
from tests.fixtures.samples import FAST_CLI_ARGS, FAST_SETTINGS, has_same_weights, train_without_ray
from tests.fixtures.services import S3Server

pytestmark = pytest.mark.slow

# Both addresses exist only on the veth pair. The first machine is the test's namespace, and also runs the S3 server.
FIRST_ADDRESS = "10.77.0.1"
SECOND_ADDRESS = "10.77.0.2"


@pytest.fixture
def second_machine_prefix():
    """Create the second machine, and yield the prefix that runs a command on it."""
    setup_script = f"""
        mount -t tmpfs none /run && ip netns add second
        ip link add to-second type veth peer name to-first netns second
        ip address add {FIRST_ADDRESS}/24 dev to-second && ip link set to-second up
        ip -n second address add {SECOND_ADDRESS}/24 dev to-first && ip -n second link set to-first up
        ip -n second link set lo up
    """
    subprocess.run(["sh", "-ec", setup_script], check=True)
    yield ["ip", "netns", "exec", "second"]
    subprocess.run(["sh", "-ec", "ip link delete to-second; ip netns delete second; umount -l /run"], check=True)


@pytest.fixture
def shared_s3_server(second_machine_prefix, monkeypatch):
    """Start an S3 server that both machines can reach, and point this process at it."""
    with tempfile.TemporaryDirectory() as directory, S3Server(directory, FIRST_ADDRESS) as server:
        for name, value in server.client_env.items():
            monkeypatch.setenv(name, value)
        _get_s3_client.cache_clear()
        yield server
        _get_s3_client.cache_clear()


def test_two_machines_match_two_local_workers(
    second_machine_prefix, shared_s3_server: S3Server, raw, trained, tmp_path
):
    # The dataset and the initial weights are only on the first machine's disk.
    args = [f"data={raw}", f"init={trained['run']}", "steps=30", "workers=2", "track=false", *FAST_CLI_ARGS]
    args += ["storage=s3://test/runs", "name=distributed"]
    with (
        RayHead(tmp_path / "head", shared_s3_server.client_env, cpus=1, address=FIRST_ADDRESS) as head,
        RayWorker(head, SECOND_ADDRESS, tmp_path / "second.log", command_prefix=second_machine_prefix),
    ):
        assert [name for name in head.env if "IFNAME" in name] == []  # segcore must find the interface itself.
        output = head.make_submit_process("jobs/train_dssc.py", *args).run_to_success()
    assert "A worker failed" not in output

    run_url = "s3://test/runs/distributed"
    result = Run(parse_storage_path(run_url)).read_result()
    assert result is not None
    assert result.hardware.startswith("2 ×")

    settings = FAST_SETTINGS | {"data": str(raw), "init": trained["run"], "steps": 30}
    local_run = train_without_ray(tmp_path / "local", settings, worker_count=2)
    assert has_same_weights(run_url, local_run)
