"""What an MLflow run contains, and which MLflow run belongs to a directory that was extended or copied."""

import shutil
from pathlib import Path

import pytest

import segcore
from tests.fixtures.samples import assert_tracked_once
from tests.fixtures.tracking import TRACKED_SETTINGS, assert_has_artifacts_and_model, get_mlflow_run, get_tracking_uri


@pytest.fixture
def mlflow_run(original_project):
    return get_mlflow_run("a", original_project.directory / "runs")


def test_summary_metrics_match_train_result(original_project, mlflow_run):
    result = original_project.train_result
    assert mlflow_run.data.metrics["best_miou"] == result["miou"]
    assert mlflow_run.data.metrics["final_miou"] == result["final_miou"]
    assert mlflow_run.data.metrics["images_per_second"] == result["images_per_second"]


def test_metric_keys_do_not_shadow_params(mlflow_run):
    assert mlflow_run.data.metrics.keys().isdisjoint(mlflow_run.data.params)


def test_colliding_class_names_get_distinct_metric_keys(mlflow_run):
    assert len([key for key in mlflow_run.data.metrics if key.startswith("val_per_class_iou")]) == 3


def test_description_and_scores_identify_best_weights(original_project, mlflow_run):
    scores_path = Path(original_project.train_result["run"], "artifacts/scores.json")
    assert "Best weights" in mlflow_run.data.tags["mlflow.note.content"]
    assert '"weights": "best"' in scores_path.read_text()


@pytest.mark.usefixtures("project")
def test_extended_run_keeps_its_mlflow_run(data):
    settings = TRACKED_SETTINGS | {"data": data, "name": "extended", "schedule": "constant"}
    first_result = segcore.train(**settings)
    second_result = segcore.train(**settings | {"steps": 40})

    _, mlflow_run = assert_tracked_once(get_tracking_uri(), "extended", 40)
    assert first_result["mlflow_run_id"] == mlflow_run.info.run_id
    assert second_result["mlflow_run_id"] == mlflow_run.info.run_id
    assert mlflow_run.data.tags["now.steps"] == "40"


def test_extended_copy_gets_new_mlflow_run(project):
    shutil.copytree("runs/a", "runs/longer")
    longer_result = segcore.train(name="longer", steps=40)

    assert longer_result["miou"] != project.train_result["miou"]
    assert get_mlflow_run("a").data.metrics["best_miou"] == project.train_result["miou"]
    assert_tracked_once(get_tracking_uri(), "longer", 40)
    assert_has_artifacts_and_model("a")
    assert_has_artifacts_and_model("longer")


def test_restored_backup_replaces_extended_mlflow_run(project, run_cli):
    shutil.copytree("runs/a", "backup")
    assert segcore.train(name="a", steps=40)["mlflow_run_id"] == project.train_result["mlflow_run_id"]
    assert_has_artifacts_and_model("a")

    shutil.rmtree("runs/a")
    shutil.move("backup", "runs/a")
    exit_code, output = run_cli("sync")

    assert exit_code == 0, output
    _, mlflow_run = assert_tracked_once(get_tracking_uri(), "a", 20)
    assert mlflow_run.data.metrics["best_miou"] == project.train_result["miou"]
