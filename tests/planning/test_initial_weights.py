"""Tests for runs that start from the weights of another run, with ``init``."""

import shutil
from pathlib import Path

import pytest
import yaml

import segcore
from segcore import UserError
from tests.fixtures.samples import FAST_SETTINGS, has_same_weights, trigger_at_step, write_raw_dataset

SHORT_RUN_SETTINGS = FAST_SETTINGS | {"steps": 12, "validate_every": 6}


def read_stored_settings(result):
    return yaml.safe_load(Path(result["run"], "config.yaml").read_text())


@pytest.mark.parametrize("is_replaced", [False, True], ids=["deleted", "replaced"])
def test_resume_does_not_need_init_run(data, trained, tmp_path, is_replaced):
    parent = shutil.copytree(trained["run"], "runs/parent")
    settings = SHORT_RUN_SETTINGS | {"data": data, "init": parent}
    expected = segcore.train(**settings)
    with trigger_at_step(5):
        segcore.train(name="a", **settings)
    shutil.rmtree(parent)
    if is_replaced:
        other_data = write_raw_dataset(tmp_path / "other", first_seed=50)
        segcore.train(data=other_data, name="parent", **SHORT_RUN_SETTINGS)
    assert has_same_weights(segcore.train(name="a", **settings)["run"], expected["run"])


def test_init_is_identified_by_its_weights(data, trained):
    settings = SHORT_RUN_SETTINGS | {"data": data, "name": "a"}
    with trigger_at_step(5):
        segcore.train(init=trained["run"], **settings)
    other_run = segcore.train(data=data, **SHORT_RUN_SETTINGS)["run"]
    with pytest.raises(UserError, match="init: was"):
        segcore.train(init=other_run, **settings)
    moved_run = shutil.copytree(trained["run"], "moved")
    assert segcore.train(init=moved_run, **settings)["steps"] == 12


def test_init_weights_stay_best_if_training_degrades_them(data, trained):
    result = segcore.train(data=data, init=trained["run"], steps=4, lr=1, track=False)
    assert result["best_step"] == 0
    assert result["miou"] == trained["miou"]
    assert result["final_miou"] < result["miou"]


def test_fine_tuning_inherits_settings_and_lowers_lr(data, trained):
    settings = read_stored_settings(segcore.train(data=data, init=trained["run"], steps=1, track=False))
    assert settings["crop"] == "32x32"
    assert settings["batch_size"] == 4
    assert settings["model_args.width"] == 4
    assert settings["lr"] < 4e-3


def test_new_classes_keep_default_lr(trained, photos):
    (photos / "classes.csv").write_text("name,value\nclass 0,0\nclass 1,1\nnew,2")
    result = segcore.train(data=photos, init=trained["run"], steps=1, track=False)
    assert read_stored_settings(result)["lr"] == 4e-3
