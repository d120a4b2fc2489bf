"""Networks from outside segcore: custom models, and those of segmentation_models.pytorch (smp)."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from segcore.errors import UserError, format_suggestion
from segcore.models.base import SegmentationModel
from segcore.models.hub import configure_hub, suppress_log_warnings
from segcore.models.pretrained import MAX_SUGGESTION_LENGTH, is_vision_transformer

ModelFactory = Callable[..., nn.Module]

SMP_PREFIX = "smp/"
# The encoder's name cannot contain a colon or a further slash. timm would resolve those to a hub repository or a
# directory, even if no weights are requested.
_SMP_NAME_PATTERN = re.compile(r"smp/(?P<architecture>[\w+]+)/(?P<encoder>(timm/)?[\w.-]+)")
_SMP_TIMM_PREFIX = "tu-"  # smp passes an encoder name with this prefix on to timm.


class ModelAdapter(SegmentationModel):
    """A wrapper that makes any network accept inputs of any size, and return logits of that size."""

    size_multiple = 32

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.normalization = getattr(network, "normalization", None)

    def get_pretrained_encoder(self) -> nn.Module | None:
        return getattr(self.network, "encoder", None)

    def get_classifier(self) -> list[nn.Module]:
        """Return the module of the last weight matrix, because an arbitrary network does not declare its classifier."""
        matrix_names = [name for name, parameter in self.named_parameters() if parameter.ndim > 1]
        if not matrix_names:
            return []
        module_name = matrix_names[-1].rpartition(".")[0]
        return [self.get_submodule(module_name)]

    def compute_logits(self, images: Tensor) -> Tensor:
        output = self.network(images)
        if isinstance(output, dict):  # torchvision's segmentation models return a dict.
            output = output["out"]
        if output.shape[-2:] != images.shape[-2:]:
            output = F.interpolate(output, images.shape[-2:], mode="bilinear")
        return output


@configure_hub()
def create_smp_model(name: str, num_classes: int, download: bool, pretrained: bool = True, **options: Any) -> nn.Module:
    """Create an smp model. If it loads pretrained weights, its ``normalization`` attribute is set to match them.

    Args:
        name: ``smp/ARCHITECTURE/ENCODER``, where ``ENCODER`` is one of smp's encoders or ``timm/NAME``.
        num_classes: The number of output channels.
        download: If False, the pretrained weights are not loaded, for a caller that loads a checkpoint next.
        pretrained: Whether the encoder starts from its pretrained weights.
        **options: Further arguments of ``smp.create_model``.
    """
    match = _SMP_NAME_PATTERN.fullmatch(name)
    if not match:
        raise UserError(f"model={name} must have the form smp/ARCHITECTURE/ENCODER, as in smp/unet/timm/resnet18.")
    try:
        import segmentation_models_pytorch as smp
    except ImportError as error:
        raise UserError(
            f"model={name} requires segcore's `pretrained` extra: pip install segmentation-models-pytorch"
        ) from error

    architecture = match["architecture"].lower()
    encoder_name = match["encoder"].replace("timm/", _SMP_TIMM_PREFIX)
    is_timm_encoder = encoder_name.startswith(_SMP_TIMM_PREFIX)
    _validate_smp_names(smp, architecture, encoder_name)

    encoder_weights: bool | str | None = None
    if pretrained and download:
        encoder_weights = True if is_timm_encoder else "imagenet"
    try:
        with suppress_log_warnings("timm"):  # timm warns that the weights of its classifier are unused.
            network = smp.create_model(architecture, encoder_name, encoder_weights, classes=num_classes, **options)
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot build {name} or download its weights: {error}") from error

    if encoder_weights:
        if is_timm_encoder:
            preprocessing = network.encoder.model.pretrained_cfg
        else:
            preprocessing = smp.encoders.get_preprocessing_params(encoder_name)
        network.normalization = (list(preprocessing["mean"]), list(preprocessing["std"]))
    return network


def _validate_smp_names(smp: Any, architecture: str, encoder_name: str) -> None:
    import timm

    if architecture not in smp.MODEL_ARCHITECTURES_MAPPING:
        suggestion = format_suggestion(architecture, smp.MODEL_ARCHITECTURES_MAPPING)
        raise UserError(f"There is no architecture {architecture}. {suggestion}")

    smp_names = smp.encoders.get_encoder_names()
    if encoder_name in smp_names:
        return
    if encoder_name.startswith(_SMP_TIMM_PREFIX):
        timm_name = encoder_name.removeprefix(_SMP_TIMM_PREFIX)
        if is_vision_transformer(timm_name):
            raise UserError(f"For a vision transformer, use model=dino-unet model_args.encoder={timm_name}.")
        if timm.is_model(timm_name):
            return
        encoder_name = f"timm/{timm_name}"
    timm_names = [f"timm/{name}" for name in timm.list_models()]
    suggestion = format_suggestion(encoder_name, smp_names + timm_names)[:MAX_SUGGESTION_LENGTH]
    raise UserError(f"There is no encoder {encoder_name}. {suggestion}")
