"""timm's encoders, and their pretrained weights."""

import logging
from typing import Any

import torch

from segcore.errors import UserError, format_suggestion, summarize_error
from segcore.models.hub import configure_hub, suppress_log_warnings

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
HUB_TIMEOUT_SECONDS = 10
MAX_SUGGESTION_LENGTH = 200  # Without a close match, a suggestion would list every timm model.
_TIMM_VIT_MODULES = ("vision_transformer", "deit", "eva")  # The models in these timm modules accept any image size.
_VIT_OPTIONS: dict[str, Any] = {"num_classes": 0, "dynamic_img_size": True}
_RANDOM_INIT_FUNCTIONS = ("uniform_", "normal_", "kaiming_uniform_", "erfinv_")
_HAS_AMX = torch.cpu.get_capabilities().get("amx_bf16")


class _SkipRandomInit(torch.overrides.TorchFunctionMode):
    """A mode that replaces random initialization by zeros. Drawing the weights of a ViT-B takes seconds."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _RANDOM_INIT_FUNCTIONS:
            tensor = args[0] if args else kwargs["tensor"]
            return tensor.detach().zero_()
        return function(*args, **(kwargs or {}))


def is_vision_transformer(name: str) -> bool:
    import timm

    return timm.models.is_model_in_modules(name, _TIMM_VIT_MODULES)


def create_vision_transformer(name: str) -> Any:
    """Create a randomly initialized, headless vision transformer that accepts any image size."""
    _validate_encoder_name(name)
    return create_timm_model(name, pretrained=False, **_VIT_OPTIONS)


def create_unloaded_encoder(name: str) -> Any:
    """Create a vision transformer whose weights are zeros, for a caller that loads all of them next."""
    _validate_encoder_name(name)  # This imports timm, which must not happen under `_SkipRandomInit`.
    with _SkipRandomInit():
        return create_vision_transformer(name)


def load_pretrained_encoder(name: str) -> Any:
    """Create a vision transformer with its pretrained weights, rounded to fp16 as a checkpoint stores them.

    Raises:
        UserError: If ``name`` is not a vision transformer with pretrained weights, or the download fails.
    """
    _validate_encoder_name(name)  # This imports timm, which must not happen under `_SkipRandomInit`.
    with _SkipRandomInit():
        encoder = create_timm_model(name, pretrained=True, **_VIT_OPTIONS)
    return encoder.to(torch.float16).to(torch.float32)


def create_timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    """Call ``timm.create_model``. The model hub is contacted only for weights that are not in the local cache.

    Raises:
        UserError: If ``pretrained`` is true, and ``name`` has no pretrained weights or their download fails.
    """
    import timm

    if not pretrained:
        return timm.create_model(name, **options)
    with configure_hub(), suppress_log_warnings("timm", "huggingface_hub"):
        weights_path = _find_cached_weights(name)
        if not weights_path:
            _log_download(name)
        overlay = {"file": weights_path} if weights_path else None
        try:
            return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
        except OSError as error:
            raise UserError(
                f"The pretrained weights of {name} are not cached on this machine, and their download from "
                f"huggingface.co failed ({summarize_error(error.__cause__ or error)}). "
                "Run once with network access, or copy the Hugging Face cache (HF_HOME) from a machine that has them. "
                "To train from scratch instead, which needs more labels and time, set model=quick-unet."
            ) from error


def select_attention_implementation(encoder: torch.nn.Module, device: torch.device) -> None:
    """Enable fused attention in ``encoder``, except under autocast on a CPU without AMX.

    There, PyTorch's fused bf16 attention takes twice as long as two matrix products and a softmax.
    """
    is_fused_attention_slower = device.type == "cpu" and torch.is_autocast_enabled("cpu") and not _HAS_AMX
    for module in encoder.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = not is_fused_attention_slower  # type: ignore[assignment]


def get_license(name: str) -> str:
    """Return the license that timm records for the pretrained weights of the encoder ``name``."""
    return _get_pretrained_config(name).license or "unknown"


def is_cached(name: str) -> bool:
    """Return whether the pretrained weights of the encoder ``name`` are in the local Hugging Face cache."""
    return _find_cached_weights(name) is not None


@configure_hub()
def is_downloadable(name: str) -> bool:
    """Return whether the model hub serves the weights of the encoder ``name``. Offline mode sends no request."""
    import huggingface_hub

    url = huggingface_hub.hf_hub_url(_get_pretrained_config(name).hf_hub_id, WEIGHTS_FILE)
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT_SECONDS)
    except Exception:  # The exception classes of the hub's HTTP client differ between its releases.
        return False
    return True


def _validate_timm_name(name: str) -> None:
    import timm

    # timm would resolve a colon or a slash to a hub repository or a directory, even if no weights are requested.
    if ":" in name or "/" in name or not timm.is_model(name):
        suggestion = format_suggestion(name, timm.list_models(module=list(_TIMM_VIT_MODULES)))
        raise UserError(f"timm has no model {name}. {suggestion[:MAX_SUGGESTION_LENGTH]}")


def _validate_encoder_name(name: str) -> None:
    _validate_timm_name(name)
    if not is_vision_transformer(name):
        raise UserError(f"model_args.encoder={name} is not a plain vision transformer. Try model=smp/unet/timm/{name}.")


def _get_pretrained_config(name: str) -> Any:
    import timm

    _validate_timm_name(name)
    config = timm.get_pretrained_cfg(name)
    if not (config and config.hf_hub_id):
        raise UserError(f"{name} has no pretrained weights. To train it from scratch, set model_args.pretrained=false.")
    return config


def _find_cached_weights(name: str) -> str | None:
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(_get_pretrained_config(name).hf_hub_id, WEIGHTS_FILE)
    return path if isinstance(path, str) else None


def _log_download(name: str) -> None:
    with torch.device("meta"):
        size_bytes = sum(parameter.nbytes for parameter in create_timm_model(name, pretrained=False).parameters())
    repository = _get_pretrained_config(name).hf_hub_id
    logger.info(
        f"Downloading {repository} from huggingface.co: about {size_bytes / 1e6:,.0f} MB, license {get_license(name)}."
    )
