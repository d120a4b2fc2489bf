"""Tests of the Winograd gradients that a CPU computes in fp32."""

import copy
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segcore import models
from segcore.models.layers import SameConv
from segcore.models.ops import winograd
from segcore.runtime.device import create_autocast


def compute_output_and_gradients(convolution, x, grad_output):
    """Return the output of ``convolution``, followed by the gradients of ``x`` and of each parameter."""
    x = x.clone().requires_grad_()
    output = convolution(x)
    return [output, *torch.autograd.grad(output, [x, *convolution.parameters()], grad_output)]


@given(
    in_channels=st.integers(1, 9),
    out_channels=st.integers(1, 9),
    batch_size=st.integers(1, 5),
    size=st.tuples(st.integers(1, 23), st.integers(1, 23)),
    kernel_size=st.sampled_from([3, 4]),
    bias=st.booleans(),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    blocks_per_thread=st.sampled_from([1, 7, 40, 1000]),
)
def test_gradients_match_pytorch_in_fp64(
    in_channels, out_channels, batch_size, size, kernel_size, bias, memory_format, blocks_per_thread
):
    torch.manual_seed(0)
    convolution = SameConv(in_channels, out_channels, kernel_size, bias).to(memory_format=memory_format)
    reference = copy.deepcopy(convolution).double()
    x = torch.randn(batch_size, in_channels, *size).contiguous(memory_format=memory_format)
    grad_output = torch.randn(batch_size, out_channels, *size).contiguous(memory_format=memory_format)
    with patch.multiple(winograd, MIN_CHANNELS=1, MIN_BATCH_PIXELS=1, BLOCKS_PER_THREAD=blocks_per_thread):
        actual_tensors = compute_output_and_gradients(convolution, x, grad_output)
        expected_tensors = compute_output_and_gradients(reference, x.double(), grad_output.double())
    assert "Winograd" in actual_tensors[0].grad_fn.name()
    assert "Winograd" not in expected_tensors[0].grad_fn.name()
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        tolerance = 1e-4 * max(expected.abs().max().item(), 1)
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["quick-unet", "dssc-unet", "unet"])
def test_network_has_equal_logits_and_close_gradients(name):
    def compute_logits_and_gradients():
        torch.manual_seed(0)
        network = models.create(name, 3).to(memory_format=torch.channels_last)
        logits = network(torch.randn(2, 3, 96, 80))
        logits.square().mean().backward()
        return logits, torch.cat([parameter.grad.flatten() for parameter in network.parameters()])

    logits, gradients = compute_logits_and_gradients()
    with patch.object(winograd, "should_use_winograd", return_value=False):
        expected_logits, expected_gradients = compute_logits_and_gradients()
    assert torch.equal(logits, expected_logits)
    assert 0 < (gradients - expected_gradients).norm() < 1e-4 * expected_gradients.norm()


def test_winograd_is_used_only_for_fp32_training():
    x = torch.randn(2, 64, 32, 32, requires_grad=True)
    kernel = torch.randn(64, 64, 3, 3)
    assert winograd.should_use_winograd(x, kernel)
    with torch.no_grad():
        assert not winograd.should_use_winograd(x, kernel)
    with create_autocast(x.device, "bf16"):
        assert not winograd.should_use_winograd(x, kernel)
