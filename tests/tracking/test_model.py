import mlflow
import numpy as np
import pytest

import segcore
from tests.fixtures.samples import make_block_mask, make_image_from_mask
from tests.fixtures.tracking import get_mlflow_run, get_tracking_uri


@pytest.fixture
def registered_model_uri(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_tracking_uri())
    mlflow.register_model(f"runs:/{project.train_result['mlflow_run_id']}/model", "streets")
    return "models:/streets/1"


def test_logged_model_is_ready_and_has_signature(original_project):
    storage = original_project.directory / "runs"
    run_info = get_mlflow_run("a", storage).info

    (logged_model,) = mlflow.MlflowClient(get_tracking_uri(storage)).search_logged_models([run_info.experiment_id])

    assert logged_model.source_run_id == run_info.run_id
    assert logged_model.status == "READY"
    assert logged_model.tags["mlflow.source.name"] == "a"
    model = mlflow.models.Model.load(mlflow.artifacts.download_artifacts(logged_model.artifact_location))
    assert [param.name for param in model.signature.params] == ["threshold", "min_area"]


def test_registered_model_predicts_at_any_size(registered_model_uri):
    mlflow_model = mlflow.pyfunc.load_model(registered_model_uri)
    segcore_model = segcore.load("runs/a")
    for size in ((37, 53), (64, 24)):
        image = make_image_from_mask(make_block_mask(0, size))
        np.testing.assert_array_equal(mlflow_model.predict(image[None])[0], segcore_model.predict(image))
