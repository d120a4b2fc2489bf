"""The table of built-in models, and the functions that create a model from its name."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from segcore.config import user_code
from segcore.errors import UserError, format_suggestion
from segcore.models.base import SegmentationModel
from segcore.models.dense_unet import DenseUNet
from segcore.models.dino_unet import DinoUNet
from segcore.models.dssc_unet import DSSCUNet
from segcore.models.external import SMP_PREFIX, ModelAdapter, ModelFactory, create_smp_model
from segcore.models.mobile_unet import MOBILE_ENCODER, MobileUNet
from segcore.models.quick_unet import QuickUNet
from segcore.models.unet import UNet

_sensenet = partial(DenseUNet, family="sensenet", skip="bottleneck")
_fc_densenet = partial(DenseUNet, family="fc-densenet", skip="full", blocks=5)

MODELS: dict[str, Callable[..., SegmentationModel]] = {
    "dino-unet": DinoUNet,
    "mobile-unet": MobileUNet,
    "dssc-unet": DSSCUNet,
    "dssc-unet-small": partial(DSSCUNet, width=16),
    "dssc-unet-k4": partial(DSSCUNet, kernel=4),
    "unet": UNet,
    "unet-small": partial(UNet, width=16),
    "unet-k4": partial(UNet, kernel=4),
    "quick-unet": QuickUNet,
    "sensenet-78": partial(_sensenet, growth=12, blocks=4, layers=4, middle_layers=2),
    "sensenet-108": partial(_sensenet, growth=12, blocks=4, layers=6, middle_layers=1),
    "sensenet-abc": partial(_sensenet, growth=16, blocks=5, layers=3, middle_layers=7),
    "fc-densenet-56": partial(_fc_densenet, growth=12, layers=4, middle_layers=4),
    "fc-densenet-67": partial(_fc_densenet, growth=16, layers=5, middle_layers=5),
    "fc-densenet-103": partial(_fc_densenet, growth=16, layers=(4, 5, 7, 10, 12), middle_layers=15),
}

# The largest accepted value of each `model_args` key of a built-in model.
ARGUMENT_LIMITS = {
    "width": 1024,
    "growth": 256,
    "depth": 64,
    "layers": 128,
    "middle_layers": 128,
    "blocks": 10,
    "kernel": 15,
}

# `create` passes these arguments itself, so they are not `model_args`.
_RESERVED_ARGUMENTS = ("num_classes", "bands", "download")


def create(
    name: str,
    num_classes: int,
    *,
    bands: int = 3,
    factory: ModelFactory | None = None,
    download: bool = True,
    **model_args: Any,
) -> SegmentationModel:
    """Create a model. Its weights are randomly initialized, except for those of a pretrained encoder.

    Args:
        name: A key of ``MODELS``, or ``smp/ARCHITECTURE/ENCODER``. It is never interpreted as an import path.
        num_classes: The number of output channels.
        bands: The number of input channels.
        factory: A custom model, called as ``factory(num_classes, **model_args)`` instead of looking up ``name``. It
            also receives ``bands`` if it declares that argument.
        download: Whether to load a pretrained encoder's weights. Pass False if you load a checkpoint next.
        **model_args: Arguments of the model's constructor, such as ``width`` or ``skip``.

    Returns:
        A module that maps ``[N, bands, H, W]`` images of any size to ``[N, num_classes, H, W]`` logits.

    Raises:
        UserError: If ``name`` is unknown, ``model_args`` is invalid, or the pretrained weights cannot be downloaded.

    Example:
        >>> model = segcore.models.create("quick-unet", num_classes=5, width=16)
        >>> model(torch.zeros(2, 3, 100, 120)).shape
        torch.Size([2, 5, 100, 120])
    """
    try:
        if factory:
            return _create_custom_model(factory, num_classes, bands, model_args)
        if name in MODELS:
            return _create_builtin_model(name, num_classes, bands, download, model_args)
        if name.startswith(SMP_PREFIX):
            return ModelAdapter(create_smp_model(name, num_classes, download, in_channels=bands, **model_args))
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot build {name} with model_args {model_args}: {error}") from error
    raise UserError(f"There is no model {name}. {format_suggestion(name, MODELS)}")


def resolve_factory(model: str | ModelFactory) -> ModelFactory | None:
    """Return the factory of a custom model, given as a callable or an import path. Return None for any other name."""
    settings, callables_by_name = user_code.replace_callables_with_names({"model": model})
    name = settings["model"]
    if factory := callables_by_name.get(name):
        return factory
    return user_code.import_code(name) if user_code.is_import_path(name) else None


def fill_default_arguments(name: str, model_args: dict[str, Any]) -> dict[str, Any]:
    """Add a built-in model's defaults to ``model_args``, so that a stored run is unaffected if the defaults change."""
    if name not in MODELS:
        return model_args
    # The round trip converts tuples to lists, as storing the arguments does.
    return json.loads(json.dumps(_get_default_arguments(name) | model_args))


def has_pretrained_weights(name: str, model_args: dict[str, Any]) -> bool:
    """Return whether the model ``name``, built with ``model_args``, starts from a pretrained encoder."""
    return _supports_pretrained_weights(name) and bool(model_args.get("pretrained", True))


def get_encoder_name(name: str, model_args: dict[str, Any]) -> str | None:
    """Return the timm name of the encoder of a built-in model, or None if the model ``name`` has no such encoder."""
    if name == "dino-unet":
        return fill_default_arguments(name, model_args)["encoder"]
    return MOBILE_ENCODER if name == "mobile-unet" else None


def _supports_pretrained_weights(name: str) -> bool:
    if name in MODELS:
        return "pretrained" in _get_default_arguments(name)
    return name.startswith(SMP_PREFIX)


def _get_default_arguments(name: str) -> dict[str, Any]:
    parameters = inspect.signature(MODELS[name]).parameters
    return {key: parameter.default for key, parameter in parameters.items() if key not in _RESERVED_ARGUMENTS}


def _create_custom_model(
    factory: ModelFactory, num_classes: int, bands: int, model_args: dict[str, Any]
) -> SegmentationModel:
    if "bands" in inspect.signature(factory).parameters:
        return ModelAdapter(factory(num_classes, bands=bands, **model_args))
    return ModelAdapter(factory(num_classes, **model_args))


def _create_builtin_model(
    name: str, num_classes: int, bands: int, download: bool, model_args: dict[str, Any]
) -> SegmentationModel:
    _validate_arguments(name, model_args)
    if _supports_pretrained_weights(name):
        return MODELS[name](num_classes, bands=bands, download=download, **model_args)
    return MODELS[name](num_classes, bands=bands, **model_args)


def _validate_arguments(name: str, model_args: dict[str, Any]) -> None:
    valid_keys = list(_get_default_arguments(name))
    for key in sorted(model_args):
        if key not in valid_keys:
            raise UserError(f"{name} has no setting model_args.{key}. {format_suggestion(key, valid_keys)}")
    for key, limit in ARGUMENT_LIMITS.items():
        value = model_args.get(key)
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, int) and item > limit for item in items):
            raise UserError(f"model_args.{key}={value} exceeds the limit of {limit:,}.")
