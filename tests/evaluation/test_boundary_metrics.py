"""Tests that compare the boundary metrics with reference implementations in SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist

from segcore.evaluation.boundary_metrics import compute_hausdorff_95, count_boundary_overlap
from tests.fixtures.samples import make_block_mask

IMAGE_SIZE = (64, 96)
BOUNDARY_WIDTH = 2  # This is 2% of the diagonal of IMAGE_SIZE.


def extract_boundary(mask):
    return mask & ~ndimage.binary_erosion(mask, np.ones((3, 3)), iterations=BOUNDARY_WIDTH)


def find_contour_points(mask):
    return np.argwhere(mask & ~ndimage.binary_erosion(mask))


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(0, 9))
def test_boundary_overlap_matches_definition(seed, shift):
    ground_truth = make_block_mask(seed, IMAGE_SIZE)
    prediction = np.roll(ground_truth, shift, axis=1)
    intersections, unions = count_boundary_overlap(ground_truth, prediction, 4)
    for label in range(3):
        true_boundary = extract_boundary(ground_truth == label)
        predicted_boundary = extract_boundary(prediction == label)
        assert intersections[label] == (true_boundary & predicted_boundary).sum()
        assert unions[label] == (true_boundary | predicted_boundary).sum()


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(0, 9))
def test_hausdorff_95_matches_definition(seed, shift):
    ground_truth = make_block_mask(seed, IMAGE_SIZE)
    prediction = np.roll(ground_truth, shift, axis=1)
    hd95 = compute_hausdorff_95(ground_truth, prediction, 3)
    for label in range(3):
        distances = cdist(find_contour_points(ground_truth == label), find_contour_points(prediction == label))
        expected = max(np.percentile(distances.min(axis=axis), 95) for axis in (0, 1))
        assert hd95[label] == pytest.approx(expected)


def test_hausdorff_95_of_absent_class_is_nan():
    labels = make_block_mask(0, classes=3)
    assert np.isnan(compute_hausdorff_95(labels, labels, 4)[3])
