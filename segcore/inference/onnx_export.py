"""Converts a trained model to an fp32 ONNX graph, compares the graph with PyTorch, and serializes it."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import helper
from torch import Tensor, nn

from segcore.data.bands import IntensityScaler, rescale_bands
from segcore.errors import Failure, UserError
from segcore.inference.onnx_resize import build_resize_translations
from segcore.inference.onnx_session import OnnxSession
from segcore.inference.segmenter import Segmenter
from segcore.runs.checkpoint_format import ModelSpec
from segcore.storage import StoragePath, output_signature

OPSET_VERSION = 18
TRACING_SHAPE = (2, 150, 200)  # Shapes are (N, H, W).
VERIFICATION_SHAPES = ((1, 64, 96), (2, 37, 53), (1, 150, 131))
DOC_STRING_FIELD_TAG = 0x32  # This protobuf tag starts ModelProto.doc_string: field 6, length-delimited.
UNSIGNED_EXPORT_METADATA_KEYS = {"classes", "colours", "white_level"}


def serialize_model(onnx_model: onnx.ModelProto, spec: ModelSpec) -> bytes:
    """Replace the metadata of ``onnx_model`` with that of ``spec``, and return the content of its signed file."""
    helper.set_model_props(onnx_model, {key: json.dumps(value) for key, value in _build_metadata(spec).items()})
    return _serialize_with_signature(onnx_model)


def check_output_path(path: StoragePath) -> None:
    """Raise ``UserError`` if ``path`` has another suffix than ``.onnx``, or is a file that segcore did not write."""
    if not path.name.endswith(".onnx"):
        raise UserError(f"--out {path.name} is invalid: the file name must end in .onnx.")
    if path.is_file() and not output_signature.has_valid_signature(path) and not _is_unsigned_export(path.read()):
        raise output_signature.make_overwrite_error(path)


def _is_unsigned_export(content: bytes) -> bool:
    """Return whether ``content`` was exported by release 0.4.0 or earlier, which wrote metadata but no signature."""
    try:
        onnx_model = onnx.load_from_string(content)
    except DecodeError:
        return False
    metadata_keys = {entry.key for entry in onnx_model.metadata_props}
    return metadata_keys >= UNSIGNED_EXPORT_METADATA_KEYS and "segcore" not in onnx_model.doc_string


def _serialize_with_signature(onnx_model: Any) -> bytes:
    """Serialize ``onnx_model`` with segcore's signature as its ``doc_string``.

    ``add_signature`` appends its bytes, but protobuf rejects trailing data. A field header before them makes them a
    valid last field.
    """
    signature_length = len(output_signature.add_signature(b""))
    field_header = bytes([DOC_STRING_FIELD_TAG, signature_length])
    return output_signature.add_signature(onnx_model.SerializeToString() + field_header)


def _build_metadata(spec: ModelSpec) -> dict[str, Any]:
    return {
        "classes": spec.names,
        "colours": [class_info.colour for class_info in spec.classes],
        "white_level": spec.white_level,
        "bands": spec.bands.model_dump() if spec.bands else None,
        **spec.input_record.model_dump(),
        "allows_flip": spec.allows_flip,
        "positive_class": spec.positive_class,
    }


class _OnnxWrapper(nn.Module):
    """The exported graph, which maps unscaled images ``[N, H, W, bands]`` to logits and labels."""

    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self.segmenter = segmenter
        bands = segmenter.spec.bands
        self.band_bounds = nn.Buffer(torch.from_numpy(bands.bounds)) if bands else None

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        if self.band_bounds is not None:
            # NaN marks no-data pixels, and is the only value that differs from itself.
            image = rescale_bands(image, self.band_bounds).where(image == image, 0)
        logits = self.segmenter(image)
        return logits, logits.argmax(dim=1).to(torch.uint8)


def generate_random_images(scaler: IntensityScaler, shape: tuple[int, ...]) -> np.ndarray:
    """Return unscaled images of shape ``[*shape, bands]``, in the value range of the training images."""
    low, high = scaler.bands.bounds if scaler.bands else (0, 256)
    return np.random.default_rng(0).uniform(low, high, (*shape, scaler.band_count)).astype(scaler.dtype)


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    exporter_logger = logging.getLogger("torch.onnx")
    previous_level = exporter_logger.level
    exporter_logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        exporter_logger.setLevel(previous_level)


def convert_to_onnx(segmenter: Segmenter) -> onnx.ModelProto:
    """Trace ``segmenter``, which is on the CPU in fp32, to a graph with dynamic batch size, height and width."""
    example_images = torch.from_numpy(generate_random_images(segmenter.spec.scaler, TRACING_SHAPE))
    try:
        with _suppress_exporter_warnings():
            program = torch.onnx.export(
                _OnnxWrapper(segmenter).eval(),
                (example_images,),
                input_names=["image"],
                output_names=["logits", "labels"],
                dynamic_shapes=({0: "N", 1: "H", 2: "W"},),
                opset_version=OPSET_VERSION,
                custom_translation_table=build_resize_translations(),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        raise Failure(f"PyTorch cannot export model={segmenter.spec.model} to ONNX: {cause}") from error
    assert program
    onnx_model = program.model_proto
    # The exporter records a stack trace on every node, which would expose this machine's paths.
    for node in onnx_model.graph.node:
        del node.metadata_props[:]
    return onnx_model


def measure_max_difference(session: OnnxSession, segmenter: Segmenter) -> float:
    """Return the largest difference between the logits of ``session`` and ``segmenter``, relative to the largest logit.

    Raises:
        Failure: The ONNX model fails on one of the ``VERIFICATION_SHAPES``.
    """
    scaler = segmenter.spec.scaler
    differences = []
    for shape in VERIFICATION_SHAPES:
        images = generate_random_images(scaler, shape)
        with torch.no_grad():
            expected = segmenter(torch.from_numpy(scaler(images))).numpy()
        actual = session.compute_output("logits", images)
        if actual.shape != expected.shape:
            raise Failure(f"The ONNX model's logits have shape {list(actual.shape)}, not {list(expected.shape)}.")
        differences.append(np.abs(actual - expected).max() / np.abs(expected).max())
    return float(np.max(differences))
