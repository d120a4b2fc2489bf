"""Tests of the object scores and image detection rates, against an implementation with SciPy and sets of pixels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

from segcore.evaluation import bootstrap
from segcore.evaluation.object_matching import count_objects
from segcore.evaluation.object_metrics import compare_objects, summarize_objects

CLASS_INDICES = {"scratch": 1, "dent": 2}
SEEDS = st.integers(0, 2**32 - 1)


def make_image_pairs(seed):
    """Return pairs of label maps with overlapping rectangles, and sometimes noise, ignored pixels or no objects."""
    rng = np.random.default_rng(seed)
    pairs = []
    for _ in range(rng.integers(1, 7)):
        ground_truth, prediction = np.zeros((2, 24, 32), np.uint8)
        for _ in range(rng.integers(0, 6)):
            label = rng.choice([1, 1, 2, 255])
            box = rng.integers((0, 0, 1, 1), (22, 30, 16, 16))
            for labels, (top, left, height, width) in ((ground_truth, box), (prediction, box + rng.integers(0, 3, 4))):
                if rng.random() < 0.8:
                    labels[top : top + height, left : left + width] = label
        for labels in (ground_truth, prediction):
            labels[rng.random(labels.shape) < rng.choice([0, 0, 0, 0.2])] = 1
        pairs.append((ground_truth, prediction))
    return pairs


def list_pixel_sets(mask):
    components, count = ndimage.label(mask, np.ones((3, 3)))
    return [frozenset(np.flatnonzero(components == index).tolist()) for index in range(1, count + 1)]


def match_pixel_sets(true_objects, predicted_objects):
    """Return the true objects that are matched, by repeatedly taking the remaining pair with the highest IoU."""
    pairs = [(a, b) for a in true_objects for b in predicted_objects if 4 * len(a & b) >= len(a | b)]
    matches = []
    while pairs:
        first, second = max(pairs, key=lambda p: (len(p[0] & p[1]) / len(p[0] | p[1]), -min(p[0] & p[1])))
        matches.append(first)
        pairs = [(a, b) for a, b in pairs if a != first and b != second]
    return matches


def compute_mean(values):
    return pytest.approx(np.mean(values)) if values else None


def compute_reference_scores(pairs, label):
    true_objects = []  # Each entry is an area, and whether the object is matched.
    predicted_count = 0
    alarms = {True: [], False: []}
    for ground_truth, prediction in pairs:
        true_sets = list_pixel_sets(ground_truth == label)
        predicted_sets = list_pixel_sets((prediction == label) & (ground_truth != 255))
        matches = match_pixel_sets(true_sets, predicted_sets)
        true_objects += [(len(pixels), pixels in matches) for pixels in true_sets]
        predicted_count += len(predicted_sets)
        alarms[bool(true_sets)].append(bool(predicted_sets))
    match_count = sum(is_matched for _, is_matched in true_objects)
    object_count = len(true_objects) + predicted_count
    return {
        "precision": pytest.approx(match_count / max(predicted_count, 1)) if object_count else None,
        "recall": compute_mean([is_matched for _, is_matched in true_objects]),
        "f1": pytest.approx(2 * match_count / object_count) if object_count else None,
        "recall_by_size": [
            compute_mean([is_matched for area, is_matched in true_objects if len(str(area)) == digit_count])
            for digit_count in range(1, 6)
        ],
        "detection_rate": compute_mean(alarms[True]),
        "false_alarm_rate": compute_mean(alarms[False]),
    }


def count_all_objects(pairs):
    return [count_objects(*pair, list(CLASS_INDICES.values())) for pair in pairs]


def summarize_pairs(pairs, groups=None):
    return summarize_objects(count_all_objects(pairs), groups or [None] * len(pairs), list(CLASS_INDICES))


def get_class_scores(summary, class_name="scratch"):
    return summary["objects"][class_name] | summary["image_detection"][class_name]


def make_pair(has_object, has_prediction):
    ground_truth, prediction = np.zeros((2, 4, 4), np.uint8)
    ground_truth[0, 0] = has_object
    prediction[0, 0] = has_prediction
    return ground_truth, prediction


@given(SEEDS)
def test_scores_equal_reference_implementation(seed):
    pairs = make_image_pairs(seed)
    summary = summarize_pairs(pairs)
    for class_name, label in CLASS_INDICES.items():
        scores = get_class_scores(summary, class_name)
        scores["recall_by_size"] = [size_bin["recall"] for size_bin in scores["recall_by_size"]]
        expected = compute_reference_scores(pairs, label)
        assert {key: scores[key] for key in expected} == expected


@given(SEEDS)
def test_intervals_contain_score_and_scipy_wilson_interval(seed):
    scores = get_class_scores(summarize_pairs(make_image_pairs(seed)))
    trial_counts = {
        "precision": scores["predicted_objects"],
        "recall": scores["true_objects"],
        "detection_rate": scores["positive_images"],
        "false_alarm_rate": scores["negative_images"],
    }
    for key, count in trial_counts.items():
        if count:
            expected = stats.binomtest(round(scores[key] * count), count).proportion_ci(method="wilson")
            lower, upper = scores[f"{key}_interval"]
            assert 0 <= lower <= expected.low + 1e-9
            assert expected.high - 1e-9 <= upper <= 1
    if scores["f1"] is not None:
        assert scores["f1_interval"][0] <= scores["f1"] <= scores["f1_interval"][1]


def test_interval_covers_proportion_of_correlated_objects(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 600)
    rng = np.random.default_rng(0)
    trial_counts = rng.integers(1, 30, (40, 400))
    success_counts = rng.binomial(trial_counts, rng.beta(2, 1, trial_counts.shape))
    estimates = bootstrap.estimate_proportions(np.stack([success_counts, trial_counts], axis=1), [None] * 40)
    assert 0.92 <= np.mean([lower <= 2 / 3 <= upper for _, (lower, upper) in estimates]) <= 0.98


def test_zero_false_alarms_have_positive_upper_bound():
    scores = get_class_scores(summarize_pairs([make_pair(False, False)] * 50))
    assert scores["false_alarm_rate_interval"] == pytest.approx([0, 0.0713], abs=1e-4)


def test_groups_widen_interval():
    pairs = [make_pair(True, index < 20) for index in range(40)]
    image_interval = get_class_scores(summarize_pairs(pairs))["detection_rate_interval"]
    group_scores = get_class_scores(summarize_pairs(pairs, [str(index // 10) for index in range(40)]))
    assert np.ptp(group_scores["detection_rate_interval"]) > np.ptp(image_interval)


def test_fully_ignored_image_is_not_negative():
    pair = (np.full((4, 4), 255, np.uint8), np.ones((4, 4), np.uint8))
    assert get_class_scores(summarize_pairs([pair]))["negative_images"] == 0


def test_comparison_equals_difference_of_scores():
    first_pairs = [make_pair(index < 6, index % 4 > 0) for index in range(12)]
    second_pairs = [make_pair(index < 6, index % 3 == 0) for index in range(12)]
    counts = (count_all_objects(first_pairs), count_all_objects(second_pairs))
    differences = get_class_scores(compare_objects(*counts, [None] * 12, list(CLASS_INDICES)))
    first_scores = get_class_scores(summarize_pairs(first_pairs))
    second_scores = get_class_scores(summarize_pairs(second_pairs))
    expected = {key: first_scores[key] - second_scores[key] for key in differences}
    assert {key: value["difference"] for key, value in differences.items()} == pytest.approx(expected)
