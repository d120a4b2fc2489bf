"""Converts an ONNX graph to mixed fp16 precision, with rules like those of ``torch.autocast``.

Converting every operator would break the graph: fp16 cannot represent pixel coordinates above 2,048, or the largest
values of 16-bit images. Preprocessing, normalization layers and the graph's inputs and outputs therefore stay in fp32.
"""

from copy import deepcopy

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

# These operators always run in fp16.
MATRIX_OPERATORS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# These operators run in fp16 if all their data inputs, other than weights, are already in fp16.
VARIADIC_OPERATORS = {"Add", "Clip", "Concat", "Mul"}
# The same holds for these, of which only the first input is data.
UNARY_OPERATORS = {
    "LeakyRelu",
    "MaxPool",
    "Relu",
    "Reshape",
    "Resize",
    "Slice",
    "Softmax",
    "Split",
    "Squeeze",
    "Transpose",
}


def convert_to_fp16(fp32_model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of ``fp32_model`` whose convolutions and matrix products, and their weights, are in fp16."""
    model = deepcopy(fp32_model)
    _Fp16Converter(model.graph).convert_graph()
    remove_unused_nodes(model)  # This removes the fp32 weights and the casts to fp32 that no node reads.
    return model


class _Fp16Converter:
    """Rewrites a graph in place. A tensor's original name always refers to its fp32 version."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._nodes: list[onnx.NodeProto] = []
        self._fp16_names: dict[str, str] = {}
        self._fp16_outputs: set[str] = set()

    def convert_graph(self) -> None:
        for node in self._graph.node:
            self._convert_node(deepcopy(node))
        del self._graph.node[:]
        self._graph.node.extend(self._nodes)
        del self._graph.value_info[:]

    def _convert_node(self, node: onnx.NodeProto) -> None:
        data_inputs = node.input[:1] if node.op_type in UNARY_OPERATORS else node.input[:]
        if not self._should_convert(node, data_inputs):
            self._nodes.append(node)
            return
        for index, name in enumerate(data_inputs):
            if name:  # An omitted optional input has an empty name.
                node.input[index] = self._ensure_fp16_tensor(name)
        self._nodes.append(node)
        data_outputs = node.output[:] if node.op_type == "Split" else node.output[:1]
        for index, name in enumerate(data_outputs):
            node.output[index] = self._register_fp16_name(name)
            self._fp16_outputs.add(name)
            self._nodes.append(helper.make_node("Cast", [node.output[index]], [name], to=TensorProto.FLOAT))

    def _should_convert(self, node: onnx.NodeProto, data_inputs: list[str]) -> bool:
        if node.op_type in MATRIX_OPERATORS:
            return True
        activations = {name for name in data_inputs if name and name not in self._weights}
        is_supported = node.op_type in VARIADIC_OPERATORS | UNARY_OPERATORS
        return is_supported and bool(activations) and activations <= self._fp16_outputs

    def _ensure_fp16_tensor(self, name: str) -> str:
        """Return the name of the fp16 version of the tensor ``name``, and add it to the graph if it is missing."""
        if name in self._fp16_names:
            return self._fp16_names[name]
        fp16_name = self._register_fp16_name(name)
        if name in self._weights:
            limits = np.finfo(np.float16)
            values = numpy_helper.to_array(self._weights[name]).clip(limits.min, limits.max)
            self._graph.initializer.append(numpy_helper.from_array(np.asarray(values, np.float16), fp16_name))
        else:
            self._nodes.append(helper.make_node("Cast", [name], [fp16_name], to=TensorProto.FLOAT16))
        return fp16_name

    def _register_fp16_name(self, name: str) -> str:
        self._fp16_names[name] = f"{name}_fp16"
        return self._fp16_names[name]
