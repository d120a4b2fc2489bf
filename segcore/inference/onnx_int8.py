"""Quantizes an ONNX graph to int8 with ONNX Runtime's tools.

Convolutions get one weight scale per channel, and activation ranges that are calibrated on images. The linear layers of
a transformer compute their activation ranges at run time instead, because those activations have large outliers.

Weights use 7 of their 8 bits (``reduce_range``). With all 8, the sums saturate on x86 CPUs without VNNI instructions,
so the accuracy that is measured on one CPU would not hold on another.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from segcore.errors import Failure, summarize_error
from segcore.runtime.environment import disable_telemetry

# These operators are quantized between convolutions, so that the activations need no conversion to fp32 and back.
VARIADIC_OPERATORS = {"Add", "Concat"}
UNARY_OPERATORS = {"Clip", "MaxPool", "Relu", "Resize"}
CHANNEL_MULTIPLE = 4  # ONNX Runtime's fastest int8 convolution requires a multiple of this many input channels.


def quantize_to_int8(
    fp32_model: onnx.ModelProto, calibration_images: Sequence[np.ndarray], fp32_convolution_count: int = 0
) -> onnx.ModelProto:
    """Return an int8 copy of ``fp32_model``. Preprocessing and the upsampling of the logits stay in fp32.

    Args:
        fp32_model: The result of ``convert_to_onnx``.
        calibration_images: Unscaled images ``[H, W, bands]``. An activation's range is the mean of its range on each.
        fp32_convolution_count: The number of leading convolutions that stay in fp32.

    Raises:
        Failure: ONNX Runtime cannot quantize the graph.
    """
    disable_telemetry()  # ONNX Runtime reads ORT_DISABLE_TELEMETRY when it is imported.
    from onnxruntime import quantization

    model = deepcopy(fp32_model)
    nodes = _select_static_nodes(model.graph, fp32_convolution_count)
    node_names = [node.name for node in nodes]
    operators = sorted({node.op_type for node in nodes})
    weight_names = {tensor.name for tensor in model.graph.initializer}
    has_linear_layers = any(node.op_type == "MatMul" and node.input[1] in weight_names for node in model.graph.node)
    _pad_input_channels(model.graph, node_names)

    with TemporaryDirectory() as directory, _suppress_root_logger():
        path = Path(directory) / "int8.onnx"
        try:
            if node_names:
                quantization.quantize_static(
                    model,
                    path,
                    _CalibrationReader(calibration_images),
                    op_types_to_quantize=operators,
                    nodes_to_quantize=node_names,
                    per_channel=True,
                    reduce_range=True,
                    activation_type=quantization.QuantType.QUInt8,
                    extra_options={"CalibMovingAverage": True},
                )
                model = onnx.load(path)
            if has_linear_layers:
                quantization.quantize_dynamic(
                    model, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
                )
                model = onnx.load(path)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise Failure(f"ONNX Runtime cannot quantize this model to int8 ({summarize_error(error)}).") from error
    return model


class _CalibrationReader:
    """Implements ONNX Runtime's ``CalibrationDataReader`` protocol."""

    def __init__(self, images: Sequence[np.ndarray]) -> None:
        self._inputs = ({"image": np.ascontiguousarray(image[None])} for image in images)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._inputs, None)


@contextmanager
def _suppress_root_logger() -> Iterator[None]:
    """Drop the quantizer's messages. It logs to the root logger, which would add a handler to it if it had none."""
    root_logger = logging.getLogger()
    handler = logging.NullHandler()
    record_filter = logging.Filter("segcore")
    root_logger.addHandler(handler)
    root_logger.addFilter(record_filter)
    try:
        yield
    finally:
        root_logger.removeFilter(record_filter)
        root_logger.removeHandler(handler)


def _select_static_nodes(graph: onnx.GraphProto, fp32_convolution_count: int) -> list[onnx.NodeProto]:
    """Return the convolutions to quantize, and the supported nodes between them whose inputs are all quantized."""
    indices = [index for index, node in enumerate(graph.node) if node.op_type == "Conv"][fp32_convolution_count:]
    if not indices:
        return []
    nodes = []
    quantized_tensors: set[str] = set()
    for node in graph.node[indices[0] : indices[-1] + 1]:
        data_inputs = node.input[:1] if node.op_type in UNARY_OPERATORS else node.input
        is_supported = node.op_type in VARIADIC_OPERATORS | UNARY_OPERATORS
        if node.op_type == "Conv" or (is_supported and quantized_tensors.issuperset(data_inputs)):
            nodes.append(node)
            quantized_tensors.update(node.output)
    return nodes


def _pad_input_channels(graph: onnx.GraphProto, node_names: Sequence[str]) -> None:
    """If the first convolution is in ``node_names``, pad its input and weights to ``CHANNEL_MULTIPLE`` channels.

    The input is padded as a 5D tensor. Otherwise, ONNX Runtime would move the padding and the normalization before it
    to the NHWC layout, where an innermost dimension of 3 makes them slow.
    """
    weights = {tensor.name: tensor for tensor in graph.initializer}
    index, node = next(((index, node) for index, node in enumerate(graph.node) if node.op_type == "Conv"), (0, None))
    if node is None or node.name not in node_names or node.input[1] not in weights:
        return
    weight = weights[node.input[1]]
    padding = -weight.dims[1] % CHANNEL_MULTIPLE
    is_grouped = any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute)
    is_shared = sum(weight.name in other_node.input for other_node in graph.node) > 1
    if not padding or is_grouped or is_shared or len(weight.dims) != 4:
        return

    padded_weight = np.pad(numpy_helper.to_array(weight), [(0, 0), (0, padding), (0, 0), (0, 0)])
    weight.CopyFrom(numpy_helper.from_array(padded_weight, weight.name))
    steps = [
        ("Reshape", [0, 0, 0, 0, 1]),  # A 0 keeps the size of that dimension.
        ("Pad", [0, 0, 0, 0, 0, 0, padding, 0, 0, 0]),
        ("Reshape", [0, 0, 0, 0]),
    ]
    tensor_name = node.input[0]
    for offset, (operator, argument) in enumerate(steps):
        name = f"pad_input_channels_{offset}"
        graph.initializer.append(numpy_helper.from_array(np.array(argument, np.int64), f"{name}_argument"))
        graph.node.insert(index + offset, helper.make_node(operator, [tensor_name, f"{name}_argument"], [name], name))
        tensor_name = name
    graph.node[index + len(steps)].input[0] = tensor_name
    del graph.value_info[:]  # It has the weight's previous shape.
