import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from segcore.sweeps import statistics

SCORES = st.integers(0, 30).map(lambda numerator: numerator / 30)
NON_CONSTANT_SAMPLES = st.lists(SCORES, min_size=3, max_size=15).filter(lambda values: len(set(values)) > 1)


@given(NON_CONSTANT_SAMPLES)
def test_summary_statistics_match_scipy(values):
    summary = statistics.compute_summary_statistics(values)
    assert summary["ci"] == pytest.approx(stats.t.interval(0.95, len(values) - 1, np.mean(values), stats.sem(values)))
    assert summary["shapiro_p"] == stats.shapiro(values).pvalue


@given(NON_CONSTANT_SAMPLES, NON_CONSTANT_SAMPLES)
def test_sample_comparison_matches_scipy(a, b):
    result = statistics.compare_samples(a, b)
    assert result["mann_whitney_p"] == stats.mannwhitneyu(a, b).pvalue
    assert result["cliffs_delta"] == pytest.approx(np.sign(np.subtract.outer(a, b)).mean())
    assert np.mean(result["ci"]) == pytest.approx(result["difference"])


def test_holm_correction_preserves_order():
    assert statistics.apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_min_p_value_for_three_seeds():
    assert statistics.compute_min_p_value(3, 3) == pytest.approx(0.1)


@pytest.mark.parametrize(("comparison_count", "expected_seed_count"), [(1, 4), (4, 5), (7, 6)])
def test_required_seed_count_grows_with_comparisons(comparison_count, expected_seed_count):
    assert statistics.compute_required_seed_count(comparison_count) == expected_seed_count
