"""Tests of SenseNet and FC-DenseNet, including their fused CPU operator and activation checkpointing."""

import copy
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

from segcore import models
from segcore.models.model_summary import summarize_model
from segcore.runtime.device import create_autocast

FAMILY_MODELS = ["sensenet-78", "fc-densenet-56"]


class PassResult(NamedTuple):
    """The result of one forward and backward pass. ``saved_bytes`` is the memory saved for the backward pass."""

    logits: Tensor
    gradients: Tensor
    state_dict: dict[str, Tensor]
    saved_bytes: int


def run_forward_backward(model, images, precision="fp32"):
    sizes_by_address = {}

    def record_size(tensor):
        storage = tensor.untyped_storage()
        sizes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor

    torch.manual_seed(1)
    hooks = torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor)
    with hooks, create_autocast(images.device, precision):
        logits = model(images)
    logits.float().square().mean().backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return PassResult(logits, gradients, model.state_dict(), sum(sizes_by_address.values()))


def assert_results_close(actual, expected):
    torch.testing.assert_close(actual.logits, expected.logits)
    torch.testing.assert_close(actual.gradients, expected.gradients)
    torch.testing.assert_close(actual.state_dict, expected.state_dict)


def copy_without_fusion(model):
    unfused_model = copy.deepcopy(model)
    for module in unfused_model.modules():
        module.lean = False
    return unfused_model


@pytest.mark.parametrize(
    ("name", "trainable_count", "convolution_count"),
    [("sensenet-78", 1_071_984, 78), ("sensenet-108", 1_962_552, 108), ("sensenet-abc", 2_374_224, 86)],
)
def test_sensenet_parameter_and_convolution_counts(name, trainable_count, convolution_count):
    model = models.create(name, 11)
    assert models.count_parameters(model)[0] == trainable_count
    assert sum(isinstance(module, nn.Conv2d | nn.ConvTranspose2d) for module in model.modules()) == convolution_count


@pytest.mark.parametrize(
    ("name", "expected_millions"), [("fc-densenet-56", 1.37), ("fc-densenet-67", 3.46), ("fc-densenet-103", 9.32)]
)
def test_fc_densenet_parameter_count(name, expected_millions):
    assert summarize_model(name)["parameters"] / 1e6 == pytest.approx(expected_millions, abs=0.006)


def test_sensenet_supports_full_skip():
    bottleneck_model = models.create("sensenet-78", 11, skip="bottleneck")
    full_model = models.create("sensenet-78", 11, skip="full")
    assert models.count_parameters(full_model)[0] > models.count_parameters(bottleneck_model)[0]
    assert full_model(torch.zeros(1, 3, 32, 32)).shape == (1, 11, 32, 32)


@pytest.mark.parametrize(("memory_format", "dropout"), [(torch.contiguous_format, 0), (torch.channels_last, 0.2)])
@pytest.mark.parametrize("name", FAMILY_MODELS)
def test_fused_operator_matches_modules_with_half_the_memory(name, memory_format, dropout):
    torch.manual_seed(0)
    model = models.create(name, 3, blocks=2, layers=3, dropout=dropout).to(memory_format=memory_format)
    images = torch.randn(2, 3, 32, 40).contiguous(memory_format=memory_format).double()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Give BatchNorm positive, negative and zero scales.
            parameter.data.normal_()
            parameter.data[0] = 0
    unfused_model = copy_without_fusion(model)
    fused = run_forward_backward(model.double(), images)
    unfused = run_forward_backward(unfused_model.double(), images)
    assert_results_close(fused, unfused)
    assert fused.saved_bytes < unfused.saved_bytes / 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_fused_operator_rounding_error_is_comparable_to_modules(precision):
    torch.manual_seed(0)
    model = models.create("sensenet-78", 3, blocks=1, layers=2, dropout=0)
    unfused_model = copy_without_fusion(model)
    images = torch.randn(2, 3, 16, 24)
    exact_gradients = run_forward_backward(copy_without_fusion(model).double(), images.double()).gradients

    def compute_relative_error(model):
        gradients = run_forward_backward(model, images, precision).gradients
        return (gradients - exact_gradients).norm() / exact_gradients.norm()

    assert compute_relative_error(model) < 2 * compute_relative_error(unfused_model) + 1e-5


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("name", FAMILY_MODELS)
class TestActivationCheckpointing:
    @pytest.fixture
    def model(self, name, is_fused):
        model = models.create(name, 3, blocks=2, layers=3)
        return model if is_fused else copy_without_fusion(model)

    def test_preserves_gradients_and_statistics_with_less_memory(self, model, is_fused):
        images = torch.randn(2, 3, 32, 32)
        checkpointed_model = copy.deepcopy(model)
        assert models.enable_activation_checkpointing(checkpointed_model)
        actual = run_forward_backward(checkpointed_model, images)
        expected = run_forward_backward(model, images)
        assert_results_close(actual, expected)
        assert actual.saved_bytes <= expected.saved_bytes / (1 if is_fused else 2)

    def test_recomputes_layer_in_backward_pass(self, model):
        models.enable_activation_checkpointing(model)
        calls = []
        model.encoder[0][0].steps[0].register_forward_pre_hook(lambda module, _: calls.append(module))
        run_forward_backward(model, torch.randn(2, 3, 32, 32))
        assert len(calls) == 2
