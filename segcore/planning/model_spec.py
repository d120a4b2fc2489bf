"""Builds a run's ``ModelSpec``. Stored values take precedence over those of ``init``, and those over the dataset's."""

from typing import Any

from segcore import models
from segcore.data.bands import BandRanges
from segcore.errors import UserError
from segcore.planning.model_probe import ModelProbeResult
from segcore.planning.run_setup import RunSetup
from segcore.runs.checkpoint_format import ModelSpec


def build_model_spec(setup: RunSetup, init_spec: ModelSpec | None) -> ModelSpec:
    """Return the spec with the dataset's input normalization, which ``resolve_normalization`` may then replace.

    Args:
        setup: The configured run.
        init_spec: The spec of the ``init`` checkpoint, if the run has yet to load its weights.
    """
    config = setup.config
    manifest = setup.dataset.manifest
    model_args = _resolve_model_args(setup, init_spec)
    bands = _resolve_band_ranges(setup, init_spec)
    mean, std = manifest.compute_normalization()
    return ModelSpec(
        model=config.model,
        model_args=models.fill_default_arguments(config.model, model_args),
        classes=manifest.classes,
        mean=mean,
        std=std,
        bands=bands,
        white_level=manifest.white_level,
        input_record=manifest.input_record,
        positive_class=manifest.positive_class,
        resize=config.resize,
        shrink=config.shrink,
        config={},  # `Job.spec` adds the final config.
    )


def resolve_normalization(
    spec: ModelSpec, setup: RunSetup, init_spec: ModelSpec | None, probe: ModelProbeResult
) -> ModelSpec:
    """Return ``spec`` with the input normalization of the stored run, of ``init``, or of the pretrained encoder."""
    if setup.stored_info and setup.stored_info.normalisation:
        mean, std = setup.stored_info.normalisation
    elif init_spec:
        mean = init_spec.mean
        std = init_spec.std
    elif probe.normalization:
        mean, std = probe.normalization
    else:
        return spec
    # A pretrained encoder has values for three bands. Any further bands keep the dataset's values.
    band_count = len(spec.mean)
    mean = [*mean[:band_count], *spec.mean[len(mean) :]]
    std = [*std[:band_count], *spec.std[len(std) :]]
    return spec.model_copy(update={"mean": mean, "std": std})


def _resolve_model_args(setup: RunSetup, init_spec: ModelSpec | None) -> dict[str, Any]:
    config = setup.config
    if "bands" in config.model_args:
        raise UserError("model_args.bands cannot be set, because it is derived from the dataset.")
    if setup.stored_info and setup.stored_info.model_args is not None:
        return setup.stored_info.model_args
    if init_spec and init_spec.model == config.model:
        return init_spec.model_args | config.model_args
    return config.model_args


def _resolve_band_ranges(setup: RunSetup, init_spec: ModelSpec | None) -> BandRanges | None:
    """Return the band ranges, which are those of ``init`` if its images had the same dtype and white level."""
    manifest = setup.dataset.manifest
    bands = setup.stored_info.bands if setup.stored_info else manifest.bands
    if not init_spec:
        return bands
    if init_spec.scaler.band_count != manifest.scaler.band_count:
        raise UserError(f"init has {init_spec.scaler.band_count} bands, and the data has {manifest.scaler.band_count}.")
    has_same_dtype = bands and init_spec.bands and init_spec.bands.dtype == bands.dtype
    if has_same_dtype and init_spec.white_level == manifest.white_level:
        return init_spec.bands
    return bands
