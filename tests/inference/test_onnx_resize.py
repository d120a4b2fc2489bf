"""Tests of the ONNX translation of antialiased resizing."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from segcore.inference.onnx_export import OPSET_VERSION
from segcore.inference.onnx_resize import build_resize_translations

SIZES = st.tuples(st.integers(2, 90), st.integers(2, 90))


class ResizeVariants(nn.Module):
    """Resizes ``images`` in every supported way. The shape of ``target`` is the dynamic output size."""

    def forward(self, images, target):
        variants = [
            {"size": target.shape, "mode": "bilinear"},
            {"size": target.shape, "mode": "bicubic"},
            {"size": (5, 7), "mode": "bilinear", "align_corners": True},
            {"scale_factor": 0.7, "mode": "bilinear"},
        ]
        return [F.interpolate(images, antialias=True, **variant) for variant in variants]


@pytest.fixture(scope="module")
def onnx_model():
    return torch.onnx.export(
        ResizeVariants().eval(),
        (torch.zeros(2, 3, 20, 30), torch.zeros(11, 13)),
        dynamic_shapes=({2: "H", 3: "W"}, {0: "h", 1: "w"}),
        opset_version=OPSET_VERSION,
        custom_translation_table=build_resize_translations(),
        verbose=False,
    ).model_proto


@pytest.fixture(scope="module")
def session(onnx_model):
    return onnxruntime.InferenceSession(onnx_model.SerializeToString())


def test_graph_has_no_resize_node(onnx_model):
    assert "Resize" not in {node.op_type for node in onnx_model.graph.node}


@given(input_size=SIZES, output_size=SIZES)
def test_graph_matches_pytorch_at_any_size(session, input_size, output_size):
    images = np.random.default_rng(0).random((2, 3, *input_size), np.float32)
    target = np.zeros(output_size, np.float32)
    actual_outputs = session.run(None, {"images": images, "target": target})
    expected_outputs = ResizeVariants()(torch.from_numpy(images), torch.from_numpy(target))
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), atol=1e-4)
