"""segcore disables the telemetry of its dependencies, and a local run uses only the loopback interface."""

import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from segcore.runtime.environment import TELEMETRY_OPT_OUT_VARIABLES
from tests.fixtures.samples import FAST_CLI_ARGS
from tests.fixtures.services import BIN_DIRECTORY, REPOSITORY_ROOT

# The run gets a separate network namespace, so that a connection which the test detects cannot leave the machine.
NETWORK_NAMESPACE_PREFIX = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
STRACE_PREFIX = ["strace", "--follow-forks", "--seccomp-bpf", "-yy", "-o", "trace", "-e", "trace=connect,listen,bind"]
CONNECT_ADDRESS_PATTERN = r'connect\(.*(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"'
LISTEN_ADDRESS_PATTERN = r"listen\(\d+<TCP(?:v6)?:\[\[?([0-9a-f.:]+?)\]?:\d+\]"


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def can_trace_in_network_namespace():
    if not (shutil.which("strace") and shutil.which("unshare")):
        return False
    return subprocess.run([*NETWORK_NAMESPACE_PREFIX, "true"]).returncode == 0


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_local_run_uses_only_loopback(data, tmp_path, workers):
    if not can_trace_in_network_namespace():
        pytest.skip("requires strace, iproute2 and permission to create a network namespace")
    excluded_prefixes = ("RAY_", "MLFLOW_", "AWS_", "GLOO_", "NCCL_", *TELEMETRY_OPT_OUT_VARIABLES)
    env = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
    env["HOME"] = str(tmp_path)
    train_command = [str(BIN_DIRECTORY / "segcore"), "train", f"data={data}", "steps=8", f"workers={workers}"]
    command = [*NETWORK_NAMESPACE_PREFIX, *STRACE_PREFIX, *train_command, *FAST_CLI_ARGS]

    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)

    assert process.returncode == 0, process.stderr
    assert "MLflow:" in process.stderr
    trace = (tmp_path / "trace").read_text()
    connect_addresses = re.findall(CONNECT_ADDRESS_PATTERN, trace)
    listen_addresses = re.findall(LISTEN_ADDRESS_PATTERN, trace)
    assert len(listen_addresses) == len(re.findall(r"listen\(\d+<TCP", trace))  # The pattern matches every call.
    assert bool(listen_addresses) == (workers > 1)
    assert [address for address in connect_addresses + listen_addresses if not is_loopback(address)] == []
    assert not (tmp_path / ".ray").exists()
    assert not (tmp_path / "ray_bootstrap_config.yaml").exists()


def test_telemetry_is_disabled_before_ray_or_mlflow_is_imported():
    """The CLI disables telemetry at startup, so this probes the entry points that the Python API also reaches."""
    command = [sys.executable, "-m", "tests.fixtures.import_probe"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)})

    all_variables = sorted(TELEMETRY_OPT_OUT_VARIABLES)
    assert json.loads(output) == {
        "import_api": [],
        "import_cluster": [["ray", all_variables]],
        "run_tracker": [["mlflow", all_variables]],
        "run_sync": [["mlflow", all_variables]],
        "run_ui": [["mlflow", all_variables]],
    }
