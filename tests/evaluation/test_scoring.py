"""Tests of the confusion matrix."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.classification import multiclass_confusion_matrix

from segcore.evaluation.scoring import compute_confusion_matrix


@given(st.integers(0, 999), st.sampled_from([2, 19, 255]))
def test_confusion_matrix_matches_numpy_and_torchmetrics(seed, class_count):
    rng = np.random.default_rng(seed)
    ground_truth, prediction = rng.integers(0, class_count, (2, 300))
    ground_truth[rng.random(300) < 0.3] = 255
    is_labeled = ground_truth != 255
    expected = np.zeros((class_count, class_count), int)
    np.add.at(expected, (ground_truth[is_labeled], prediction[is_labeled]), 1)

    prediction = torch.tensor(prediction)
    ground_truth = torch.tensor(ground_truth)
    actual = compute_confusion_matrix(prediction.byte(), ground_truth.byte(), class_count)
    np.testing.assert_array_equal(actual, expected)
    reference = multiclass_confusion_matrix(prediction, ground_truth, class_count, ignore_index=255)
    np.testing.assert_array_equal(actual, reference)
