"""Checks that a model can be evaluated on a dataset, which may differ from the one that it was trained on."""

from segcore.data.bands import IntensityScaler
from segcore.data.manifest import Manifest
from segcore.errors import ImageDecodeError, UserError, format_count
from segcore.runs.checkpoint_format import ModelSpec


def check_dataset_compatibility(spec: ModelSpec, manifest: Manifest) -> None:
    """Raise ``UserError`` if the classes, bands, value range or pixel size of a dataset do not match the model."""
    if not set(manifest.names) <= set(spec.names):
        raise UserError(
            f"The run has the classes {', '.join(spec.names)}, but the data has {', '.join(manifest.names)}. "
            "Classes are matched by name."
        )
    expected_bands = _describe_bands(spec.scaler)
    actual_bands = _describe_bands(manifest.scaler)
    if actual_bands != expected_bands:
        raise UserError(f"The run was trained on {expected_bands}, but the data has {actual_bands}.")
    _check_white_level(spec, manifest)

    try:
        spec.input_record.check_pixel_size(manifest.input_record)
        if spec.input_record.find_band_order(manifest.input_record):
            actual_names = ", ".join(manifest.input_record.band_names or ())
            expected_names = ", ".join(spec.input_record.band_names or ())
            raise UserError(f"The data's bands are {actual_names}, but the run expects the order {expected_names}.")
        if spec.scaler.is_float and manifest.bands:
            spec.scaler.check_image(manifest.bands.bounds[None])
    except ImageDecodeError as error:
        raise UserError(f"The data is incompatible with this run: {error}.") from error


def _describe_bands(scaler: IntensityScaler) -> str:
    value_type = "floating-point values" if scaler.is_float else "integers"
    return f"{format_count(scaler.band_count, 'band')} of {value_type}"


def _check_white_level(spec: ModelSpec, manifest: Manifest) -> None:
    max_value = spec.white_level
    if not max_value and spec.scaler.bands and not spec.scaler.is_float:
        max_value = 255
    if max_value and (manifest.white_level or 0) > max_value:
        raise UserError(
            f"The values of these 16-bit images exceed {max_value}, the maximum of the run's training images. "
            "Rescale them to the range of the training images, or train on them."
        )
