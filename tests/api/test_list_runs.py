"""Tests of ``segcore.list_runs`` and ``segcore runs``."""

import re
import shutil
from types import SimpleNamespace

import pytest

import segcore
from segcore.runs.lease import acquire_lease
from segcore.storage import parse_storage_path
from tests.fixtures.samples import FAST_SETTINGS, trigger_at_step


@pytest.fixture(scope="module")
def storage(data, tmp_path_factory):
    """A storage with the finished run a, the interrupted runs b and c, and the unreadable run d."""
    directory = tmp_path_factory.mktemp("storage")
    finished = segcore.train(data=data, storage=directory, name="a", steps=4, **FAST_SETTINGS)
    with trigger_at_step(2):
        segcore.train(data=data, storage=directory, name="b", steps=4, lr=0.5, **FAST_SETTINGS)
    shutil.copytree(directory / "b", directory / "c")
    parse_storage_path(directory / "d/run.json").write(b"{")
    return SimpleNamespace(directory=directory, finished_miou=finished["miou"])


def test_listing_has_state_of_each_run(storage):
    with acquire_lease(parse_storage_path(storage.directory / "c")):
        runs = segcore.list_runs(storage.directory)["runs"]
    assert [run["state"] for run in runs] == ["finished", "unfinished", "running", "unreadable"]


def test_listing_names_differing_settings(storage):
    assert segcore.list_runs(storage.directory)["differing"] == ["lr"]


def test_listing_has_scores_of_default_storage(storage):
    shutil.copytree(storage.directory, "runs")
    assert segcore.list_runs()["runs"][0]["miou"] == storage.finished_miou


def test_cli_shows_progress_of_unfinished_run(storage, run_cli):
    shutil.copytree(storage.directory, "runs")
    _, output = run_cli("runs")
    assert re.search(r"b +unfinished .* 2/4", output)


def test_listing_reads_runs_on_s3(storage, bucket):
    run_directory = parse_storage_path(storage.directory / "a")
    for entry in run_directory.walk():
        parse_storage_path(f"{bucket}/runs/a/{entry.path}").write((run_directory / entry.path).read())
    assert segcore.list_runs(f"{bucket}/runs")["runs"][0]["miou"] == storage.finished_miou
