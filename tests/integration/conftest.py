import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from segcore.storage.s3 import _get_s3_client
from tests.fixtures.kubernetes import install_kuberay_schemas, start_api_server
from tests.fixtures.services import get_http_status, wait_until
from tests.integration.kuberay import MLFLOW_URL, POSTGRES_BIN_DIRECTORY, PodSimulator

# Some kernels create the tunnel devices sit0 and tunl0 in every network namespace.
ALLOWED_INTERFACES = {"lo", "sit0", "tunl0"}


@pytest.fixture(scope="session", autouse=True)
def _require_isolated_network():
    """Skip unless loopback is the only interface, because the nodes of a Ray cluster listen on every interface."""
    interfaces = {name for _, name in socket.if_nameindex()}
    if os.geteuid() != 0 or not interfaces <= ALLOWED_INTERFACES:
        pytest.skip("run these tests as root, with `make test-slow`")


def mount_filesystem(stack: ExitStack, *args):
    """Run ``mount ARGS``. Closing ``stack`` unmounts the mount point, which is the last argument."""
    subprocess.run(["mount", *args], check=True)
    stack.callback(subprocess.run, ["umount", "--lazy", args[-1]], check=True)


def start_services(pods: PodSimulator, stack: ExitStack):
    """Start the S3 server, PostgreSQL and MLflow, and create the bucket with the head's init container."""
    head_template = pods.get_spec("RayCluster", "segcore")["headGroupSpec"]["template"]
    # The init container starts first, because it must wait for the S3 server.
    bucket_creator = pods.make_container_process("bucket", head_template, is_init_container=True)
    stack.enter_context(bucket_creator)
    stack.enter_context(pods.make_container_process("s3", pods.get_pod_template("StatefulSet", "s3")))
    pods.start_postgres(stack)
    mlflow = stack.enter_context(pods.make_container_process("mlflow", pods.get_pod_template("Deployment", "mlflow")))

    assert bucket_creator.wait() == 0, bucket_creator.output
    wait_until(lambda: get_http_status(f"{MLFLOW_URL}/health") == 200 or not mlflow.is_running(), description="MLflow")
    assert mlflow.is_running(), mlflow.output


@pytest.fixture(scope="module")
def pod_simulator():
    """Start an API server and the services of the CPU overlay, and yield the simulator that runs its pods."""
    if not POSTGRES_BIN_DIRECTORY:
        pytest.skip("PostgreSQL is not installed")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        directory.chmod(0o755)
        (directory / "hosts").write_text(Path("/etc/hosts").read_text() + "\n127.0.0.1 mlflow postgres s3\n")
        mount_filesystem(stack, "--bind", directory / "hosts", "/etc/hosts")
        # The service account token and PostgreSQL's socket are written below /run.
        mount_filesystem(stack, "-t", "tmpfs", "none", "/run")
        Path("/run/postgresql").mkdir()
        Path("/run/postgresql").chmod(0o777)

        stack.enter_context(start_api_server(directory))
        install_kuberay_schemas()
        pods = PodSimulator(directory)
        start_services(pods, stack)
        yield pods


@pytest.fixture
def pods(pod_simulator: PodSimulator, monkeypatch):
    """Give this process the MLflow and S3 credentials, and yield the pod simulator."""
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", pod_simulator.secrets["mlflow"]["admin-password"])
    for name, value in (pod_simulator.config_maps["settings"] | pod_simulator.secrets["s3"]).items():
        if name.startswith("AWS_"):
            monkeypatch.setenv(name, value)
    _get_s3_client.cache_clear()
    yield pod_simulator
    _get_s3_client.cache_clear()
    for process in pod_simulator.processes:
        print(process.log_path, process.output[-3000:])  # pytest shows this if the test fails.
