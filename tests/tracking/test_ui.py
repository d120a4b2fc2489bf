import json
import os
import re
import socket

import pytest
from mlflow import MlflowClient

from segcore.tracking import ui
from tests.fixtures.services import BIN_DIRECTORY, ManagedProcess, find_free_port, wait_until
from tests.fixtures.tracking import assert_has_artifacts_and_model, get_mlflow_run, get_tracking_uri


def test_ui_link_opens_runs_table_with_scores(project, tmp_path):
    command = [BIN_DIRECTORY / "segcore", "ui", "--port", find_free_port()]
    with ManagedProcess(command, tmp_path / "ui.log") as server:
        match = wait_until(lambda: re.search(r"(http://\S+)\n", server.output), description="the link")
    url = match[1]

    experiment = MlflowClient(get_tracking_uri()).get_experiment(get_mlflow_run("a").info.experiment_id)
    view_name = url.rpartition("=")[2]
    assert f"/#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning" in url
    assert "best_miou" in experiment.tags[f"mlflow.sharedViewState.{view_name}"]
    assert_has_artifacts_and_model("a")


@pytest.mark.parametrize("problem", ["in-use", "out-of-range"])
def test_ui_rejects_unusable_port(project, run_cli, monkeypatch, problem):
    monkeypatch.setattr(os, "execv", lambda *args: pytest.fail("The port was accepted."))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1] if problem == "in-use" else 70_000
        exit_code, output = run_cli("ui", "--port", port)

    assert exit_code == 2
    assert len(output.splitlines()) == 1
    assert "--port" in output


@pytest.mark.parametrize(
    ("stored_columns", "expected_columns"),
    [(ui._VIEW_COLUMNS_UP_TO_0_4, ui.VIEW_COLUMNS), (("params.`crop`",), ("params.`crop`",))],
    ids=["earlier-release", "edited"],
)
def test_saved_view_is_updated_unless_edited(project, stored_columns, expected_columns):
    client = MlflowClient(get_tracking_uri())
    experiment_id = client.get_experiment_by_name("segcore").experiment_id
    stored_view = {"name": "Scores", "state": json.dumps({"selectedColumns": stored_columns})}
    client.set_experiment_tag(experiment_id, ui.VIEW_TAG, json.dumps(stored_view))

    ui.add_saved_view(client, client.get_experiment(experiment_id))

    view = json.loads(client.get_experiment(experiment_id).tags[ui.VIEW_TAG])
    assert json.loads(view["state"])["selectedColumns"] == list(expected_columns)
