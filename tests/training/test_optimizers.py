"""Tests of fp16 loss scaling, and of the assignment of parameters to optimizers."""

import copy

import pytest
import torch
from torch import nn

import segcore
from segcore.config.parsing import build_config
from segcore.models.external import ModelAdapter
from segcore.training.optimizers import OptimizerContainer
from tests.fixtures.samples import DINO_SETTINGS, TINY_VIT_ARGS
from tests.fixtures.training import CPU, OPTIMIZER_NAMES, read_latest_weights


@pytest.fixture
def _fill_uninitialized_memory_with_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def run_step(optimizers, network, inputs):
    optimizers.backward(network(inputs).square().mean())
    optimizers.step()


@pytest.mark.usefixtures("_fill_uninitialized_memory_with_nan")
@pytest.mark.parametrize("layer_index", [0, 1])
@pytest.mark.parametrize("optimizer", OPTIMIZER_NAMES)
def test_fp16_overflow_skips_step_of_every_optimizer(optimizer, layer_index):
    """With Muon, layer 0 belongs to AdamW and layer 1 to Muon. The step after the overflow equals a first step."""
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(3)))
    network = ModelAdapter(layers)
    reference_network = copy.deepcopy(network)
    inputs = torch.randn(2, 4, 3, 3)
    config = build_config({"lr": 0.1, "optimizer.name": optimizer, "optimizer.weight_decay": 0.1})
    optimizers = OptimizerContainer(network, config, CPU, "fp16")
    reference_optimizers = OptimizerContainer(reference_network, config, CPU, "fp32")

    optimizers.backward(network(inputs).square().mean())
    layers[layer_index].weight.grad[0] = torch.inf
    optimizers.step()
    assert all(map(torch.equal, network.parameters(), reference_network.parameters()))
    assert optimizers.state_dict()["loss_scale"][0] == 2**15

    run_step(optimizers, network, inputs)
    run_step(reference_optimizers, reference_network, inputs)
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())


def test_muon_assigns_every_classifier_to_adamw():
    network = segcore.models.create("dino-unet", 5, **TINY_VIT_ARGS)
    optimizers = OptimizerContainer(network, build_config({"lr": 0.1, "optimizer.weight_decay": 0}), CPU, "fp32")
    run_step(optimizers, network, torch.randn(2, 3, 32, 32))
    expected_keys = {"early_head.weight/exp_avg", "head.weight/exp_avg", "at_half.0.weight/velocity"}
    assert expected_keys <= optimizers.state_dict().keys()


@pytest.mark.parametrize(
    "overrides", [{}, {"model": "smp/unet/timm/test_resnet", "model_args": {"pretrained": False}}], ids=["dino", "smp"]
)
def test_encoder_lr_controls_encoder_updates(data, overrides):
    def train_and_read_encoder(steps, encoder_lr):
        result = segcore.train(data=data, steps=steps, encoder_lr=encoder_lr, **DINO_SETTINGS | overrides)
        return {key: tensor.float() for key, tensor in read_latest_weights(result["run"]).items() if "encoder." in key}

    initial = train_and_read_encoder(steps=1, encoder_lr=0)
    frozen = train_and_read_encoder(steps=2, encoder_lr=0)
    fine_tuned = train_and_read_encoder(steps=2, encoder_lr=1e-5)
    assert all(torch.equal(initial[key], frozen[key]) for key in initial)
    max_update = max((initial[key] - fine_tuned[key]).abs().max() for key in initial if key.endswith("weight"))
    assert 0 < max_update < 5e-5
