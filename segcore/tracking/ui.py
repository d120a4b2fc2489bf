"""Serve MLflow's UI for the local store, and build links to its table of runs and scores."""

import json
import os
import socket
import sys
import time
from typing import Any, NoReturn

from segcore.errors import UserError
from segcore.runtime.environment import set_environment_defaults
from segcore.storage import StoragePath
from segcore.tracking.store import DATABASE_FILENAME, MlflowStore, configure_mlflow_environment

HOST = "127.0.0.1"
MAX_PORT = 65535

# MLflow's default runs table shows no metrics, and a link can select columns only through a saved view.
VIEW_NAME = "scores"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_NAME}"
# MLflow shows metrics before parameters, so each further metric would push `lr` toward the edge of the screen.
VIEW_COLUMNS = (
    "metrics.`best_miou`",
    "params.`lr`",
    "params.`model`",
    "params.`parameters`",
    "params.`seed`",
    "params.`steps`",
)
_VIEW_COLUMNS_UP_TO_0_4 = (
    "metrics.`best_miou`",
    "metrics.`final_miou`",
    "metrics.`val_miou`",
    "params.`model`",
    "params.`lr`",
    "params.`steps`",
    "params.`seed`",
)


def add_saved_view(client: Any, experiment: Any) -> None:
    """Add the "Scores" view to an MLflow experiment, or update that of an earlier release. An edited view is kept."""
    stored_view = experiment.tags.get(VIEW_TAG)
    if stored_view and json.loads(stored_view).get("state") != _format_view_state(_VIEW_COLUMNS_UP_TO_0_4):
        return
    view = {
        "name": "Scores",
        "createdAt": round(time.time() * 1000),
        "state": _format_view_state(VIEW_COLUMNS),
    }
    client.set_experiment_tag(experiment.experiment_id, VIEW_TAG, json.dumps(view))


def _format_view_state(columns: tuple[str, ...]) -> str:
    return json.dumps({"selectedColumns": columns})


def format_runs_url_fragment(experiment_id: str) -> str:
    """Return the URL fragment of an experiment's runs table. Without ``workflowType``, MLflow opens its traces page."""
    return f"#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={VIEW_NAME}"


def serve_ui(storage: StoragePath, port: int) -> NoReturn:
    """Replace the current process with an MLflow server that listens on the loopback interface.

    Raises:
        UserError: The store is a server or does not exist, or ``port`` is unavailable.
    """
    store = MlflowStore.from_storage(storage)
    if store.is_server:
        raise UserError(f"MLFLOW_TRACKING_URI points to a server, which already serves the UI. Open {store}")
    if store.directory and not (store.directory / DATABASE_FILENAME).is_file():
        raise UserError(
            f"There is no {DATABASE_FILENAME} in {store.directory}. Train a model first, or run `segcore sync`."
        )
    _check_port_available(port)

    configure_mlflow_environment()
    set_environment_defaults({"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONWARNINGS": "ignore"})
    store.initialize()
    url = f"http://{HOST}:{port}/{_get_latest_experiment_url_fragment(store)}"
    print(f"Starting MLflow. Press Ctrl-C to stop it. The runs are at\n{url}", file=sys.stderr, flush=True)

    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", store.uri]
    command += ["--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--no-serve-artifacts", "--default-artifact-root", store.artifact_uri or "runs/mlflow-artifacts"]
    command += ["--uvicorn-opts", "--log-level warning"]
    os.execv(sys.executable, command)


def _check_port_available(port: int) -> None:
    if not 1 <= port <= MAX_PORT:
        raise UserError(f"--port {port} is out of range: it must be between 1 and {MAX_PORT}.")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UserError(f"Cannot use port {port}: {reason}. Choose another port with --port.") from error


def _get_latest_experiment_url_fragment(store: MlflowStore) -> str:
    """Return the URL fragment of the experiment with the most recent run, after adding the saved view to it."""
    from mlflow import MlflowClient

    client = MlflowClient(store.uri)
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    latest_runs = client.search_runs(experiment_ids, max_results=1, order_by=["attributes.start_time DESC"])
    experiment_id = latest_runs[0].info.experiment_id if latest_runs else experiment_ids[0]
    add_saved_view(client, client.get_experiment(experiment_id))
    return format_runs_url_fragment(experiment_id)
