"""Formats the report's verdict: which group leads, and whether its lead is statistically significant."""

from collections.abc import Sequence

from segcore.render.terminal import format_interval, format_percent
from segcore.sweeps.groups import TrialGroup
from segcore.sweeps.report_schema import Comparison
from segcore.sweeps.statistics import ALPHA

# The verdict gives a count instead of the names for more groups than these.
MAX_NAMED_TIED_GROUPS = 3
MAX_NAMED_BEATEN_GROUPS = 2


def format_conclusion(
    ranked_groups: Sequence[TrialGroup],
    top_comparison: Comparison | None,
    comparisons: Sequence[Comparison],
    is_search: bool,
) -> str:
    """Return the verdict.

    Args:
        ranked_groups: The groups that have a score, best first.
        top_comparison: The comparison of the two best groups, if there is one.
        comparisons: The planned comparisons of the validation mIoU.
        is_search: Whether the sweep is a hyperparameter search.
    """
    if not ranked_groups:
        return "No trial has finished, so there is nothing to compare."
    leader = ranked_groups[0]
    if is_search:
        return (
            f"{_describe_best_score(ranked_groups)}. A search runs no significance tests, "
            "so confirm this result with a sweep over several seeds."
        )
    scores = leader.get_observations("miou")
    if len(ranked_groups) == 1 and leader.fold_count and len(scores) > 1:
        return (
            f"{leader.name} has a mean validation mIoU of {format_percent(leader.mean_miou)}% over {len(scores)} "
            f"folds, which range from {format_percent(min(scores))}% to {format_percent(max(scores))}%."
        )
    if not top_comparison:
        return (
            f"{_describe_best_score(ranked_groups)}. "
            "No other group can be compared with it, so no significance test was run."
        )

    beats_runner_up = top_comparison["winner"] == leader.name
    if beats_runner_up:
        conclusion = _describe_significant_lead(ranked_groups, top_comparison)
    else:
        conclusion = _describe_inconclusive_lead(ranked_groups, top_comparison)
    beaten_names = [
        comparison["b"] if comparison["a"] == leader.name else comparison["a"]
        for comparison in comparisons
        if comparison["winner"] == leader.name and comparison is not top_comparison
    ]
    if beaten_names:
        verb = "also beats" if beats_runner_up else "does significantly outperform"
        conclusion += f" {leader.name} {verb} {_format_names(beaten_names, MAX_NAMED_BEATEN_GROUPS, 'other groups')}."
    return conclusion


def _describe_significant_lead(ranked_groups: Sequence[TrialGroup], comparison: Comparison) -> str:
    leader, runner_up = ranked_groups[:2]
    opponent = runner_up.name if len(ranked_groups) == 2 else f"the runner-up, {runner_up.name},"
    sign = 1 if comparison["a"] == leader.name else -1
    evidence = f"adjusted p = {comparison['holm_p']:.2g}"
    if comparison["ci"]:
        interval = format_interval(sorted(sign * bound for bound in comparison["ci"]))
        evidence += f", 95% confidence interval {interval} points"
    return (
        f"{leader.name} beats {opponent} by {format_percent(sign * comparison['difference'])} points, "
        f"with a mean validation mIoU of {format_percent(leader.mean_miou)}%. "
        f"The difference is statistically significant ({evidence})."
    )


def _describe_inconclusive_lead(ranked_groups: Sequence[TrialGroup], comparison: Comparison) -> str:
    leader, runner_up = ranked_groups[:2]
    best_score = _describe_best_score(ranked_groups)
    margin = format_percent(abs(comparison["difference"]))
    if comparison["too_few_seeds"]:
        leader_count = len(leader.get_observations("miou"))
        runner_up_count = len(runner_up.get_observations("miou"))
        return (
            f"Too few seeds to tell whether {leader.name} is better than {runner_up.name}. {best_score}, ahead by "
            f"{margin} points, but a statistically significant result needs at least {comparison['seeds_needed']} "
            f"seeds per group, and these two groups have {leader_count} and {runner_up_count}."
        )
    if comparison["significant"]:
        return (
            f"{best_score}, ahead by {margin} points, but most of its trials score lower than those of "
            f"{runner_up.name}."
        )
    if comparison["holm_p"] < ALPHA:
        return (
            f"{best_score}, but its lead of {margin} points over {runner_up.name} is not statistically "
            "significant once the diverged trials count as the lowest scores."
        )
    if leader.mean_miou == runner_up.mean_miou:
        return f"No significant difference: {best_score}."
    scope = " between the two best groups" if len(ranked_groups) > 2 else ""
    unit = "folds" if leader.fold_count else "seeds"
    return (
        f"No significant difference{scope}: {best_score}, but random variation between {unit} could explain "
        f"its lead of {margin} points over {runner_up.name} (adjusted p = {comparison['holm_p']:.2g})."
    )


def _describe_best_score(ranked_groups: Sequence[TrialGroup]) -> str:
    """Return a clause that names the best group, or the groups that tie for the best score."""
    best_miou = ranked_groups[0].mean_miou
    names = [group.name for group in ranked_groups if group.mean_miou == best_miou]
    verb = "has" if len(names) == 1 else "tie for"
    subject = _format_names(names, MAX_NAMED_TIED_GROUPS, "groups")
    return f"{subject} {verb} the highest mean validation mIoU ({format_percent(best_miou)}%)"


def _format_names(names: Sequence[str], max_count: int, plural_noun: str) -> str:
    return " and ".join(names) if len(names) <= max_count else f"{len(names)} {plural_noun}"
