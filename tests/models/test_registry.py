"""Tests of ``models.create``, and of the properties that every built-in model must have."""

import importlib
import logging

import pytest
import torch

from segcore import UserError, models
from segcore.models import pretrained


@pytest.mark.parametrize("name", models.MODELS)
class TestEveryModel:
    @pytest.mark.parametrize(("size", "device"), [((360, 480), "meta"), ((37, 53), "cpu"), ((1, 1), "cpu")])
    def test_logits_have_input_size(self, name, size, device):
        with torch.device(device), torch.no_grad():
            model = models.create(name, 5, download=False).eval()
            assert model(torch.zeros(1, 3, *size)).shape == (1, 5, *size)

    def test_every_parameter_has_finite_gradient(self, name):
        model = models.create(name, 3)
        model(torch.randn(2, 3, 33, 40)).square().mean().backward()
        for parameter_name, parameter in model.named_parameters():
            assert parameter.grad is not None, parameter_name
            assert parameter.grad.isfinite().all(), parameter_name


@pytest.mark.parametrize(
    ("name", "model_args", "message"),
    [
        ("dssc-unte", {}, "Did you mean dssc-unet"),
        ("unet", {"widht": 8}, "Did you mean width"),
        ("sensenet-78", {"skip": "half"}, "bottleneck or full"),
        ("os:system", {}, "There is no model"),
        ("smp/unet/timm/hf-hub:someone/model", {}, "smp/ARCHITECTURE/ENCODER"),
        ("smp/unte/resnet18", {}, "There is no architecture unte"),
        ("smp/unet/timm/resnet1", {}, "There is no encoder timm/resnet1"),
    ],
)
def test_invalid_name_or_argument_raises_user_error(name, model_args, message):
    with pytest.raises(UserError, match=message):
        models.create(name, 3, **model_args)


@pytest.fixture
def library_loggers(caplog):
    """The loggers of timm and of the Hugging Face client, set to the ``INFO`` level."""
    importlib.import_module("huggingface_hub.utils.logging")  # The first import sets the level of its logger.
    loggers = [logging.getLogger("timm"), logging.getLogger("huggingface_hub")]
    for logger in loggers:
        caplog.set_level(logging.INFO, logger.name)
    return loggers


def test_smp_model_restores_library_log_levels(library_loggers):
    models.create("smp/unet/timm/test_resnet", 3, pretrained=False)
    assert [logger.level for logger in library_loggers] == [logging.INFO, logging.INFO]


def test_pretrained_encoder_restores_library_log_levels(library_loggers, monkeypatch):
    monkeypatch.setattr(pretrained, "_find_cached_weights", lambda name: "model.safetensors")
    monkeypatch.setattr("timm.create_model", lambda name, **options: torch.nn.Identity())
    pretrained.load_pretrained_encoder("test_vit")
    assert [logger.level for logger in library_loggers] == [logging.INFO, logging.INFO]
