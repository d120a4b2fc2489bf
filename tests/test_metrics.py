"""Tests of the pixel metrics."""

import pytest

from segcore.metrics import compute_metrics

# Class c occurs in neither the labels nor the predictions.
CONFUSION_MATRIX = [[2, 1, 0], [0, 1, 0], [0, 0, 0]]


@pytest.fixture
def metrics():
    return compute_metrics(["a", "b", "c"], CONFUSION_MATRIX)


def test_absent_class_has_no_iou(metrics):
    assert metrics["per_class_iou"] == {"a": pytest.approx(2 / 3), "b": 0.5, "c": None}


def test_absent_class_is_excluded_from_means(metrics):
    assert metrics["miou"] == pytest.approx(7 / 12)
    assert metrics["mean_accuracy"] == pytest.approx(5 / 6)


def test_accuracy_precision_and_f1_match_definitions(metrics):
    assert metrics["pixel_accuracy"] == 0.75
    assert metrics["per_class_precision"]["b"] == 0.5
    assert metrics["per_class_f1"]["a"] == 0.8
