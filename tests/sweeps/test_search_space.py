import itertools

import numpy as np
import pytest

from segcore import UserError
from segcore.sweeps.trials import resolve_trials
from tests.fixtures.sweep_plans import parse_sweep_plan


def build_trial_configs(command_line):
    _, requested_trials = resolve_trials(parse_sweep_plan(command_line), None)
    return [requested.config for requested in requested_trials]


def sample_learning_rates(trial_count):
    return [config.lr for config in build_trial_configs(f"lr=1e-4..1e-1 trials={trial_count}")]


@pytest.fixture(scope="module")
def grid_configs():
    return build_trial_configs("model=dssc-unet,unet lr=1e-3,1e-5 seed=0..14 model_args.layers=[1,2],[3,4]")


def test_lists_and_ranges_form_cartesian_product(grid_configs):
    assert len(grid_configs) == 2 * 2 * 15 * 2
    combinations = {(config.lr, tuple(config.model_args["layers"])) for config in grid_configs}
    assert combinations == set(itertools.product([1e-3, 1e-5], [(1, 2), (3, 4)]))


def test_trials_are_ordered_by_seed(grid_configs):
    assert {config.seed for config in grid_configs[:8]} == {0}


def test_range_accepts_leading_zeros():
    assert [config.seed for config in build_trial_configs("seed=08..10")] == [8, 9, 10]


def test_paper_preset_ties_learning_rate_to_epochs():
    configs = build_trial_configs("dssc-paper")
    assert len(configs) == 60
    assert {(config.lr, config.epochs) for config in configs} == {(1e-3, 1000), (1e-5, 5000)}


def test_explicit_settings_override_preset_axes():
    configs = build_trial_configs("dssc-paper steps=9 seed=3")
    assert {(config.lr, config.steps, config.seed) for config in configs} == {(1e-3, 9, 3), (1e-5, 9, 3)}


def test_larger_search_starts_with_same_samples():
    assert sample_learning_rates(5) == sample_learning_rates(20)[:5]


def test_wide_range_is_sampled_on_log_scale():
    learning_rates = sample_learning_rates(200)
    assert 1e-4 <= min(learning_rates) < 2e-4
    assert 1e-3 < np.median(learning_rates) < 1e-2


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("seed=0..99999999", "at most 5,000"),
        ("seed=0..999 batch_size=1..99", "limit is 5,000"),
        ("seed=5..1", "must be ascending"),
        ("sead=1,2", "Did you mean seed"),
        ("track=true,false", "cannot take a list"),
        ("trials=4", "from a range"),
    ],
)
def test_invalid_plan_is_rejected(command_line, message):
    with pytest.raises(UserError, match=message):
        build_trial_configs(command_line)
