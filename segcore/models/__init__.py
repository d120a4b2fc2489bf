"""Segmentation networks. Each is a plain ``nn.Module`` that maps ``[N, bands, H, W]`` to ``[N, classes, H, W]``."""

from segcore.models.base import SegmentationModel, count_parameters
from segcore.models.dense_unet import enable_activation_checkpointing
from segcore.models.external import ModelFactory
from segcore.models.registry import (
    MODELS,
    create,
    fill_default_arguments,
    get_encoder_name,
    has_pretrained_weights,
    resolve_factory,
)

__all__ = [
    "MODELS",
    "ModelFactory",
    "SegmentationModel",
    "count_parameters",
    "create",
    "enable_activation_checkpointing",
    "fill_default_arguments",
    "get_encoder_name",
    "has_pretrained_weights",
    "resolve_factory",
]
