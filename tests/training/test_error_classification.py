"""Tests of the classification of errors in training."""

import pytest
import torch

from segcore import UserError
from segcore.training.error_classification import is_transient_error
from tests.fixtures.custom_models import RaisesInTraining, RunsOutOfMemory


def test_out_of_memory_error_suggests_working_accumulate_setting(train):
    with pytest.raises(UserError, match="Set accumulate=2"):
        train(name="large", model=RunsOutOfMemory, model_args={})
    assert train(name="large", model=RunsOutOfMemory, model_args={}, accumulate=2)["steps"] == 24


def test_missing_process_group_is_transient():
    with pytest.raises(ValueError) as exception_info:
        torch.distributed.all_reduce(torch.zeros(1))
    assert is_transient_error(exception_info.value)


def test_error_in_custom_model_is_not_transient():
    with pytest.raises(KeyError) as exception_info:
        RaisesInTraining(3)(torch.zeros(1))
    assert not is_transient_error(exception_info.value)
