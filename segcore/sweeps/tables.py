"""Builds the tables of a sweep's report."""

import codecs
import math
from collections.abc import Mapping, Sequence
from typing import Any

from segcore.render.terminal import format_duration, format_interval, format_percent
from segcore.storage.csv_encoding import encode_csv
from segcore.sweeps.groups import COST_METRICS, INCOMPLETE_STATUSES, METRIC_TITLES, OBJECT_METRICS, TrialGroup
from segcore.sweeps.report_schema import Comparison, GroupSummary, SummaryStatistics, SweepReport
from segcore.sweeps.statistics import ALPHA
from segcore.sweeps.table_formats import Table

HIGHLIGHTED_CLASS_FRACTION = 0.25


def sort_by_rank(report: SweepReport) -> list[GroupSummary]:
    return sorted(report["groups"], key=lambda group: group["rank"] or math.inf)


def get_available_metrics(report: SweepReport) -> dict[str, str]:
    """Return the titles of the validation mIoU and of every other metric that any group has, by metric name."""
    return {
        metric: title
        for metric, title in METRIC_TITLES.items()
        if metric == "miou" or any(group["statistics"][metric]["n"] for group in report["groups"])
    }


def get_observation_unit(report: SweepReport) -> str:
    return "folds" if report["groups"][0]["config"].get("folds") else "seeds"


def build_overview_table(report: SweepReport) -> Table:
    metrics = get_available_metrics(report)
    caption = (
        "A group is a set of trials with the same settings. Scores are percentages from each trial's final weights, "
        f"shown as the mean ± the standard deviation over {get_observation_unit(report)}."
    )
    header = ["group", "trials", *metrics.values(), "parameters", "time per trial", "images/s", "peak memory (GB)"]
    rows = [
        [
            group["name"],
            _format_trial_count(group),
            *(_format_mean_and_std(group["statistics"][metric]) for metric in metrics),
            f"{group['parameters']:,}" if group["parameters"] else "-",
            format_duration(group["train_seconds"]) if group["train_seconds"] else "-",
            f"{group['images_per_second']:.1f}" if group["images_per_second"] else "-",
            f"{group['peak_memory_gb']:.2f}" if group["peak_memory_gb"] else "-",
        ]
        for group in sort_by_rank(report)
    ]
    return Table(caption, header, rows)


def build_statistics_table(report: SweepReport, metric: str) -> Table:
    caption = (
        f"The distribution of each group's {METRIC_TITLES[metric]}, in percent. The interval is the 95% confidence "
        "interval of the mean. A small Shapiro-Wilk p-value means that the scores are not normally distributed, "
        "which makes the interval less reliable."
    )
    header = ["group", get_observation_unit(report), "mean", "std", "min", "max", "95% interval", "Shapiro-Wilk p"]
    rows = []
    for group in sort_by_rank(report):
        summary = group["statistics"][metric]
        clamped_interval = [min(max(bound, 0), 1) for bound in summary["ci"] or ()]
        rows.append(
            [
                group["name"],
                str(summary["n"]),
                *map(format_percent, (summary["mean"], summary["std"], summary["min"], summary["max"])),
                format_interval(clamped_interval),
                _format_p_value(summary["shapiro_p"]),
            ]
        )
    return Table(caption, header, rows)


def build_comparison_table(report: SweepReport, metric: str = "miou") -> Table:
    title = METRIC_TITLES[metric]
    caption = (
        f"Each row compares the {title} of two groups, A and B, that differ in one setting. A - B is the difference "
        "of their means in percentage points, followed by its unadjusted 95% confidence interval. Cliff's delta "
        "ranges from -1 (A always scores below B) to +1 (always above). The difference is significant if the p-value, "
        f'adjusted for the number of comparisons, is below {ALPHA}. "Not significant" does not mean that the groups '
        "are equal."
    )
    difference_title = "A - B" if metric == "miou" else f"A - B in {title}"
    header = ["A", "B", "result", difference_title, "95% interval", "Cliff's delta", "p", "adjusted p"]
    rows = [
        [
            comparison["a"],
            comparison["b"],
            _format_test_result(comparison),
            f"{100 * comparison['difference']:+.1f}",
            format_interval(comparison["ci"]),
            f"{comparison['cliffs_delta']:+.2f}",
            _format_p_value(comparison["p"]),
            _format_p_value(comparison["holm_p"]),
        ]
        for comparison in report["comparisons"] + report["other_comparisons"]
        if comparison["metric"] == metric
    ]
    return Table(caption, header, rows, text_columns=3)


def build_per_class_table(report: SweepReport) -> Table:
    caption = (
        "The validation IoU of each class in percent, averaged over the group's trials. "
        "Each group's lowest-scoring classes are highlighted."
    )
    groups = [group for group in sort_by_rank(report) if group["seeds"]]
    class_names = list(dict.fromkeys(name for group in groups for name in group["per_class_iou"]))
    rows = [[name, *(format_percent(group["per_class_iou"].get(name)) for group in groups)] for name in class_names]
    highlighted_cells = {
        (class_names.index(name), column)
        for column, group in enumerate(groups, 1)
        for name in _find_weakest_classes(group["per_class_iou"])
    }
    return Table(caption, ["class", *(group["name"] for group in groups)], rows, marked=frozenset(highlighted_cells))


def _find_weakest_classes(ious: Mapping[str, float | None]) -> list[str]:
    """Return the lowest-scoring classes and all that tie with them as displayed, or none if all classes tie."""
    rounded_ious = {name: round(iou, 3) for name, iou in ious.items() if iou is not None}
    sorted_ious = sorted(rounded_ious.values())
    if len(set(sorted_ious)) < 2:
        return []
    cutoff = sorted_ious[max(int(HIGHLIGHTED_CLASS_FRACTION * len(sorted_ious)), 1) - 1]
    return [name for name, iou in rounded_ious.items() if iou <= cutoff and iou < sorted_ious[-1]]


def encode_trials_csv(groups: Sequence[TrialGroup]) -> bytes:
    """Return the content of ``trials.csv``, which has one row per trial and unrounded values."""
    class_names = dict.fromkeys(
        name for group in groups for result in group.results for name in result.scores.get("per_class_iou", ())
    )
    metrics = [*(metric for metric in METRIC_TITLES if metric not in OBJECT_METRICS), *COST_METRICS]
    iou_columns = [f"iou {name}" for name in class_names]
    rows: list[list[Any]] = [["group", "seed", "status", *metrics, *iou_columns, "run", "fold", *OBJECT_METRICS]]
    for group in groups:
        for result in group.results:
            values = [result.scores.get(metric) for metric in metrics]
            ious = [result.scores.get("per_class_iou", {}).get(name) for name in class_names]
            row = [group.name, result.seed, result.status, *values, *ious, str(result.run), result.fold]
            rows.append(row + [result.scores.get(metric) for metric in OBJECT_METRICS])
    return codecs.BOM_UTF8 + encode_csv(rows)


def count_incomplete_trials(group: Mapping[str, Any]) -> dict[str, int]:
    """Return the number of trials in a ``GroupSummary`` for each of the ``INCOMPLETE_STATUSES`` that occurs."""
    return {status: len(group[status]) for status in INCOMPLETE_STATUSES if group[status]}


def _format_trial_count(group: GroupSummary) -> str:
    finished_count = len(group["seeds"])
    incomplete = ", ".join(f"{count} {status}" for status, count in count_incomplete_trials(group).items())
    return f"{finished_count} (+{incomplete})" if incomplete else str(finished_count)


def _format_mean_and_std(summary: SummaryStatistics) -> str:
    mean = format_percent(summary["mean"])
    return mean if summary["std"] is None else f"{mean} ± {format_percent(summary['std'])}"


def _format_p_value(p_value: float | None) -> str:
    return "-" if p_value is None else f"{p_value:.2g}"


def _format_test_result(comparison: Comparison) -> str:
    if comparison["significant"]:
        return "A is better" if comparison["winner"] == comparison["a"] else "B is better"
    if comparison["too_few_seeds"]:
        return f"needs {comparison['seeds_needed']} seeds per group"
    return "not significant"
