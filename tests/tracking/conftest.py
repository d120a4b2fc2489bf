import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import segcore
from tests.fixtures.samples import write_raw_dataset
from tests.fixtures.tracking import TRACKED_SETTINGS


@dataclass(frozen=True)
class Project:
    """A directory with a raw dataset in ``photos`` and a tracked run in ``runs/a``."""

    directory: Path
    train_result: segcore.TrainResult


@pytest.fixture(scope="session")
def original_project(tmp_path_factory):
    """Return a project that tests must not modify. Two of its class names collide when sanitized for MLflow."""
    directory = tmp_path_factory.mktemp("project")
    dataset_directory = write_raw_dataset(directory / "photos")
    (dataset_directory / "classes.csv").write_text("name,value\nC+,0\nC#,1\nD,2")
    result = segcore.train(data=dataset_directory, storage=directory / "runs", name="a", lr=1e-3, **TRACKED_SETTINGS)
    return Project(directory, result)


@pytest.fixture
def project(original_project, tmp_path):
    """Copy ``original_project`` to the working directory. This is much faster than creating an MLflow database."""
    shutil.copytree(original_project.directory, tmp_path, dirs_exist_ok=True)
    return Project(tmp_path, original_project.train_result)
