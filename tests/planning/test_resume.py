"""Tests that a run resumes from only its directory and its data, and that it can be extended."""

import shlex
import shutil
from pathlib import Path

import pytest
import yaml

import segcore
from segcore import UserError
from tests.fixtures.releases import use_different_defaults
from tests.fixtures.samples import FAST_SETTINGS, has_same_weights, trigger_at_step

SHORT_RUN_SETTINGS = FAST_SETTINGS | {"steps": 12, "validate_every": 6}


@pytest.fixture(scope="module")
def finished_run(data, tmp_path_factory):
    """The result of an uninterrupted short run."""
    return segcore.train(data=data, storage=tmp_path_factory.mktemp("runs"), **SHORT_RUN_SETTINGS)


@pytest.fixture(scope="module")
def extended_run(finished_run, tmp_path_factory):
    """The result of extending a copy of ``finished_run`` to 80 steps."""
    storage = tmp_path_factory.mktemp("runs")
    shutil.copytree(finished_run["run"], storage / "extended")
    return segcore.train(name="extended", storage=storage, steps=80)


def test_resume_by_name_ignores_changed_defaults(data, finished_run):
    with trigger_at_step(5):
        segcore.train(data=data, name="a", **SHORT_RUN_SETTINGS)
    with use_different_defaults():
        resumed = segcore.train(name="a")
    assert has_same_weights(resumed["run"], finished_run["run"])


def test_resume_ignores_changed_preset_but_not_changed_file(data, tmp_path, monkeypatch):
    monkeypatch.setattr("segcore.config.parsing.PRESET_DIRECTORY", tmp_path)
    settings = SHORT_RUN_SETTINGS | {"data": data, "name": "a"}
    Path("custom.yaml").write_text("lr: 0.01")
    with trigger_at_step(5):
        segcore.train("custom", **settings)
    Path("custom.yaml").write_text("lr: 0.02")
    with pytest.raises(UserError, match="lr: was"):
        segcore.train("custom.yaml", **settings)
    segcore.train("custom", **settings)
    assert yaml.safe_load(Path("runs/a/config.yaml").read_text())["lr"] == 0.01


def test_larger_steps_extend_finished_run(finished_run, extended_run):
    assert extended_run["steps"] == 80
    assert extended_run["miou"] > finished_run["miou"] + 0.05


def test_interrupted_extension_resumes_only_at_same_length(finished_run, extended_run):
    shutil.copytree(finished_run["run"], "runs/a")
    with trigger_at_step(20):
        segcore.train(name="a", steps=80)
    with pytest.raises(UserError, match="let it finish first"):
        segcore.train(name="a", steps=90)
    assert has_same_weights(segcore.train(name="a", steps=80)["run"], extended_run["run"])


def test_config_file_reproduces_extended_run(extended_run):
    reproduced = segcore.train(Path(extended_run["run"], "config.yaml"), name="reproduced")
    assert has_same_weights(reproduced["run"], extended_run["run"])


def test_resume_requires_custom_model_to_be_passed_again(data):
    for directory in ("old", "new"):
        Path(directory).mkdir()
        Path(directory, "net.py").write_text("from tests.fixtures.custom_models import Linear")
    settings = SHORT_RUN_SETTINGS | {"model": "old/net.py:Linear", "model_args": {}}
    with trigger_at_step(5):
        segcore.train(data=data, name="a", **settings)
    shutil.rmtree("old")
    with pytest.raises(UserError, match="Give model= again"):
        segcore.train(name="a")
    assert segcore.train(name="a", model="new/net.py:Linear")["steps"] == 12


def test_suggested_arguments_are_shell_quoted(data):
    settings = SHORT_RUN_SETTINGS | {"data": data, "name": "my run; echo"}
    with trigger_at_step(1) as interruption:
        segcore.train(**settings)
    resume_arguments = str(interruption.value).rpartition(" with ")[2]
    assert shlex.split(resume_arguments) == ["name=my run; echo"]

    with pytest.raises(UserError) as conflict:
        segcore.train(seed=1, **settings)
    init_arguments = str(conflict.value).rpartition(" add ")[2].rstrip(".")
    assert shlex.split(init_arguments) == [f"init={Path.cwd()}/runs/my run; echo"]
