"""Summary statistics and hypothesis tests. One observation is one seed, or one fold under cross-validation."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from segcore.sweeps.report_schema import HypothesisTestResult, SummaryStatistics

ALPHA = 0.05  # The significance level.
MIN_STANDARD_ERROR = 1e-12  # This avoids a division by zero when all folds have the same difference.


def _compute_standard_error(values: Sequence[float], fold_count: int | None) -> float:
    """Return the standard error of the mean.

    Folds share most of their training images and are not independent. If ``fold_count`` is set, the variance is
    corrected for that as in Nadeau and Bengio (2003).
    """
    overlap_correction = 1 / (fold_count - 1) if fold_count else 0
    return float(np.std(values, ddof=1)) * math.sqrt(1 / len(values) + overlap_correction)


def _compute_t_interval(mean: float, standard_error: float, degrees_of_freedom: int) -> list[float]:
    half_width = float(stats.t.ppf(1 - ALPHA / 2, degrees_of_freedom)) * standard_error
    return [mean - half_width, mean + half_width]


def _clamp_difference_interval(interval: Sequence[float]) -> list[float]:
    """Limit an interval to the possible differences between two fractions. With few observations it can exceed them."""
    return np.clip(interval, -1, 1).tolist()


def compute_summary_statistics(values: Sequence[float], fold_count: int | None = None) -> SummaryStatistics:
    summary = SummaryStatistics(n=len(values), mean=None, std=None, min=None, max=None, ci=None, shapiro_p=None)
    if not values:
        return summary
    mean = float(np.mean(values))
    summary["mean"] = mean
    summary["min"] = min(values)
    summary["max"] = max(values)
    if len(values) > 1:
        summary["std"] = float(np.std(values, ddof=1))
        summary["ci"] = _compute_t_interval(mean, _compute_standard_error(values, fold_count), len(values) - 1)
    if len(values) > 2 and min(values) < max(values):
        summary["shapiro_p"] = float(stats.shapiro(values).pvalue)
    return summary


def compare_samples(a: Sequence[float], b: Sequence[float]) -> HypothesisTestResult:
    """Run a two-sided Mann-Whitney U test, and add the difference of means, Welch's interval and Cliff's delta."""
    test = stats.mannwhitneyu(a, b, alternative="two-sided")
    u_statistic = float(test.statistic)
    p_value = 1.0 if math.isnan(test.pvalue) else float(test.pvalue)  # It is NaN if all values are equal.
    interval = None
    if min(len(a), len(b)) > 1 and (np.ptp(a) or np.ptp(b)):
        welch_test = stats.ttest_ind(a, b, equal_var=False)
        interval = _clamp_difference_interval(welch_test.confidence_interval(1 - ALPHA))
    return HypothesisTestResult(
        test="Mann-Whitney U",
        p=p_value,
        mann_whitney_u=u_statistic,
        mann_whitney_p=p_value,
        difference=float(np.mean(a) - np.mean(b)),
        ci=interval,
        cliffs_delta=2 * u_statistic / (len(a) * len(b)) - 1,
    )


def compare_folds(differences: Sequence[float], fold_count: int) -> HypothesisTestResult:
    """Run the corrected resampled t-test on the per-fold differences between two groups."""
    mean = float(np.mean(differences))
    degrees_of_freedom = len(differences) - 1
    p_value = 1.0
    interval = None
    if degrees_of_freedom:
        standard_error = max(_compute_standard_error(differences, fold_count), MIN_STANDARD_ERROR)
        p_value = float(2 * stats.t.sf(abs(mean) / standard_error, degrees_of_freedom))
        interval = _clamp_difference_interval(_compute_t_interval(mean, standard_error, degrees_of_freedom))
    return HypothesisTestResult(
        test="corrected resampled t",
        p=p_value,
        mann_whitney_u=None,
        mann_whitney_p=None,
        difference=mean,
        ci=interval,
        cliffs_delta=float(np.mean(np.sign(differences))),
    )


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return the p-values after Holm's step-down adjustment, in their original order."""
    adjusted_p_values = [0.0] * len(p_values)
    running_max = 0.0
    for rank, index in enumerate(np.argsort(p_values).tolist()):
        running_max = max(running_max, min(1.0, (len(p_values) - rank) * p_values[index]))
        adjusted_p_values[index] = running_max
    return adjusted_p_values


def compute_min_p_value(size_a: int, size_b: int) -> float:
    """Return the smallest possible Mann-Whitney p-value, which is that of two samples that do not overlap."""
    return float(stats.mannwhitneyu(range(size_a), range(size_a, size_a + size_b), alternative="two-sided").pvalue)


def compute_required_seed_count(comparison_count: int) -> int:
    """Return the minimum number of seeds per group that allows a significant result after Holm's correction."""
    return next(size for size in itertools.count(2) if comparison_count * compute_min_p_value(size, size) < ALPHA)
