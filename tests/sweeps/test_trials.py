import pytest

from segcore import UserError
from segcore.sweeps.trials import resolve_trials
from tests.fixtures.sweep_plans import build_sweep_info, parse_sweep_plan


@pytest.fixture
def stored_info():
    return build_sweep_info(parse_sweep_plan("lr=1e-3,1e-4 seed=0,1 steps=5"))


def test_additional_seed_appends_trials(stored_info):
    trials, requested_trials = resolve_trials(parse_sweep_plan("lr=1e-3,1e-4 seed=1,2 steps=5 cpus=2"), stored_info)

    assert trials[:4] == stored_info.trials
    assert len(trials) == 6
    stored_names = {trial.name for trial in stored_info.trials}
    assert len(stored_names & {requested.trial.name for requested in requested_trials}) == 2


def test_changing_fixed_setting_is_rejected(stored_info):
    with pytest.raises(UserError, match="steps: was 5, now 6"):
        resolve_trials(parse_sweep_plan("lr=1e-3,1e-4 seed=0,1 steps=6"), stored_info)
