"""Builds the content of a sweep's report from its groups."""

from collections.abc import Sequence

import numpy as np

from segcore.runs.sweep import Sweep, SweepInfo
from segcore.sweeps.caveats import collect_caveats
from segcore.sweeps.comparisons import compare_pairs, compare_top_two, select_comparable_pairs
from segcore.sweeps.conclusion import format_conclusion
from segcore.sweeps.groups import METRIC_TITLES, TrialGroup, rank_groups
from segcore.sweeps.report_schema import REPORT_FORMAT_VERSION, GroupSummary, SweepReport
from segcore.sweeps.statistics import compute_summary_statistics

# A group keeps the requested values of these settings, and takes the resolved values of all others from its run.
UNRESOLVED_SETTINGS = ("data", "classes", "init", "epochs")


def analyze_sweep(sweep: Sweep, info: SweepInfo, groups: Sequence[TrialGroup]) -> SweepReport:
    # A search selects its trials by their scores, which would invalidate any significance test on them.
    pairs = [] if info.search else select_comparable_pairs(groups, info.tied)
    comparisons = compare_pairs(pairs, "miou")
    other_metrics = [metric for metric in METRIC_TITLES if metric != "miou"]

    ranked_groups = [group for group in rank_groups(groups) if group.mean_miou is not None]
    leader = ranked_groups[0].name if ranked_groups else None
    runner_up = ranked_groups[1].name if len(ranked_groups) > 1 else None
    top_comparison = compare_top_two(ranked_groups, comparisons) if runner_up and not info.search else None
    return SweepReport(
        format=REPORT_FORMAT_VERSION,
        sweep=str(sweep),
        html=str(sweep.artifact_directory / "report.html"),
        verdict=format_conclusion(ranked_groups, top_comparison, comparisons, info.search),
        caveats=collect_caveats(groups),
        search=info.search,
        leader=leader,
        runner_up=runner_up,
        beats_runner_up=top_comparison is not None and top_comparison["winner"] == leader,
        groups=[_summarize_group(group, ranked_groups) for group in groups],
        comparisons=comparisons,
        other_comparisons=[comparison for metric in other_metrics for comparison in compare_pairs(pairs, metric)],
    )


def _summarize_group(group: TrialGroup, ranked_groups: Sequence[TrialGroup]) -> GroupSummary:
    finished_results = group.finished_results
    info = next((result.info for result in group.results if result.info), None)
    config = dict(group.settings)
    per_class_iou = {}
    if info:
        config |= {key: info.config[key] for key in config if key in info.config and key not in UNRESOLVED_SETTINGS}
        for class_info in info.classes:
            ious = [result.scores["per_class_iou"][class_info.name] for result in finished_results]
            per_class_iou[class_info.name] = _compute_mean([iou for iou in ious if iou is not None])

    def get_seeds(status: str) -> list[int]:
        return [result.seed for result in group.filter_by_status(status)]

    return GroupSummary(
        name=group.name,
        rank=_compute_rank(group, ranked_groups),
        config=config,
        seeds=get_seeds("finished"),
        folds=[result.fold for result in finished_results],
        runs=[str(result.run) for result in finished_results],
        miou=group.get_metric_values("miou"),
        pixel_accuracy=group.get_metric_values("pixel_accuracy"),
        boundary_iou=group.get_metric_values("boundary_iou"),
        object_f1=group.get_metric_values("object_f1"),
        detection_rate=group.get_metric_values("detection_rate"),
        false_alarm_rate=group.get_metric_values("false_alarm_rate"),
        train_miou=group.get_metric_values("train_miou"),
        train_pixel_accuracy=group.get_metric_values("train_pixel_accuracy"),
        statistics={
            metric: compute_summary_statistics(group.get_observations(metric), group.fold_count)
            for metric in METRIC_TITLES
        },
        per_class_iou=per_class_iou,
        parameters=info.parameters if info else None,
        trained_on_images=info.val_trained_on if info else None,
        train_seconds=_compute_mean(group.get_metric_values("train_seconds")),
        images_per_second=_compute_mean(group.get_metric_values("images_per_second")),
        peak_memory_gb=_compute_mean(group.get_metric_values("peak_memory_gb")),
        diverged=get_seeds("diverged"),
        stopped=get_seeds("stopped"),
        failed=get_seeds("failed"),
        unfinished=get_seeds("unfinished"),
    )


def _compute_rank(group: TrialGroup, ranked_groups: Sequence[TrialGroup]) -> int | None:
    mean_miou = group.mean_miou
    if mean_miou is None:
        return None
    return 1 + sum((other.mean_miou or 0) > mean_miou for other in ranked_groups)


def _compute_mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if values else None
