"""Tests for the key that groups the trials of a sweep."""

from segcore.runs.run import Run
from segcore.runs.sweep import Trial, get_group_key
from segcore.storage import parse_storage_path


def make_trial(**settings):
    return Trial(name="trial", settings=settings)


def test_group_key_ignores_seed_fold_order_and_number_type():
    first_trial = make_trial(lr=1, model="unet", seed=0, fold=0)
    second_trial = make_trial(model="unet", lr=1.0, seed=1, fold=2)
    assert get_group_key(first_trial) == get_group_key(second_trial)


def test_group_key_separates_different_settings():
    assert get_group_key(make_trial(lr=0.1)) != get_group_key(make_trial(lr=0.2))


def test_group_key_separates_trial_resumed_with_other_precision(trained):
    trial = make_trial(precision="auto")
    info = Run(parse_storage_path(trained["run"])).read_info()
    resumed_info = info.model_copy(update={"config": info.config | {"precision": "fp16"}})
    assert get_group_key(trial, info) != get_group_key(trial, resumed_info)
