"""Exports a model to ONNX in a given precision, measures the result, and writes it if it is accurate enough."""

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx

from segcore.errors import DatasetReadError, Failure, UserError, format_count, format_suggestion
from segcore.evaluation.export_data import ExportData
from segcore.inference import onnx_export
from segcore.inference.onnx_fp16 import convert_to_fp16
from segcore.inference.onnx_int8 import quantize_to_int8
from segcore.inference.onnx_session import OnnxSession
from segcore.inference.result_types import ExportResult
from segcore.inference.trained_model import TrainedModel
from segcore.render.terminal import format_percent
from segcore.storage import StoragePath, StoragePathLike

logger = logging.getLogger(__name__)

PRECISIONS = ("fp32", "fp16", "int8")
RELATIVE_LOGIT_TOLERANCE = 1e-3  # This limits the fp32 graph's error, relative to the largest absolute logit.
MAX_MIOU_LOSS = 0.01
# The first convolutions are the most sensitive to int8. Each count is tried until the loss is within MAX_MIOU_LOSS.
FP32_CONVOLUTION_COUNTS = (0, 2)
DEFAULT_LATENCY_SHAPE = (1, 512, 512)  # Without data, the latency is measured on a random image of this (N, H, W).


class _Candidate(NamedTuple):
    """A serialized ONNX model, and its measurements."""

    content: bytes
    session: OnnxSession
    max_difference: float
    miou: float | None


def resolve_precision(precision: str) -> str:
    """Return ``precision``, with ``auto`` resolved to ``fp32``. Raise ``UserError`` if it is not supported."""
    if precision == "auto":
        return "fp32"
    if precision not in PRECISIONS:
        raise UserError(f"--precision {precision} is invalid for export. {format_suggestion(precision, PRECISIONS)}")
    return precision


def export_model(
    model: TrainedModel,
    output_path: StoragePath,
    *,
    precision: str,
    data: StoragePathLike | None,
    classes: str | None,
    allow_accuracy_loss: bool,
) -> ExportResult:
    """Export ``model``, which is on the CPU in fp32. ``segcore.export`` documents the arguments."""
    export_data = None
    try:
        export_data = ExportData(model, data, classes)
        latency_image = export_data.read_latency_image()
        notes = export_data.notes
    except (UserError, DatasetReadError) as error:
        if data:
            raise
        _check_export_without_data(precision, allow_accuracy_loss, error)
        export_data = None
        latency_image = onnx_export.generate_random_images(model.spec.scaler, DEFAULT_LATENCY_SHAPE)[0]
        notes = [f"The file was not scored. {error}"]

    fp32_model = onnx_export.convert_to_onnx(model.segmenter)
    reference = _measure_candidate(fp32_model, "fp32", model, export_data)
    candidate = reference
    for onnx_model in _iter_reduced_precision_models(fp32_model, precision, export_data):
        latest = _measure_candidate(onnx_model, precision, model, export_data)
        if candidate is reference or _compute_miou_loss(latest, candidate) < 0:
            candidate = latest
        if _compute_miou_loss(candidate, reference) <= MAX_MIOU_LOSS:
            break

    miou_loss = _compute_miou_loss(candidate, reference)
    if miou_loss > MAX_MIOU_LOSS and not allow_accuracy_loss:
        raise UserError(
            f"--precision {precision} lowers the mIoU from {format_percent(reference.miou)} to "
            f"{format_percent(candidate.miou)}. The loss of {100 * miou_loss:.2f} points exceeds the limit of "
            f"{100 * MAX_MIOU_LOSS:g}, so {output_path} was not written. Use a higher precision, or pass "
            "--allow-accuracy-loss."
        )
    latency_ms = candidate.session.measure_latency_ms(latency_image)
    output_path.write(candidate.content)
    return {
        "file": str(output_path),
        "precision": precision,
        "size_bytes": len(candidate.content),
        "bytes": len(candidate.content),
        "largest_difference": candidate.max_difference,
        "latency_ms": latency_ms,
        "latency_image_size": list(latency_image.shape[:2]),
        "thread_count": candidate.session.thread_count,
        "miou": candidate.miou,
        "fp32_miou": reference.miou,
        "images": export_data.image_count if export_data else 0,
        "notes": notes,
    }


def _check_export_without_data(precision: str, allow_accuracy_loss: bool, error: Exception) -> None:
    if precision == "int8":
        raise UserError(f"--precision int8 needs training images for calibration. {error}") from error
    if precision == "fp16" and not allow_accuracy_loss:
        raise UserError(
            f"--precision fp16 needs val images to compare its accuracy with fp32. {error} "
            "To export without this check, pass --allow-accuracy-loss."
        ) from error


def _iter_reduced_precision_models(
    fp32_model: onnx.ModelProto, precision: str, export_data: ExportData | None
) -> Iterator[onnx.ModelProto]:
    """Yield the variants of ``fp32_model`` in ``precision``, fastest first. There are none for ``fp32``."""
    if precision == "fp16":
        yield convert_to_fp16(fp32_model)
    elif precision == "int8":
        assert export_data
        images = export_data.read_calibration_images()
        convolution_count = sum(node.op_type == "Conv" for node in fp32_model.graph.node)
        for count in FP32_CONVOLUTION_COUNTS:
            if count and count >= convolution_count:
                return
            suffix = f", with the first {count} convolutions in fp32" if count else ""
            logger.info(f"Calibrating int8 on {format_count(len(images), 'training image')}{suffix}.")
            yield quantize_to_int8(fp32_model, images, count)


def _measure_candidate(
    onnx_model: onnx.ModelProto, precision: str, model: TrainedModel, export_data: ExportData | None
) -> _Candidate:
    """Serialize ``onnx_model``, verify the result against PyTorch, and score it if there is data."""
    content = onnx_export.serialize_model(onnx_model, model.spec)
    session = OnnxSession(content)
    max_difference = onnx_export.measure_max_difference(session, model.segmenter)
    if not math.isfinite(max_difference):
        raise Failure(f"The {precision} ONNX model's logits are not finite, so no file was written.")
    if precision == "fp32" and max_difference > RELATIVE_LOGIT_TOLERANCE:
        raise Failure(
            f"The ONNX model's logits differ from PyTorch's by {max_difference:.1e} of the largest logit, which "
            f"exceeds the tolerance of {RELATIVE_LOGIT_TOLERANCE:.0e}. No file was written."
        )
    if not export_data:
        return _Candidate(content, session, max_difference, miou=None)
    logger.info(f"Scoring the {precision} model on {format_count(export_data.image_count, 'image')}.")
    return _Candidate(content, session, max_difference, export_data.compute_miou(session))


def _compute_miou_loss(candidate: _Candidate, reference: _Candidate) -> float:
    if candidate.miou is None or reference.miou is None:
        return 0
    return reference.miou - candidate.miou
