"""Tests of custom losses and custom augmentations."""

import numpy as np
import pytest
import torch

import segcore
from segcore import UserError
from segcore.config.user_code import get_callable_name
from tests.fixtures import custom_models


@pytest.mark.parametrize(
    ("key", "function", "expected_class"),
    [
        ("loss", custom_models.compute_class_one_loss, 1),
        ("augment", f"{custom_models.__file__}:relabel_as_class_two", 2),
    ],
    ids=["loss", "augment"],
)
def test_custom_function_is_used_and_must_be_passed_again_to_resume(train, key, function, expected_class):
    result = train(name="custom", steps=30, lr=0.1, validate_every=30, **{key: function})
    predicted_classes = np.flatnonzero(np.sum(result["confusion_matrix"], axis=0))
    assert predicted_classes.tolist() == [expected_class]
    with pytest.raises(UserError, match=f"Give {key}= again"):
        segcore.train(name="custom", steps=32)
    assert segcore.train(name="custom", steps=32, **{key: function})["steps"] == 32


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"loss": lambda logits, labels: logits}, "scalar tensor"),
        ({"augment": lambda image, mask, rng: (image[1:], mask)}, "of the sizes"),
        ({"augment": lambda image, mask, rng: (image, mask * 0 + 7)}, "neither classes"),
        ({"loss": "focal"}, "FILE.py:NAME"),
    ],
)
def test_invalid_custom_function_raises_user_error(train, overrides, message):
    with pytest.raises(UserError, match=message):
        train(steps=2, **overrides)


def test_name_of_loss_module_depends_on_its_options():
    name = get_callable_name(torch.nn.CrossEntropyLoss(label_smoothing=0))
    assert get_callable_name(torch.nn.CrossEntropyLoss(label_smoothing=0)) == name
    assert get_callable_name(torch.nn.CrossEntropyLoss(label_smoothing=0.1)) != name
