"""Tests of the classes and colors that figures show."""

import numpy as np

from segcore.labels import ClassInfo, generate_class_color, recolor_first_class
from segcore.render.visualization import find_detail_window, select_error_class


def make_classes(*names):
    return [ClassInfo(name=name, colour=generate_class_color(index)) for index, name in enumerate(names)]


def test_error_class_has_lowest_iou():
    ground_truth = np.zeros((100, 100), np.uint8)
    ground_truth[:5] = 1
    ground_truth[70:] = 2
    prediction = np.zeros_like(ground_truth)
    prediction[75:] = 2
    prediction[50, 50] = 3
    assert select_error_class(ground_truth, prediction, make_classes("land", "road", "water", "car"), None) == 1


def test_detail_window_contains_largest_small_error():
    prediction = np.zeros((600, 800), np.uint8)
    prediction[5, 5] = 1
    prediction[590:593, 400:403] = 1
    assert prediction[find_detail_window(np.zeros_like(prediction), prediction, 200)].sum() == 9


def test_large_error_has_no_detail_window():
    prediction = np.ones((600, 800), np.uint8)
    assert find_detail_window(np.zeros_like(prediction), prediction, 200) is None


def test_first_class_is_not_dark_gray():
    assert max(recolor_first_class(make_classes("sky", "road"))[0].colour) > 200


def test_background_keeps_its_color():
    classes = make_classes("background", "road")
    assert recolor_first_class(classes) == classes
