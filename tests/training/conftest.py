import pytest

import segcore
from tests.fixtures.samples import FAST_SETTINGS, trigger_at_step


@pytest.fixture(scope="session")
def train(data):
    """A function that trains a tiny model for 24 steps. Its keyword arguments override the settings."""

    def train_with_overrides(**overrides):
        settings = FAST_SETTINGS | {"data": data, "steps": 24, "validate_every": 12} | overrides
        return segcore.train(**settings)

    return train_with_overrides


@pytest.fixture(scope="session")
def train_until(train):
    """A function like ``train`` that requests a stop at ``step``, and asserts that the run is saved there."""

    def train_until_step(step, **overrides):
        with trigger_at_step(step) as exception_info:
            train(**overrides)
        exception_info.match(f"saved at step {step}")

    return train_until_step
