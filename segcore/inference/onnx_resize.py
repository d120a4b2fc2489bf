"""Translates PyTorch's antialiased resizing to ONNX without ``Resize(antialias=1)``, which not every runtime supports.

Each output row is a weighted sum of the few input rows that the filter covers. The graph computes their indices and
weights from the input's shape, so it accepts any size, and its cost is linear in the number of pixels. The translation
applies to every caller of ``F.interpolate(..., antialias=True)``, including timm's position embeddings.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from onnx import TensorProto
from onnxscript import opset18

op: Any = opset18  # Its operators return symbolic values while the exporter traces a translation.


class _Filter(NamedTuple):
    """An interpolation filter. ``compute_weights`` maps distances in pixels to weights, which are 0 from ``radius``."""

    radius: float
    compute_weights: Callable[[Any], Any]


def build_resize_translations() -> dict[Any, Callable[..., Any]]:
    """Return the ``custom_translation_table`` of ``torch.onnx.export`` for the antialiased resize operators."""
    return {
        torch.ops.aten._upsample_bilinear2d_aa.default: _create_translation(_Filter(1.0, _compute_linear_weights)),
        torch.ops.aten._upsample_bicubic2d_aa.default: _create_translation(_Filter(2.0, _compute_cubic_weights)),
    }


def _create_translation(resize_filter: _Filter) -> Callable[..., Any]:
    def resize_images(
        images: Any,
        output_size: Sequence[Any],
        align_corners: bool,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Any:
        resize_rows = partial(_resize_rows, resize_filter=resize_filter, align_corners=align_corners)
        height, width = output_size
        # Gather copies whole rows much faster than single elements, so the width is resized in transposed form.
        images = op.Transpose(resize_rows(images, height, scales_h), perm=[0, 1, 3, 2])
        return op.Transpose(resize_rows(images, width, scales_w), perm=[0, 1, 3, 2])

    return resize_images


def _resize_rows(
    images: Any, row_count: Any, scale_factor: float | None, resize_filter: _Filter, align_corners: bool
) -> Any:
    """Resize axis 2 of ``images`` ``[N, C, H, W]`` to ``row_count``, which is an ``int`` or a symbolic value."""
    input_size = _convert_to_float(op.Shape(images, start=2, end=3))
    output_size = _convert_to_float(row_count)
    if align_corners:
        stride = op.Div(op.Sub(input_size, 1.0), op.Max(op.Sub(output_size, 1.0), 1.0))
    elif scale_factor:
        stride = _convert_to_float(1 / scale_factor)
    else:
        stride = op.Div(input_size, output_size)
    filter_scale = op.Max(stride, 1.0)  # Downscaling widens the filter, which is what prevents aliasing.
    support = op.Mul(filter_scale, resize_filter.radius)

    # From here on, the shape is [output rows, filter taps].
    centers = op.Unsqueeze(op.Mul(op.Add(_create_range(output_size), 0.5), stride), [1])
    first_rows = op.Floor(op.Add(op.Sub(centers, support), 0.5))
    rows = op.Add(first_rows, _create_range(op.Ceil(op.Mul(support, 2.0))))
    distances = op.Abs(op.Div(op.Add(op.Sub(rows, centers), 0.5), filter_scale))
    clamped_rows = op.Min(op.Max(rows, 0.0), op.Sub(input_size, 1.0))
    weights = op.Where(op.Equal(rows, clamped_rows), resize_filter.compute_weights(distances), 0.0)
    weights = op.Div(weights, op.ReduceSum(weights, [1]))

    taps = op.Gather(images, op.Cast(clamped_rows, to=TensorProto.INT64), axis=2)
    return op.ReduceSum(op.Mul(taps, op.Unsqueeze(weights, [2])), [3], keepdims=0)


def _convert_to_float(value: Any) -> Any:
    """Return a Python number, or a symbolic value with one element, as a symbolic ``float32`` scalar."""
    if isinstance(value, int | float):
        return op.Constant(value_float=float(value))
    return op.Cast(op.Squeeze(value), to=TensorProto.FLOAT)


def _create_range(count: Any) -> Any:
    # Some runtimes accept only integer bounds.
    return op.Cast(op.Range(0, op.Cast(count, to=TensorProto.INT64), 1), to=TensorProto.FLOAT)


def _compute_linear_weights(distances: Any) -> Any:
    return op.Relu(op.Sub(1.0, distances))


def _compute_cubic_weights(distances: Any) -> Any:
    """Evaluate Keys's cubic convolution kernel with a = -0.5, as PyTorch does when it antialiases."""
    near_weights = _evaluate_polynomial((1.5, -2.5, 0.0, 1.0), distances)
    far_weights = _evaluate_polynomial((-0.5, 2.5, -4.0, 2.0), op.Min(distances, 2.0))
    return op.Where(op.Less(distances, 1.0), near_weights, far_weights)


def _evaluate_polynomial(coefficients: Sequence[float], x: Any) -> Any:
    """Evaluate a polynomial whose ``coefficients`` start with the highest degree."""
    result = coefficients[0]
    for coefficient in coefficients[1:]:
        result = op.Add(op.Mul(x, result), coefficient)
    return result
