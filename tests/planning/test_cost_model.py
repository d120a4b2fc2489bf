"""Tests for the conversion of ``minutes`` to steps."""

import numpy as np
import pytest

import segcore
from segcore import UserError
from segcore.planning.cost_model import CostModel, TimingProfile
from segcore.planning.hardware import Hardware
from segcore.planning.planner import Planner
from segcore.runs.run import Checkpoint, Run
from segcore.storage import parse_storage_path
from tests.fixtures.samples import (
    DINO_SETTINGS,
    FAST_SETTINGS,
    has_same_weights,
    make_block_mask,
    make_image_from_mask,
    trigger_at_step,
)

PROFILE = TimingProfile(
    profiling_seconds=100,
    startup_seconds=5,
    process_warmup_seconds=0,
    step_seconds=0.1,
    validation_seconds=4,
    train_scoring_seconds=50,
    checkpoint_save_seconds=1,
)


def read_stored_settings(run_directory):
    return Run(parse_storage_path(run_directory)).read_info().config


@pytest.mark.parametrize(("budget_seconds", "expected"), [(115, 4000), (20, 400)])
def test_estimated_times_reserve_startup_and_encoding(budget_seconds, expected):
    cost_model = CostModel.from_hardware(Hardware(has_gpu=False, encoding_rate=1e6), budget_seconds)
    assert cost_model.estimate_steps(budget_seconds) == pytest.approx(expected)


def test_recorded_times_reserve_a_tenth_of_added_time():
    cost_model = CostModel.from_checkpoint(Checkpoint(step=100, step_seconds=50))
    assert cost_model.estimate_steps(60) == pytest.approx(108)


@pytest.mark.parametrize("settings", [{}, {"validate_every": 200}, {"score_train": True}], ids=str)
def test_measured_times_fill_budget_including_overhead(data, settings):
    settings = settings | {"data": data, "model": "unet-small", "minutes": 10}
    job = Planner().plan_job(settings, parse_storage_path("run"))
    job = PROFILE.fit_to_time_budget(job, elapsed_seconds=110)
    assert 110 + PROFILE.estimate_total_seconds(job) == pytest.approx(600, rel=0.01)
    assert job.info.config["steps"] == job.config.steps
    assert job.info.minutes == 10


def test_minutes_are_converted_to_steps_once(data):
    with trigger_at_step(1):
        segcore.train(data=data, name="timed", minutes=0.02, **FAST_SETTINGS)
    steps = read_stored_settings("runs/timed")["steps"]
    resumed = segcore.train(name="timed", minutes=0.02)
    assert resumed["steps"] == steps
    expected = segcore.train(data=data, steps=steps, **FAST_SETTINGS)
    assert has_same_weights(resumed["run"], expected["run"])


def test_minutes_of_finished_run_can_only_increase(data):
    steps = segcore.train(data=data, name="timed", minutes=0.002, **FAST_SETTINGS)["steps"]
    with pytest.raises(UserError, match=r"minutes: was 0\.002, now 0\.001"):
        segcore.train(name="timed", minutes=0.001)
    assert segcore.train(name="timed", minutes=0.003)["steps"] > steps


@pytest.mark.slow
def test_timed_folds_share_one_plan_and_form_an_ensemble(data):
    settings = DINO_SETTINGS | {"data": data, "model": "auto", "minutes": 0.03, "name": "study"}
    (group,) = segcore.sweep(folds=2, **settings)["groups"]
    assert group["name"] == "auto"
    assert group["folds"] == [0, 1]
    first_settings, second_settings = map(read_stored_settings, group["runs"])
    for key in ("steps", "model", "model_args.zoom"):
        assert first_settings[key] == second_settings[key]

    image = make_image_from_mask(make_block_mask(7))
    fold_probabilities = [segcore.load(run, precision="fp32").probabilities(image) for run in group["runs"]]
    ensemble_probabilities = segcore.load("runs/study", precision="fp32").probabilities(image)
    np.testing.assert_allclose(ensemble_probabilities, np.mean(fold_probabilities, axis=0), atol=1e-5)
