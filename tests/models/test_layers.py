"""Tests of the layers that the model families share."""

import copy

import pytest
import torch
from torch.nn import functional as F

from segcore import models
from segcore.models import layers
from segcore.models.layers import Dropout, InstanceNorm, SameConv

DROPOUT_PROBABILITY = 0.2


@pytest.fixture
def dropout_input():
    """A tensor of ones that is large enough for the tiled dropout operator."""
    torch.manual_seed(0)
    return torch.ones(4, 16, 91, 93, requires_grad=True)


def test_even_kernel_pads_one_pixel_before_and_two_after():
    convolution = SameConv(2, 3, 4)
    x = torch.randn(1, 2, 5, 6)
    expected = F.conv2d(F.pad(x, (1, 2, 1, 2)), convolution.weight, convolution.bias)
    torch.testing.assert_close(convolution(x), expected)


def test_instance_norm_matches_pytorch():
    norm = InstanceNorm(3)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    x = torch.randn(2, 3, 5, 6) * 4 + 1
    torch.testing.assert_close(norm(x), F.instance_norm(x, weight=norm.weight, bias=norm.bias))


def test_dropout_zeroes_expected_fraction_and_preserves_mean(dropout_input):
    output = Dropout(DROPOUT_PROBABILITY)(dropout_input)
    assert (output == 0).float().mean() == pytest.approx(DROPOUT_PROBABILITY, abs=0.005)
    assert output.mean().item() == pytest.approx(1, abs=0.01)


def test_dropout_mask_is_uncorrelated_with_neighbors_and_next_call(dropout_input):
    dropout = Dropout(DROPOUT_PROBABILITY)
    is_dropped = dropout(dropout_input) == 0
    other_masks = [is_dropped.roll(1, axis) for axis in range(4)]
    other_masks.append(dropout(dropout_input) == 0)
    for other_mask in other_masks:
        assert (is_dropped & other_mask).float().mean() == pytest.approx(DROPOUT_PROBABILITY**2, abs=0.003)


def test_dropout_backward_applies_same_mask(dropout_input):
    output = Dropout(DROPOUT_PROBABILITY)(dropout_input)
    grad_output = torch.randn_like(output)
    (grad_input,) = torch.autograd.grad(output, dropout_input, grad_output)
    assert torch.equal(grad_input, grad_output * output)


@pytest.mark.parametrize("name", ["dssc-unet", "unet-k4"])
def test_skipping_bias_before_batchnorm_preserves_gradients_and_statistics(monkeypatch, name):
    torch.manual_seed(0)
    reference = models.create(name, 3, width=2).double()
    network = copy.deepcopy(reference)
    images = torch.randn(2, 3, 32, 32, dtype=torch.float64)
    for model, should_skip in ((reference, False), (network, True)):
        monkeypatch.setattr(layers, "should_skip_bias", lambda _, should_skip=should_skip: should_skip)
        torch.manual_seed(0)
        model(images).square().mean().backward()

    assert network.encoder[0][0][0].bias.grad is None
    torch.testing.assert_close(network.state_dict(), reference.state_dict())
    for parameter, reference_parameter in zip(network.parameters(), reference.parameters(), strict=True):
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(gradient, reference_parameter.grad)
