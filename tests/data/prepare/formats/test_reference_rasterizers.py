"""Property tests of run-length encoding (RLE) and rasterization against pycocotools and Pillow."""

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from segcore.data.prepare.masks.rasterization import Shape, ShapeAnnotation
from segcore.inference.polygon_export import iter_coco_annotations
from tests.fixtures.annotations import HEIGHT, WIDTH, rasterize_with_pillow, rasterize_with_pycocotools

MASK_SIZES = st.tuples(st.integers(1, 300), st.integers(1, 40))


def rasterize_shape(shape_type, data, size):
    annotation = ShapeAnnotation("", (Shape("leaf", shape_type, data),), None)
    return annotation.rasterize(size, {"": 0, "leaf": 1}).labels


@given(MASK_SIZES, st.sampled_from([0, 0.001, 0.5, 0.999, 1]), st.integers(0, 999))
def test_rle_decoding_matches_pycocotools(size, foreground_fraction, seed):
    mask = np.random.default_rng(seed).random(size) < foreground_fraction
    counts = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    np.testing.assert_array_equal(rasterize_shape("coco runs", [size, counts], size), mask)


@given(MASK_SIZES, st.integers(0, 999))
def test_rle_encoding_matches_pycocotools(size, seed):
    mask = np.uint8(np.random.default_rng(seed).random(size) < 0.6)
    _, components = cv2.connectedComponents(mask)
    for component_id, annotation in enumerate(iter_coco_annotations(mask, ["background", "leaf"]), 1):
        if annotation["iscrowd"]:
            expected = coco_mask.encode(np.asfortranarray(components == component_id, np.uint8))
            assert annotation["segmentation"] == expected | {"counts": expected["counts"].decode()}


@given(st.lists(st.floats(-30, 80), min_size=8, max_size=8))
def test_shapes_that_cross_image_border_match_reference(points):
    expected_masks = {
        "polygon": rasterize_with_pillow("polygon", points, outline=1),
        "linestrip": rasterize_with_pillow("line", points, width=10, joint="curve"),
        "coco": rasterize_with_pycocotools(points),
    }
    for shape_type, expected_mask in expected_masks.items():
        np.testing.assert_array_equal(rasterize_shape(shape_type, [np.array(points)], (HEIGHT, WIDTH)), expected_mask)
