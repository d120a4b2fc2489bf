"""The prediction interface of a logged MLflow model, for ``mlflow.pyfunc.load_model`` and ``mlflow models serve``.

Masks are returned in the form in which the images arrived:

- An array ``[N, H, W, bands]`` gives class indices as ``uint8 [N, H, W]``.
- PNG or JPEG files give a list of PNG files: ``bytes`` for ``bytes``, and base64 text for base64 text.
"""

import base64
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE
from mlflow.types import ParamSchema, ParamSpec

from segcore.data.bands import BandRanges
from segcore.data.io.images import decode_image, encode_png
from segcore.errors import ImageDecodeError, UserError
from segcore.inference.trained_model import TrainedModel

FILE_SIGNATURES = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff")  # These are the first bytes of a PNG and of a JPEG.
ACCEPTED_INPUTS = "an array of shape [N, H, W, bands], or a list of PNG or JPEG files as bytes or base64 text"


class InvalidRequestError(MlflowException):
    """An error that MLflow's server returns with status 400. For other exception types, it hides the message."""

    def __init__(self, message: str) -> None:
        super().__init__(message, INVALID_PARAMETER_VALUE)

    def serialize_as_json(self) -> str:
        self.message = str(self)  # The server has prepended the whole request to `message`.
        return super().serialize_as_json()


class PyfuncModel:
    """Adapts a ``TrainedModel`` to MLflow's pyfunc interface.

    Args:
        model: The loaded model.
        import_context: Returns the context in which the model's code runs, because that code may import lazily.
    """

    def __init__(self, model: TrainedModel, import_context: Callable[[], AbstractContextManager] = nullcontext) -> None:
        self._model = model
        self._import_context = import_context

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> np.ndarray | list[bytes | str]:
        """Return a mask for each image. ``params`` are the ``threshold`` and ``min_area`` of ``TrainedModel.predict``.

        Raises:
            InvalidRequestError: An image or a parameter is invalid.
        """
        options = {name: value for name, value in (params or {}).items() if value is not None}
        try:
            images = _unwrap_batch(model_input)
            with self._import_context():
                if all(isinstance(image, bytes | str) for image in images):
                    return [self._predict_file(index, image, options) for index, image in enumerate(images)]
                dtype = get_input_dtype(self._model.spec.bands)
                return np.stack(self._model.predict(list(_convert_to_pixels(images, dtype)), **options))
        except UserError as error:
            raise InvalidRequestError(str(error)) from error

    def _predict_file(self, index: int, image: bytes | str, options: dict[str, Any]) -> bytes | str:
        try:
            content = _decode_base64(image) if isinstance(image, str) else image
            if not content.startswith(FILE_SIGNATURES):
                raise ImageDecodeError("it is not a PNG or JPEG file")
            decoded = decode_image(content, self._model.spec.scaler.band_count)
        except ImageDecodeError as error:
            raise UserError(f"Cannot use the image at index {index}: {error}.") from error
        mask = encode_png(self._model.predict(decoded.pixels, **options))
        return base64.b64encode(mask).decode() if isinstance(image, str) else mask


def build_signature() -> ModelSignature:
    """Return a signature with only parameters. An input schema would make MLflow reject either arrays or files."""
    params = [ParamSpec("threshold", "double", None), ParamSpec("min_area", "long", None)]
    return ModelSignature(params=ParamSchema(params))


def get_input_dtype(bands: BandRanges | None) -> np.dtype:
    """Return the data type of the training images."""
    return np.dtype(bands.dtype if bands else "uint8")


def _unwrap_batch(model_input: Any) -> Any:
    """Return the sequence of images in any of the containers into which MLflow parses a request."""
    if isinstance(model_input, Mapping) or hasattr(model_input, "columns"):  # A DataFrame has columns.
        column_names = list(model_input.keys())
        if len(column_names) != 1:
            raise UserError(f"The input has {len(column_names)} columns, but it must have one column of images.")
        model_input = model_input[column_names[0]]
    if isinstance(model_input, np.ndarray) and model_input.ndim == 0:
        model_input = model_input.item()
    if isinstance(model_input, bytes | str):
        return [model_input]
    if not hasattr(model_input, "__len__") or len(model_input) == 0:
        raise UserError(f"The input has no images. It must be {ACCEPTED_INPUTS}.")
    return model_input


def _decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)  # Some encoders wrap their lines.
    except ValueError as error:
        raise ImageDecodeError("it is not valid base64 text") from error


def _convert_to_pixels(images: Any, dtype: np.dtype) -> np.ndarray:
    """Return an array ``[N, H, W, bands]`` of ``dtype``. MLflow parses JSON numbers as 64-bit values."""
    try:
        batch = np.array(list(images))  # An object array becomes numeric.
    except ValueError as error:
        raise UserError(f"The images have different shapes or types. The input must be {ACCEPTED_INPUTS}.") from error
    if batch.ndim != 4 or batch.dtype.kind not in "uif":
        raise UserError(f"The input is {batch.dtype} {list(batch.shape)}, but it must be {ACCEPTED_INPUTS}.")

    with np.errstate(invalid="ignore", over="ignore"):
        pixels = batch.astype(dtype, copy=False)
    if dtype.kind != "f" and batch.dtype != dtype and not np.array_equal(pixels, batch):
        raise UserError(
            f"The pixel values range from {batch.min():g} to {batch.max():g}, but the training images were {dtype}: "
            f"each value must be an integer between {np.iinfo(dtype).min} and {np.iinfo(dtype).max}."
        )
    return pixels
