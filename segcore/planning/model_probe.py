"""Instantiates a model during planning, to detect errors before any worker starts and to read its properties."""

from dataclasses import dataclass

import numpy as np
import torch

from segcore import models
from segcore.config.schema import ResolvedConfig
from segcore.errors import UserError
from segcore.models.base import SegmentationModel
from segcore.planning.context import PlanningContext
from segcore.planning.initial_weights import InitialWeights
from segcore.runs.checkpoint_format import ModelSpec
from segcore.training.job import build_network
from segcore.training.transfer import load_matching_weights


@dataclass(frozen=True)
class ModelProbeResult:
    """The properties of an instantiated model.

    Attributes:
        parameter_count: The number of trainable parameters.
        parameter_and_statistics_count: The same, plus the BatchNorm statistics.
        normalization: The per-band mean and standard deviation that a pretrained encoder expects.
        pretrained_weights: The weights of the pretrained encoder, if they were downloaded.
    """

    parameter_count: int
    parameter_and_statistics_count: int
    normalization: tuple[list[float], list[float]] | None
    pretrained_weights: InitialWeights | None


class ModelProber:
    """Instantiates each distinct model once, and caches the result."""

    def __init__(self, context: PlanningContext) -> None:
        self._context = context
        self._results: list[tuple[tuple, ModelProbeResult]] = []  # The keys contain dicts, so they are not hashable.

    def probe(
        self, spec: ModelSpec, config: ResolvedConfig, init_weights: InitialWeights | None, download: bool
    ) -> ModelProbeResult:
        """Return the model's properties, including its pretrained encoder's weights if ``download`` is true.

        Raises:
            UserError: If the model cannot be built, has invalid output, or is incompatible with ``init_weights``.
        """
        is_encoder_frozen = config.encoder_lr == 0
        model_key = spec.model, spec.model_args, spec.classes, spec.scaler.band_count
        key = model_key, config.crop, config.save_memory, config.init, is_encoder_frozen
        needs_encoder_weights = download and models.has_pretrained_weights(spec.model, spec.model_args)
        for cached_key, result in self._results:
            if cached_key == key and (result.pretrained_weights or not needs_encoder_weights):
                return result

        network = build_network(spec, config, self._context.load_custom_code(config).get("model"), download)
        if config.model not in models.MODELS:
            _check_output_shape(network, spec, config.crop)
        if init_weights:
            load_matching_weights(network, spec.names, init_weights.spec, init_weights.weights)
        pretrained_weights = _extract_encoder_weights(network, spec, config) if needs_encoder_weights else None
        result = ModelProbeResult(*models.count_parameters(network), network.normalization, pretrained_weights)
        self._results.append((key, result))
        return result


def _check_output_shape(network: SegmentationModel, spec: ModelSpec, crop: tuple[int, int]) -> None:
    input_shape = [1, spec.scaler.band_count, *crop]
    try:
        with torch.no_grad():
            output_shape = list(network.eval()(torch.zeros(input_shape)).shape)
    except Exception as error:
        raise UserError(f"{spec.model} fails on an input of shape {input_shape}: {error}") from error
    if output_shape[1] != len(spec.classes):
        raise UserError(f"{spec.model} returns {output_shape}, but the data has {len(spec.classes)} classes.")


def _extract_encoder_weights(network: SegmentationModel, spec: ModelSpec, config: ResolvedConfig) -> InitialWeights:
    encoder = network.get_pretrained_encoder()
    assert encoder
    return InitialWeights(
        spec=spec.model_copy(update={"config": config.to_flat_dict()}),
        weights=encoder.state_dict(prefix="encoder."),
        train_image_ids=np.empty(0, np.int64),
    )
