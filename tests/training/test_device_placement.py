"""Tests that training keeps its tensors on the device and never synchronizes. The meta device simulates a GPU."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from segcore.inference import segmenter
from tests.fixtures.training import OPTIMIZER_NAMES, TINY_MODEL_ARGS, create_trainer


class RejectMixedDevices(TorchDispatchMode):
    """A mode that adds CUDA's rule against mixing devices. Reading a meta tensor's value is already an error."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        device_types = {tensor.device.type for tensor in tensors if tensor.ndim}
        if operator is not torch.ops.aten.copy_.default:
            assert len(device_types) < 2, f"{operator} mixes devices"
        if operator.__name__.startswith(("_amp_", "_fused_")):  # These are in place, and some have no meta kernel.
            return args[0] if operator._schema.returns else None
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def meta_device(monkeypatch):
    """The meta device, with autocast and the fused optimizers patched to accept it."""
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs))
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"])
    return torch.device("meta")


def enable_dropout(model_args):
    return model_args | {"dropout": 0.2} if "dropout" in model_args else model_args


@pytest.mark.parametrize(
    "overrides",
    [
        *({"model": model, "model_args": enable_dropout(model_args)} for model, model_args in TINY_MODEL_ARGS.items()),
        *({"optimizer": name, "precision": "fp16", "accumulate": 2} for name in OPTIMIZER_NAMES),
        {"resize": 32},
    ],
    ids=str,
)
def test_step_and_validation_do_not_synchronize(data, meta_device, monkeypatch, overrides):
    with create_trainer(data, meta_device, **overrides) as trainer, RejectMixedDevices():
        batches = trainer.loader.iter_batches(0)
        for _ in range(2):
            trainer.train_step(next(batches))
        assert trainer.validator.score_local_shard("val").is_meta

        # Validate again, in tiles.
        monkeypatch.setattr(segmenter, "MAX_UNTILED_INFERENCE_PIXELS", 100)
        monkeypatch.setattr(segmenter, "DEFAULT_TILE_SIZE", 32)
        assert trainer.validator.score_local_shard("val").is_meta

        # This call does synchronize, which shows that the test would detect it.
        with pytest.raises(RuntimeError, match="meta"):
            trainer.history.reduce_unlogged_loss()
