"""``segcore sync`` updates MLflow to match the run directories."""

import shutil
import time
from pathlib import Path

import pytest
from mlflow import MlflowClient

import segcore
from tests.fixtures.samples import assert_tracked_once, trigger_at_step
from tests.fixtures.tracking import TRACKED_SETTINGS, assert_has_artifacts_and_model, get_mlflow_run, get_tracking_uri


@pytest.fixture
def synced_project(project, run_cli):
    """Return a project whose database already refers to the copy, so that it is safe to modify."""
    exit_code, output = run_cli("sync")
    assert exit_code == 0, output
    return project


def assert_sync_restores_run(run_cli, name, storage="runs"):
    """Assert that one sync restores the run with its original timestamps, and that the next has nothing to send."""
    sync_start_milliseconds = 1000 * time.time()
    _, output = run_cli("sync", storage)
    assert output.startswith("1 sent.")

    client, mlflow_run = assert_tracked_once(get_tracking_uri(storage), name, 20)
    assert len(client.search_runs([mlflow_run.info.experiment_id])) == 1
    timestamps = {point.timestamp for point in client.get_metric_history(mlflow_run.info.run_id, "train_loss")}
    assert len(timestamps) == 2
    assert max(timestamps) < sync_start_milliseconds
    assert_has_artifacts_and_model(name, storage)

    assert run_cli("sync", storage) == (0, "1 up to date.\n")


def test_sync_recreates_lost_database(synced_project, run_cli):
    shutil.copytree("runs/a", "fresh/a")
    assert_sync_restores_run(run_cli, "a", storage="fresh")


def test_sync_restores_lost_artifacts(synced_project, run_cli):
    shutil.rmtree("runs/mlflow-artifacts")
    assert_sync_restores_run(run_cli, "a")


def test_sync_follows_renamed_run(synced_project, run_cli):
    shutil.move("runs/a", "runs/b")
    assert_sync_restores_run(run_cli, "b")


def test_sync_terminates_run_killed_after_writing_result(synced_project, run_cli):
    MlflowClient(get_tracking_uri()).update_run(synced_project.train_result["mlflow_run_id"], "RUNNING")
    assert_sync_restores_run(run_cli, "a")


def test_sync_skips_running_run(project, data, run_cli):
    sync_results = []
    with trigger_at_step(3, lambda: sync_results.append(run_cli("sync"))):
        segcore.train(data=data, name="b", **TRACKED_SETTINGS)
    _, output = sync_results[0]
    assert "1 running" in output


def test_sync_skips_untracked_run(project, data, run_cli):
    segcore.train(data=data, name="b", **TRACKED_SETTINGS | {"track": False})
    _, output = run_cli("sync")
    assert "1 not tracked" in output


@pytest.mark.parametrize("path", ["missing", "runs/a"])
def test_sync_rejects_path_that_is_not_a_storage(project, run_cli, path):
    exit_code, _ = run_cli("sync", path)
    assert exit_code == 2


def test_sync_with_missing_ok_accepts_missing_storage(run_cli):
    exit_code, _ = run_cli("sync", "missing", "--missing-ok")
    assert exit_code == 0
    assert not Path("missing").exists()


def test_deleted_experiment_blocks_only_its_runs_until_they_are_moved(project, data, run_cli):
    client = MlflowClient(get_tracking_uri())
    client.delete_experiment(get_mlflow_run("a").info.experiment_id)
    assert segcore.train(name="a")["mlflow_run_id"] is None
    assert segcore.train(data=data, name="b", experiment="other", **TRACKED_SETTINGS)["mlflow_run_id"]

    exit_code, output = run_cli("sync")
    assert exit_code == 1
    assert "Failed to send 1 of 2" in output

    suggested_args = output.partition("another experiment: segcore ")[2].splitlines()[0].split()
    for args in (suggested_args, ["sync"]):
        exit_code, output = run_cli(*args)
        assert exit_code == 0, output
    (moved_run,) = client.search_runs([client.get_experiment_by_name("OTHER").experiment_id])
    assert moved_run.data.metrics["best_miou"] == project.train_result["miou"]
