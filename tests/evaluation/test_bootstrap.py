"""Tests of the bootstrap confidence intervals."""

import numpy as np
import pytest

from segcore.evaluation import bootstrap
from segcore.metrics import compute_iou

CLASS_COUNT = 3
SIMULATION_COUNT = 400


def simulate_overlaps(rng, group_count, group_size):
    """Return the overlaps of two models. The images of a group share their difficulty and the first model's margin."""
    unions = rng.lognormal(7, 0.6, (group_count * group_size, CLASS_COUNT))
    baseline_logits = rng.normal(0.8, 0.5, (group_count, CLASS_COUNT)).repeat(group_size, axis=0)
    margins = rng.normal(0.2, 0.5, (group_count, CLASS_COUNT)).repeat(group_size, axis=0)
    return [
        np.stack([unions / (1 + np.exp(-iou_logits)), unions], axis=1)
        for iou_logits in (baseline_logits + margins, baseline_logits)
    ]


@pytest.mark.parametrize(("group_count", "group_size"), [(12, 1), (60, 1), (15, 6)])
def test_paired_interval_has_95_percent_coverage(group_count, group_size, monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 600)
    rng = np.random.default_rng(0)
    first_population, second_population = simulate_overlaps(rng, 100_000, group_size)
    true_difference = compute_iou(first_population.sum(axis=0))[0] - compute_iou(second_population.sum(axis=0))[0]
    groups = [str(index // group_size) for index in range(group_count * group_size)]

    covered_count = 0
    for _ in range(SIMULATION_COUNT):
        overlaps = simulate_overlaps(rng, group_count, group_size)
        lower, upper = bootstrap.Bootstrap(overlaps, groups).estimate_differences(0, 1)[0].interval
        covered_count += lower <= true_difference <= upper
    assert 0.92 <= covered_count / SIMULATION_COUNT <= 0.98


def test_nanquantiles_equal_those_of_numpy():
    samples = np.random.default_rng(0).random((50, 6))
    samples[samples < 0.3] = np.nan
    expected = np.nanquantile(samples, [0, 0.025, 0.975, 1], axis=0).T
    np.testing.assert_allclose(bootstrap._compute_nanquantiles(samples, [0, 0.025, 0.975, 1]), expected)
