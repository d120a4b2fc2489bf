"""Creating, moving and copying the default SQLite store."""

import subprocess
import sys
from pathlib import Path

import pytest

import segcore
from tests.fixtures.samples import FAST_CLI_ARGS, assert_tracked_once
from tests.fixtures.tracking import TRACKED_SETTINGS, assert_has_artifacts_and_model, get_mlflow_run, get_tracking_uri


def test_store_recovers_from_kill_during_database_creation(data):
    settings = TRACKED_SETTINGS | {"data": data, "name": "run"}
    script = f"""
import os, sqlalchemy, segcore

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
def exit_during_migration(connection, cursor, statement, *args):
    if "ADD COLUMN" in statement:
        os._exit(9)

segcore.train(**{settings})
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 9

    assert segcore.train(**settings)["mlflow_run_id"]
    assert_tracked_once(get_tracking_uri(), "run", 20)


@pytest.mark.parametrize(
    "args", [["sync"], ["train", "data=photos", "name=b", "steps=1", *FAST_CLI_ARGS]], ids=["sync", "train"]
)
def test_copied_storage_is_independent_of_original(project, original_project, run_cli, args):
    original_paths = set(original_project.directory.rglob("*"))

    exit_code, output = run_cli(*args)

    assert exit_code == 0, output
    assert_has_artifacts_and_model("a")
    assert get_mlflow_run("a").info.run_id == project.train_result["mlflow_run_id"]
    assert set(original_project.directory.rglob("*")) == original_paths


@pytest.mark.parametrize("directory_name", ["my%20runs", pytest.param("which?", marks=pytest.mark.slow)])
def test_storage_path_can_contain_uri_special_characters(data, directory_name):
    storage = Path("parent", directory_name)
    (storage / ".mlflow-killed").mkdir(parents=True)

    assert segcore.train(data=data, storage=str(storage), name="a", **TRACKED_SETTINGS)["mlflow_run_id"]

    assert list(storage.parent.iterdir()) == [storage]
    assert (storage / "mlflow.db").exists()
    assert list(storage.glob(".mlflow-*")) == []
    assert_has_artifacts_and_model("a", str(storage))
