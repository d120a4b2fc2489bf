"""A custom model's MLflow model bundles the code that the run was trained with."""

import importlib.metadata
import shutil
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest
from torch import nn

import segcore
from tests.fixtures.samples import make_block_mask, make_image_from_mask
from tests.fixtures.services import MlflowModelServer
from tests.fixtures.tracking import TRACKED_SETTINGS, get_mlflow_run, get_tracking_uri

pytestmark = pytest.mark.usefixtures("isolated_model_imports")

IMAGE = make_image_from_mask(make_block_mask(0, (37, 53)))
SETTINGS = TRACKED_SETTINGS | {"model": "src/net.py:Net", "model_args": {}, "steps": 2, "name": "custom"}

# Importing this module creates a file in the working directory, and the predicted class comes from a lazy import.
NET_SOURCE = """
from pathlib import Path

import scipy
from torch import nn

Path("imported").touch()


class Net(nn.Conv2d):
    def __init__(self, num_classes):
        super().__init__(3, num_classes, 1)

    def forward(self, images):
        from net_constants import CLASS_INDEX

        logits = super().forward(images)
        logits[:, CLASS_INDEX] += 100
        return logits
"""


def write_sources(class_index):
    Path("src").mkdir(exist_ok=True)
    Path("src/net.py").write_text(NET_SOURCE)
    Path("src/net_constants.py").write_text(f"CLASS_INDEX = {class_index}")


def get_model_uri(name="custom"):
    return f"runs:/{get_mlflow_run(name).info.run_id}/model"


def predict_classes(mlflow_model):
    return np.unique(mlflow_model.predict(IMAGE[None])).tolist()


@pytest.fixture
def custom_run(isolated_model_imports, project, data, monkeypatch):
    """Train a model that always predicts class 1, and delete its source files."""
    write_sources(class_index=1)
    segcore.train(data=data, **SETTINGS)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_tracking_uri())
    shutil.rmtree("src")
    del sys.modules["net_constants"]
    Path("imported").unlink()


@pytest.mark.usefixtures("custom_run")
def test_model_uses_bundled_code_instead_of_imported_module_of_same_name():
    write_sources(class_index=2)
    edited_module = importlib.import_module("net_constants")

    assert predict_classes(mlflow.pyfunc.load_model(get_model_uri())) == [1]
    assert sys.modules["net_constants"] is edited_module


@pytest.mark.usefixtures("custom_run")
def test_model_requires_packages_that_its_code_imports():
    requirements = Path(mlflow.pyfunc.get_model_dependencies(get_model_uri())).read_text().splitlines()
    assert f"scipy=={importlib.metadata.version('scipy')}" in requirements


@pytest.mark.usefixtures("custom_run")
def test_sync_logs_training_time_code_without_importing_it(run_cli):
    shutil.move("runs/custom", "runs/moved")
    shutil.rmtree("runs/mlflow-artifacts")
    write_sources(class_index=2)

    exit_code, output = run_cli("sync")

    assert exit_code == 0, output
    assert not Path("imported").exists()
    assert predict_classes(mlflow.pyfunc.load_model(get_model_uri("moved"))) == [1]


@pytest.mark.usefixtures("custom_run")
def test_commands_do_not_import_stored_code(run_cli, raw):
    for args in (
        ["predict", "runs/custom", raw / "val/images", "--out", "masks"],
        ["evaluate", "runs/custom"],
        ["export", "runs/custom", "--out", "model.onnx"],
        ["train", "name=custom"],
        ["train", f"data={raw}", "init=runs/custom"],
    ):
        exit_code, output = run_cli(*args)
        assert exit_code == 2, output
    assert not Path("imported").exists()


@pytest.mark.usefixtures("custom_run")
def test_repeating_finished_run_keeps_its_code():
    write_sources(class_index=2)
    segcore.train(name="custom", model=SETTINGS["model"])
    assert Path("runs/custom/code/net_constants.py").read_text() == "CLASS_INDEX = 1"


@pytest.mark.usefixtures("project")
def test_local_function_logs_weights_with_warning(data, capsys):
    def build_model(num_classes):
        return nn.Conv2d(3, num_classes, 1)

    segcore.train(data=data, **SETTINGS | {"model": build_model})

    artifacts = mlflow.artifacts.list_artifacts(get_mlflow_run("custom").info.artifact_uri)
    assert "best.safetensors" in [Path(artifact.path).name for artifact in artifacts]
    assert "top level" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
@pytest.mark.usefixtures("custom_run")
def test_model_is_served_without_source_files(tmp_path):
    with MlflowModelServer(get_model_uri(), tmp_path) as server:
        _, response = server.post_json({"inputs": IMAGE[None].tolist()})
    assert np.unique(response["predictions"]).tolist() == [1]
