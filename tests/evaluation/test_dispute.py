"""Tests of which pixels count toward the dispute score."""

import numpy as np
import pytest

from segcore.evaluation.dispute import compute_dispute_cutoff, find_disagreement_mask
from segcore.metrics import compute_metrics


@pytest.fixture
def labels():
    """A square of class 1 and a one-pixel vertical line of class 2."""
    labels = np.zeros((30, 30), np.uint8)
    labels[5:20, 5:20] = 1
    labels[:, 26] = 2
    return labels


def test_small_shift_is_tolerated(labels):
    assert not find_disagreement_mask(labels, np.roll(labels, 2, axis=1)).any()


def test_large_shift_is_disputed(labels):
    assert find_disagreement_mask(labels, np.roll(labels, 8, axis=0)).any()


def test_unlabeled_objects_are_disputed(labels):
    np.testing.assert_array_equal(find_disagreement_mask(np.zeros_like(labels), labels), labels > 0)


def test_thin_object_of_wrong_class_is_disputed(labels):
    prediction = np.where(labels == 2, np.uint8(1), labels)
    np.testing.assert_array_equal(find_disagreement_mask(labels, prediction), labels == 2)


def test_ignored_pixels_are_not_disputed(labels):
    assert not find_disagreement_mask(np.full_like(labels, 255), labels).any()


@pytest.mark.parametrize(("dispute_scores", "expected"), [([0, 0, 0.5], 0.1), ([0.1, 0.1, 0.5], 0.3)])
def test_cutoff_rises_with_median_score(dispute_scores, expected):
    metrics = compute_metrics(["background", "defect"], [[90, 1], [1, 8]])
    assert compute_dispute_cutoff(dispute_scores, metrics) == pytest.approx(expected)


def test_inaccurate_model_has_no_cutoff():
    metrics = compute_metrics(["background", "defect"], [[90, 1], [6, 3]])
    assert compute_dispute_cutoff([0, 0, 0.5], metrics) is None
