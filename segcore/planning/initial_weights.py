"""The weights that a run starts from: those of its ``init`` checkpoint, or a pretrained encoder."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from segcore.inference.loading import read_checkpoint
from segcore.runs import checkpoint_format, provenance
from segcore.runs.checkpoint_format import ModelSpec
from segcore.runs.run import Run
from segcore.storage import parse_storage_path


@dataclass(frozen=True)
class InitialWeights:
    """A full or partial state dict, with the spec of its model and the IDs of the images that it was trained on."""

    spec: ModelSpec
    weights: dict[str, Tensor]
    train_image_ids: np.ndarray

    @cached_property
    def serialized(self) -> bytes:
        """The content of the run's ``start.safetensors``."""
        tensors = {f"model.{name}": tensor for name, tensor in self.weights.items()}
        return checkpoint_format.serialize_checkpoint(self.spec, tensors)

    @cached_property
    def checksum(self) -> str:
        return checkpoint_format.hash_tensors(self.weights)

    @cached_property
    def encoder_checksum(self) -> str:
        """The hash of the encoder's weights as float32, which does not depend on the dtype that they were stored in."""
        encoder_weights = {}
        for name, tensor in self.weights.items():
            if "encoder." in name:
                encoder_weights[name] = tensor.float() if tensor.is_floating_point() else tensor
        return checkpoint_format.hash_tensors(encoder_weights)


def read_init_weights(init: str) -> InitialWeights:
    """Read the checkpoint file ``init``, or the best checkpoint of the run ``init``."""
    spec, tensors = read_checkpoint(init)
    weights = checkpoint_format.filter_by_prefix("model.", tensors)
    train_image_ids = provenance.find_trained_image_ids(parse_storage_path(init), tensors)
    return InitialWeights(spec, weights, train_image_ids)


def needs_initial_weights(run: Run) -> bool:
    """Return whether ``run`` has neither a checkpoint nor a stored copy of its initial weights."""
    has_checkpoint = run.exists() and bool(run.read_state().checkpoints)
    return not has_checkpoint and not run.initial_weights_path.is_file()
