"""The optimizers of a run, which share one learning rate schedule, one loss scale and one flat state dict."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from segcore.config.schema import ResolvedConfig
from segcore.config.sections import OptimizerSettings
from segcore.models.base import SegmentationModel
from segcore.training.muon import Muon

MIN_MUON_CHANNELS = 4  # A kernel with fewer input or output channels, such as a depthwise one, is nearly a vector.
RMSPROP_EPS = 1e-7  # This is Keras's default.


class OptimizerContainer:
    """Builds the optimizers that ``config`` selects for ``network``, and steps them together.

    Args:
        network: The model, which must already be on ``device``.
        config: The run's settings.
        device: The training device.
        precision: The autocast precision. With ``fp16``, the loss is scaled.
        capturable: Whether to keep the learning rates and step counts on the device, as a CUDA graph requires.
    """

    def __init__(
        self,
        network: SegmentationModel,
        config: ResolvedConfig,
        device: torch.device,
        precision: str,
        capturable: bool = False,
    ) -> None:
        self._optimizers = _build_optimizers(network, config)
        self._parameter_names: dict[Tensor, str] = {parameter: name for name, parameter in network.named_parameters()}
        self._combined_optimizer: Any = _CombinedOptimizer(self._optimizers)
        self._base_lrs = [(group, group["lr"]) for group in self._combined_optimizer.param_groups]
        self._scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        if capturable:
            self._make_capturable(device)

    def _make_capturable(self, device: torch.device) -> None:
        for group, base_lr in self._base_lrs:
            group["lr"] = torch.tensor(base_lr, device=device)
            if "capturable" in group:
                group["capturable"] = True
        for optimizer in self._optimizers:  # PyTorch would warn when a capturable optimizer runs an eager step.
            optimizer._warned_capturable_if_run_uncaptured = True

    def set_lr_factor(self, factor: float) -> None:
        """Set each learning rate to ``factor`` times its initial value."""
        for group, base_lr in self._base_lrs:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(base_lr * factor)
            else:
                group["lr"] = base_lr * factor

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(self) -> None:
        """Update the parameters, unless a gradient overflowed in fp16, and clear the gradients."""
        self._scaler.unscale_(self._combined_optimizer)
        self._scaler.step(self._combined_optimizer)
        self._scaler.update()

    def get_state_tensors(self) -> list[Tensor]:
        """Return the tensors that ``step`` updates in place, other than the parameters."""
        tensors: list[Tensor | None] = []
        for optimizer in self._optimizers:
            for parameter_state in optimizer.state.values():
                tensors.extend(parameter_state.values())
        if self._scaler.is_enabled():
            tensors += [self._scaler._scale, self._scaler._growth_tracker]
        return [tensor for tensor in tensors if tensor is not None]

    def state_dict(self) -> dict[str, Tensor]:
        """Return tensors named ``<parameter>/<state key>``, so a checkpoint is independent of the parameter groups."""
        state_dict = {}
        for optimizer in self._optimizers:
            for parameter, parameter_state in optimizer.state.items():
                for key, tensor in parameter_state.items():
                    if tensor is not None:
                        state_dict[f"{self._parameter_names[parameter]}/{key}"] = tensor
        if scaler_state := self._scaler.state_dict():
            values = [scaler_state["scale"], scaler_state["_growth_tracker"]]
            state_dict["loss_scale"] = torch.tensor(values, dtype=torch.float64)
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        """Load a result of ``state_dict``. Parameters that it omits keep their initial state."""
        states_by_name: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for full_key, tensor in state_dict.items():
            parameter_name, _, key = full_key.rpartition("/")
            states_by_name[parameter_name][key] = tensor
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    _load_parameter_state(optimizer, group, parameter, states_by_name[self._parameter_names[parameter]])

        if "loss_scale" in state_dict and self._scaler.is_enabled():
            scale, growth_tracker = state_dict["loss_scale"].tolist()
            scaler_state = self._scaler.state_dict() | {"scale": scale, "_growth_tracker": int(growth_tracker)}
            self._scaler.load_state_dict(scaler_state)


def _load_parameter_state(
    optimizer: Optimizer, group: dict[str, Any], parameter: Tensor, parameter_state: dict[str, Tensor]
) -> None:
    if "velocity" in parameter_state and not isinstance(optimizer, Muon):
        return  # A format 2 run trained this classifier with Muon. Its AdamW state starts from zero.
    for key, tensor in parameter_state.items():
        if key == "step":
            is_on_device = group.get("fused") or group.get("capturable")
            optimizer.state[parameter][key] = tensor.to(parameter.device if is_on_device else "cpu")
        else:  # Fused kernels ignore strides, so the state must have the memory format of its parameter.
            optimizer.state[parameter][key] = torch.empty_like(parameter).copy_(tensor)


def _build_optimizers(network: SegmentationModel, config: ResolvedConfig) -> list[Optimizer]:
    settings = config.optimizer
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    classifier_parameters: set[nn.Parameter] = set()
    for layer in network.get_classifier():
        classifier_parameters.update(layer.parameters(recurse=False))
    encoder = network.get_pretrained_encoder()
    if not (encoder and config.encoder_lr):
        return _build_optimizers_for_parameters(parameters, classifier_parameters, settings, config.lr)

    encoder_parameters, decoder_parameters = _partition_parameters(parameters, set(encoder.parameters()))
    encoder_settings = settings
    if settings.name == "muon":  # Muon's updates are equally large in all directions, and would erase the pretraining.
        encoder_settings = settings.model_copy(update={"name": "adamw"})
    return [
        *_build_optimizers_for_parameters(decoder_parameters, classifier_parameters, settings, config.lr),
        *_build_optimizers_for_parameters(
            encoder_parameters, classifier_parameters, encoder_settings, config.encoder_lr
        ),
    ]


def _build_optimizers_for_parameters(
    parameters: list[nn.Parameter], classifier_parameters: set[nn.Parameter], settings: OptimizerSettings, lr: float
) -> list[Optimizer]:
    assert settings.weight_decay is not None
    muon_parameters: list[nn.Parameter] = []
    if settings.name == "muon":
        selected = _select_muon_parameters(parameters, classifier_parameters)
        muon_parameters, parameters = _partition_parameters(parameters, selected)
    groups: list[dict[str, Any]] = [
        {
            "params": [parameter for parameter in parameters if parameter.ndim > 1],
            "weight_decay": settings.weight_decay,
        },
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    betas = (settings.momentum, settings.beta2)
    match settings.name:
        case "muon":
            adamw = torch.optim.AdamW(groups, settings.adam_factor * lr, betas, fused=True)
            if not muon_parameters:
                return [adamw]
            return [adamw, Muon(muon_parameters, lr, settings.momentum, settings.weight_decay, settings.band)]
        case "adam":
            return [torch.optim.Adam(groups, lr, betas, fused=True)]
        case "adamw":
            return [torch.optim.AdamW(groups, lr, betas, fused=True)]
        case "rmsprop":  # As in Keras, `momentum` is the decay of the squared gradient's moving average.
            return [torch.optim.RMSprop(groups, lr, alpha=settings.momentum, eps=RMSPROP_EPS, foreach=True)]
        case "sgd":
            sgd = torch.optim.SGD(groups, lr, settings.momentum, fused=True)
            if settings.momentum:
                # Fused SGD allocates uninitialized buffers, which stay so if an fp16 overflow skips the first step.
                for parameter in parameters:
                    sgd.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
            return [sgd]


def _select_muon_parameters(
    parameters: list[nn.Parameter], classifier_parameters: set[nn.Parameter]
) -> set[nn.Parameter]:
    """Return the weights of the hidden layers. The stem, which has the first weight matrix, is excluded."""
    matrices = [parameter for parameter in parameters if parameter.ndim in (2, 4)]
    return {matrix for matrix in matrices[1:] if min(matrix.shape[:2]) >= MIN_MUON_CHANNELS} - classifier_parameters


def _partition_parameters(
    parameters: list[nn.Parameter], subset: set[nn.Parameter]
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Return the ``parameters`` that are in ``subset`` and those that are not, both in their original order."""
    included = [parameter for parameter in parameters if parameter in subset]
    excluded = [parameter for parameter in parameters if parameter not in subset]
    return included, excluded


class _CombinedOptimizer:
    """Presents several optimizers to ``GradScaler`` as one, so that an overflow in any gradient skips all their steps.

    It follows the protocol of fused optimizers: the scaler sets ``found_inf`` to a device tensor and never reads it.
    """

    _step_supports_amp_scaling = True
    found_inf: Tensor | None = None

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def step(self) -> None:
        for optimizer in self._optimizers:
            if self.found_inf is None:
                optimizer.step()
            elif optimizer.defaults.get("fused"):
                optimizer.found_inf = self.found_inf  # type: ignore[attr-defined]
                optimizer.step()
            else:
                _step_unless_overflow(optimizer, self.found_inf.bool().reshape(()))
            optimizer.zero_grad()


@torch.no_grad()
def _step_unless_overflow(optimizer: Optimizer, has_overflow: Tensor) -> None:
    """Step ``optimizer``, and undo that on the device if ``has_overflow``. State that the step created is zeroed."""
    previous_values = {tensor: tensor.clone() for tensor in _list_updated_tensors(optimizer)}
    optimizer.step()
    for tensor in _list_updated_tensors(optimizer):
        tensor.copy_(torch.where(has_overflow, previous_values.get(tensor, 0), tensor))


def _list_updated_tensors(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters and the state of ``optimizer``, without its step counters."""
    tensors = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter_state in optimizer.state.values():
        tensors += [tensor for key, tensor in parameter_state.items() if key != "step"]
    return tensors
