"""Tests that importing segcore does not change the host process."""

import json
import os
import subprocess
import sys

import pytest

# The script prints the state of the process before the first import and after each one. It omits LD_LIBRARY_PATH,
# which OpenCV's own loader sets when it is imported.
IMPORT_SCRIPT = """
import json, logging, os, sys

def get_state():
    root_logger = logging.getLogger()
    return {
        "environment": {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"},
        "root_logger": [root_logger.level, repr(root_logger.handlers), repr(root_logger.filters)],
        "packages": sorted({"torch", "numpy", "ray", "mlflow"} & sys.modules.keys()),
    }

states = {"initial": get_state()}
import segcore
dir(segcore)
states["package"] = get_state()
from segcore import train, export
states["functions"] = get_state()
print(json.dumps(states))
"""


@pytest.fixture(scope="module")
def states():
    # This process has segcore's variables already, and inheriting them would hide the changes.
    environment = {name: os.environ[name] for name in ("PATH", "HOME", "PYTHONPATH") if name in os.environ}
    return json.loads(subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], env=environment))


def test_package_import_is_lazy(states):
    assert states["package"]["packages"] == []


@pytest.mark.parametrize("stage", ["package", "functions"])
def test_import_leaves_environment_unchanged(states, stage):
    assert states[stage]["environment"] == states["initial"]["environment"]


@pytest.mark.parametrize("stage", ["package", "functions"])
def test_import_leaves_root_logger_unchanged(states, stage):
    assert states[stage]["root_logger"] == states["initial"]["root_logger"]
