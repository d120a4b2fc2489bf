"""The checkpoint format: a safetensors file whose header has everything needed to predict. Loading runs no code."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor

from segcore.data.bands import BandRanges, IntensityScaler
from segcore.data.input_record import UNKNOWN_INPUT, InputRecord
from segcore.data.io.images import DecodedImage
from segcore.data.resize_spec import ResizeSpec
from segcore.errors import UserError
from segcore.labels import ClassInfo
from segcore.runs.checkpoint_header import METADATA_KEY, parse_checkpoint_header
from segcore.runs.migrations import migrate_config_record
from segcore.runs.run import Checkpoint, Run
from segcore.storage import StoragePath, check_format_version

FORMAT = 2
# This tensor holds the IDs of the training images, so that a checkpoint file alone suffices to detect data leakage.
TRAINED_IMAGE_IDS_KEY = "trained_on"


class ModelSpec(BaseModel, protected_namespaces=()):
    """The metadata needed to rebuild a model and preprocess its input. The field names are stored keys.

    Attributes:
        model_args: The model's arguments, including its defaults.
        mean: The per-band mean of the input normalization, on a scale where 255 is 1. ``std`` is its counterpart.
        white_level: The pixel value that represents white in 16-bit images.
        resize: The height and width that images are resized to.
        config: The flat settings of the run.
        step: The number of training steps that the weights have taken.
        shrink: The factor by which both sides of an image are downscaled.
        bands: The value range of each band, or None for 8-bit RGB or grayscale images.
        input_record: The band names and pixel size of the training images.
        positive_class: The index of the foreground class, if there are two classes.
    """

    format: int = FORMAT
    model: str
    model_args: dict[str, Any]
    classes: list[ClassInfo]
    mean: list[float]
    std: list[float]
    white_level: int | None
    resize: tuple[int, int] | None
    config: dict[str, Any]
    step: int = 0
    shrink: int = 1
    bands: BandRanges | None = None
    input_record: InputRecord = UNKNOWN_INPUT
    positive_class: int | None = None

    def adapt_image(self, image: DecodedImage) -> np.ndarray:
        """Return the pixels of ``image`` in the band order and value range of the training images.

        Raises:
            ImageDecodeError: If ``image`` is incompatible with the training images.
        """
        pixels = self.input_record.adapt_pixels(image.fill_nodata(), image.input_record)
        return self.scaler.check_and_scale(pixels)

    @property
    def allows_flip(self) -> bool:
        """Whether the model was trained with horizontal flips."""
        return bool(self.config.get("augment.flip", True))

    @property
    def scaler(self) -> IntensityScaler:
        return IntensityScaler(self.white_level, self.bands)

    @property
    def resize_spec(self) -> ResizeSpec:
        return ResizeSpec(self.resize, self.shrink)

    @property
    def names(self) -> list[str]:
        return [class_info.name for class_info in self.classes]


def serialize_checkpoint(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> bytes:
    """Return the content of a checkpoint file.

    Args:
        spec: The metadata for the header.
        tensors: The network's state under the prefix ``model.``, and any training state under other prefixes.
    """
    return serialize_snapshot(spec, take_snapshot(tensors))


def take_snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous CPU copies of ``tensors``, in the dtypes that a checkpoint stores."""
    return {
        name: _downcast_if_lossless(name, tensor.detach()).to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def serialize_snapshot(spec: ModelSpec, snapshot: dict[str, Tensor]) -> bytes:
    """Return the content of a checkpoint file for the result of ``take_snapshot``."""
    return safetensors.torch.save(snapshot, {METADATA_KEY: spec.model_dump_json()})


def _downcast_if_lossless(name: str, tensor: Tensor) -> Tensor:
    """Convert an encoder kernel to float16 if that is exact, as it is for a frozen encoder, which dominates a file."""
    if name.startswith("model.encoder.") and tensor.ndim > 1 and tensor.dtype == torch.float32:
        half = tensor.half()
        if torch.equal(half.float(), tensor):
            return half
    return tensor


def parse_checkpoint(content: bytes, origin: StoragePath) -> tuple[ModelSpec, dict[str, Tensor]]:
    """Return the spec and the tensors in ``content``, which was read from the path ``origin``.

    Raises:
        UserError: If ``content`` is not a segcore checkpoint, or has a newer format.
    """
    try:
        tensors = safetensors.torch.load(content)
        header = parse_checkpoint_header(content)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"{origin} is not a segcore checkpoint.") from error
    check_format_version(origin, header.get("format"), FORMAT)
    return ModelSpec(**migrate_config_record(header)), tensors


def load_checkpoint(run: Run, checkpoint: Checkpoint) -> tuple[ModelSpec, dict[str, Tensor]]:
    """Read, verify and parse one of the checkpoints of ``run``."""
    return parse_checkpoint(run.read_checkpoint_bytes(checkpoint), run.directory / checkpoint.file)


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return 16 hex digits of the SHA-256 of the tensors' bytes, in the order of their names."""
    digest = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def filter_by_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with ``prefix``, with the prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
