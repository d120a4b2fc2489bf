"""Selects the pairs of groups to compare, and tests their differences with a correction for multiple comparisons."""

import itertools
import math
from collections.abc import Sequence

from segcore.sweeps import statistics
from segcore.sweeps.groups import LOWER_IS_BETTER_METRICS, TrialGroup
from segcore.sweeps.report_schema import Comparison, HypothesisTestResult
from segcore.sweeps.settings import find_varying_keys
from segcore.sweeps.statistics import ALPHA

GroupPair = tuple[TrialGroup, TrialGroup]


def select_comparable_pairs(groups: Sequence[TrialGroup], tied_keys: Sequence[str]) -> list[GroupPair]:
    """Return the pairs that differ in one setting. ``tied_keys`` count as one, and so do ``data`` and ``classes``."""
    pairs = []
    for a, b in itertools.combinations(groups, 2):
        keys = ["data" if key == "classes" else key for key in find_varying_keys([a.settings, b.settings])]
        factors = {"tied" if key in tied_keys else key for key in keys}
        if a.fold_count == b.fold_count and len(factors) == 1:
            pairs.append((a, b))
    return pairs


def compare_top_two(ranked_groups: Sequence[TrialGroup], comparisons: Sequence[Comparison]) -> Comparison | None:
    """Return the mIoU comparison of the two best groups, or None if they cannot be compared.

    If it is not among the planned ``comparisons``, the pair was selected by its scores from all pairs. Its p-value is
    then corrected for that number of pairs.
    """
    leader, runner_up = ranked_groups[:2]
    for comparison in comparisons:
        if {comparison["a"], comparison["b"]} == {leader.name, runner_up.name}:
            return comparison
    if leader.fold_count != runner_up.fold_count:
        return None
    unplanned = compare_pairs([(leader, runner_up)], "miou", candidate_count=math.comb(len(ranked_groups), 2))
    return unplanned[0] if unplanned else None


def compare_pairs(pairs: Sequence[GroupPair], metric: str, candidate_count: int = 1) -> list[Comparison]:
    """Test ``metric`` for each pair that has scores on a common fold, with a family-wise error rate of ``ALPHA``.

    Excluding diverged trials would inflate their group's scores. A difference is therefore only significant if it
    also holds, in the same direction, when they count as the worst scores.

    Args:
        pairs: The family of comparisons for Holm's correction.
        metric: A key of ``METRIC_TITLES``.
        candidate_count: The number of pairs from which each of ``pairs`` was selected. It multiplies the p-values.
    """
    pairs = [(a, b) for a, b in pairs if a.compute_fold_means(metric).keys() & b.compute_fold_means(metric).keys()]
    tests = [_test_difference(a, b, metric, include_diverged=False) for a, b in pairs]
    strict_tests = [_test_difference(a, b, metric, include_diverged=True) for a, b in pairs]
    p_values = statistics.apply_holm_correction([test["p"] * candidate_count for test in tests])
    strict_p_values = statistics.apply_holm_correction([test["p"] * candidate_count for test in strict_tests])
    comparison_count = len(pairs) * candidate_count

    comparisons: list[Comparison] = []
    for index, (a, b) in enumerate(pairs):
        effect = _get_effect(tests[index], a)
        has_consistent_sign = effect * _get_effect(strict_tests[index], a) > 0
        is_significant = has_consistent_sign and max(p_values[index], strict_p_values[index]) < ALPHA
        is_a_better = effect < 0 if metric in LOWER_IS_BETTER_METRICS else effect > 0
        better_group = a if is_a_better else b
        sample_sizes = [len(a.get_observations(metric)), len(b.get_observations(metric))]
        min_p_value = 0.0 if a.fold_count else statistics.compute_min_p_value(*sample_sizes)
        comparisons.append(
            {
                **tests[index],
                "a": a.name,
                "b": b.name,
                "metric": metric,
                "differs_in": find_varying_keys([a.settings, b.settings]),
                "n": sample_sizes,
                "holm_p": p_values[index],
                "holm_p_with_diverged": strict_p_values[index],
                "significant": is_significant,
                "winner": better_group.name if is_significant else None,
                "smallest_possible_p": min_p_value,
                "too_few_seeds": not is_significant and min_p_value * comparison_count >= ALPHA,
                "seeds_needed": statistics.compute_required_seed_count(comparison_count),
            }
        )
    return comparisons


def _get_effect(test: HypothesisTestResult, group: TrialGroup) -> float:
    """Return the signed effect that ``test`` measures: the mean for the t-test, and Cliff's delta for the rank test."""
    return test["difference"] if group.fold_count else test["cliffs_delta"]


def _test_difference(a: TrialGroup, b: TrialGroup, metric: str, include_diverged: bool) -> HypothesisTestResult:
    is_lower_better = metric in LOWER_IS_BETTER_METRICS
    if a.fold_count:
        worst_score = 1.0 if is_lower_better else 0.0
        diverged_value = worst_score if include_diverged else None
        means_a = a.compute_fold_means(metric, diverged_value)
        means_b = b.compute_fold_means(metric, diverged_value)
        differences = [means_a[fold] - means_b[fold] for fold in means_a if fold in means_b]
        return statistics.compare_folds(differences, a.fold_count)

    values_a = a.get_metric_values(metric)
    values_b = b.get_metric_values(metric)
    if include_diverged:
        rank_value = 2.0 if is_lower_better else -1.0  # It is worse than every score, so diverged trials rank last.
        values_a += [rank_value] * len(a.filter_by_status("diverged"))
        values_b += [rank_value] * len(b.filter_by_status("diverged"))
    return statistics.compare_samples(values_a, values_b)
