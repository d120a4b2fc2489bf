"""Tests of ``evaluate`` and ``compare`` with ``threshold``, ``min_area`` and ``max_false_alarm_rate``."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import segcore
from segcore import UserError
from segcore.evaluation.operating_point import ImageAlarms, compute_detection_curve, measure_largest_areas
from segcore.inference.thresholding import LabelDecoder
from tests.fixtures.samples import FAST_SETTINGS, make_image_from_mask, save_image

SEEDS = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """A dataset in whose val and test splits a third of the images have a defect, and a third a small distractor."""
    root = tmp_path_factory.mktemp("parts")
    rng = np.random.default_rng(0)
    for split in ("train", "val", "test"):
        for index in range(12):
            has_defect = split == "train" or index % 3 == 0
            side = 10 if has_defect else 4 * (index % 3 == 1)
            top, left = rng.integers(0, 22, 2)
            mask = np.zeros((32, 32), np.uint8)
            mask[top : top + side, left : left + side] = 1
            save_image(root / split / f"images/{index}.png", make_image_from_mask(mask, rng.integers(2**32)))
            save_image(root / split / f"masks/{index}.png", mask * np.uint8(255 * has_defect))
    return root


@pytest.fixture(scope="module")
def parts_run(parts, tmp_path_factory):
    return segcore.train(data=parts, storage=tmp_path_factory.mktemp("runs"), steps=60, lr=2e-2, **FAST_SETTINGS)["run"]


@pytest.fixture(scope="module")
def result(parts_run, tmp_path_factory):
    return segcore.evaluate(parts_run, max_false_alarm_rate=0, out=tmp_path_factory.mktemp("out"))


@given(SEEDS, st.integers(0, 12), st.sampled_from([2, 3]))
def test_largest_area_predicts_alarm_of_decoder(seed, min_area, class_count):
    rng = np.random.default_rng(seed)
    probabilities = torch.from_numpy(rng.normal(0, 2, (class_count, 8, 8))).softmax(dim=0)
    is_labeled = rng.random((8, 8)) < 0.5
    positive_class = 1 if class_count == 2 else None
    thresholds = [0.3, 0.7, 0.9, 0.99]
    areas = measure_largest_areas(probabilities, is_labeled, LabelDecoder(positive_class, None, 0, 0), thresholds)
    for threshold, area in zip(thresholds, areas, strict=True):
        decoder = LabelDecoder(positive_class, threshold, min_area, 0)
        labels = decoder.postprocess(decoder(probabilities).numpy())
        assert (area >= max(min_area, 1)) == np.isin(labels[is_labeled], [1, 2]).any()


@given(SEEDS)
def test_curve_dominates_every_grid_point(seed):
    areas = np.random.default_rng(seed).integers(0, 10, (12, 3))
    is_positive = np.arange(12) < 5
    curve = compute_detection_curve(ImageAlarms(is_positive, ~is_positive, areas), [0.3, 0.5, 0.7], [0, 3, 6])
    for has_alarm in (column >= min_area for column in areas.T for min_area in (1, 3, 6)):
        rates = [point["detection_rate"] for point in curve if point["false_alarm_rate"] <= has_alarm[5:].mean()]
        assert rates[-1] >= has_alarm[:5].mean()


def test_operating_point_removes_false_alarms(parts_run, result):
    assert segcore.evaluate(parts_run)["image_detection"]["foreground"]["false_alarm_rate"] > 0
    assert result["operating_point"]["val"]["false_alarm_rate"] == 0
    assert result["operating_point"]["val"]["detection_rate"] == 1


def test_scores_use_operating_point(result):
    assert result["image_detection"]["foreground"] == result["operating_point"]["val"]


def test_test_rates_equal_evaluation_at_operating_point(parts_run, result):
    point = result["operating_point"]
    scores = segcore.evaluate(parts_run, split="test", threshold=point["threshold"], min_area=point["min_area"])
    assert point["test"] == scores["image_detection"]["foreground"]


def test_predict_options_reproduce_scores(parts, parts_run, result, run_cli):
    options = result["operating_point"]["predict_options"].split()
    exit_code, output = run_cli("predict", parts_run, parts / "val/images", "--out", "out", *options)
    assert exit_code == 0, output
    masks = [np.array(Image.open(f"out/{index}.png")) for index in range(12)]
    assert np.count_nonzero(masks) == np.sum(result["confusion_matrix"], axis=0)[1]


def test_page_has_curve_and_starts_with_detection(result):
    page = Path(result["page"]).read_text()
    assert Path(result["pictures"], "detection_curve.png").exists()
    assert page.index("Detection by image") < page.index("Pixel scores by class")


def test_page_shows_detail_of_small_error_in_large_image(parts_run):
    mask = np.zeros((256, 440), np.uint8)
    mask[100:106, 400:406] = 1
    save_image(Path("large/images/0.png"), make_image_from_mask(mask))
    save_image(Path("large/masks/0.png"), mask * np.uint8(255))
    page_path = segcore.evaluate(parts_run, data="large", min_area=1000, out="out")["page"]
    assert "detail from x=240" in Path(page_path).read_text()


def test_command_starts_with_detection_and_prints_options(parts_run, run_cli):
    _, output = run_cli("evaluate", parts_run, "--max-false-alarm-rate", 0.1, "--threshold", 0.4)
    assert output.startswith("foreground: detected in 4 of 4 images, with false alarms in 0 of 8")
    assert re.search(r"--threshold 0.4 --min-area \d+", output)
    assert "scores on val are optimistic" in output


def test_compare_applies_operating_point(parts_run, result):
    point = result["operating_point"]
    comparison = segcore.compare([parts_run, parts_run], threshold=point["threshold"], min_area=point["min_area"])
    assert comparison["runs"][1]["image_detection"] == result["image_detection"]
    assert comparison["comparisons"][0]["detection_verdict"].startswith("No significant difference")


def test_compare_states_higher_detection_rate_before_miou(parts, parts_run, run_cli):
    untrained_run = segcore.train(data=parts, steps=1, lr=1e-6, **FAST_SETTINGS)["run"]
    _, output = run_cli("compare", untrained_run, parts_run, "--threshold", 0.9)
    output = " ".join(output.split())
    verdict = f"the detection rate of {parts_run} is 100.0 points higher than that of {untrained_run}"
    assert output.index(verdict) < output.index("mIoU points")
    assert "a probability threshold of 0.9" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_false_alarm_rate": 2}, "max_false_alarm_rate=2 is out of range"),
        ({"max_false_alarm_rate": float("nan")}, "max_false_alarm_rate=nan is out of range"),
        ({"max_false_alarm_rate": 0, "threshold": 0.4, "min_area": 0}, "cannot be met"),
        ({"threshold": 1}, "threshold=1 is out of range"),
        ({"min_area": -1}, "min_area=-1 is invalid"),
    ],
)
def test_invalid_argument_is_rejected(parts_run, arguments, message):
    with pytest.raises(UserError, match=message):
        segcore.evaluate(parts_run, **arguments)


def test_data_without_negative_images_is_rejected(parts, parts_run):
    with pytest.raises(UserError, match="and 0 without"):
        segcore.evaluate(parts_run, data=parts / "train", max_false_alarm_rate=0.1)


def test_model_without_background_is_rejected(trained):
    with pytest.raises(UserError, match="3 classes and no background"):
        segcore.evaluate(trained["run"], max_false_alarm_rate=0.1)


def test_unassigned_pixels_count_as_false_negatives(trained):
    scores = segcore.evaluate(trained["run"], threshold=0.9, min_area=20)
    labeled_count = np.sum(trained["confusion_matrix"])
    assert 0 < scores["unassigned_pixels"] == labeled_count - np.sum(scores["confusion_matrix"])
    assert scores["pixel_accuracy"] == pytest.approx(np.trace(scores["confusion_matrix"]) / labeled_count)
