"""Lists the conditions that limit how far a sweep's scores can be trusted."""

from collections.abc import Iterator, Sequence

from segcore.errors import format_count
from segcore.runs.run import RunInfo
from segcore.sweeps.groups import TrialGroup

MAX_LISTED_GROUPS = 8
STATUS_EXPLANATIONS = {
    "diverged": (
        "diverged. They are excluded from the means, and a difference is only called significant "
        "if it also holds when they count as the lowest scores"
    ),
    "stopped": "were stopped early by the search. They appear only in the learning curves",
    "failed": "failed. Run the same sweep command again to retry them",
    "unfinished": "have not finished, so this is an interim report",
}
OPTIONAL_METRICS = (("boundary_iou", "boundary IoU", "--boundaries"), ("object_f1", "object scores", "--objects"))


def collect_caveats(groups: Sequence[TrialGroup]) -> list[str]:
    infos = [result.info for group in groups for result in group.finished_results if result.info]
    caveats = [*_iter_missing_scores(groups), *_iter_run_caveats(infos), *_iter_precision_mismatches(groups)]
    if any(info.pretrained_checksum for info in infos):
        caveats.append(_describe_pretrained_groups(groups))
    if any(info.config["data"] == "demo" for info in infos):
        caveats.append("The demo data is synthetic, so these scores do not predict the scores on real images.")
    return caveats


def _iter_missing_scores(groups: Sequence[TrialGroup]) -> Iterator[str]:
    statuses = [result.status for group in groups for result in group.results]
    for status, explanation in STATUS_EXPLANATIONS.items():
        if status in statuses:
            yield f"{statuses.count(status)} of {len(statuses)} trials {explanation}."

    finished_results = [result for group in groups for result in group.finished_results]
    for metric, title, option in OPTIONAL_METRICS:
        unscored_count = sum(metric not in result.scores for result in finished_results)
        if 0 < unscored_count < len(finished_results):
            yield (
                f"{unscored_count} of {len(finished_results)} finished trials have no {title}. "
                f"To score them, run `segcore report {option}`."
            )


def _iter_run_caveats(infos: Sequence[RunInfo]) -> Iterator[str]:
    if len({info.fingerprint for info in infos}) > 1:
        yield "The groups use different datasets, and each is scored on the validation split of its own dataset."
    versions = sorted({version for info in infos for version in (info.code, *info.resumed_by)})
    if len(versions) > 1:
        yield f"The trials were run by different versions of segcore: {', '.join(versions)}."
    leaked_count = max((info.val_trained_on or 0 for info in infos), default=0)
    if leaked_count:
        images = format_count(leaked_count, "validation image")
        yield f"The trials or their init run trained on {images}, which inflates the scores."
    yield from dict.fromkeys(fault for info in infos for fault in info.split_faults)


def _iter_precision_mismatches(groups: Sequence[TrialGroup]) -> Iterator[str]:
    for group in groups:
        # The precision is the last comma-separated field of the hardware description.
        precisions = sorted({result.hardware.rpartition(", ")[2] for result in group.finished_results})
        if len(precisions) > 1:
            yield f"The trials of {group.name} ran at different numeric precisions: {', '.join(precisions)}."


def _describe_pretrained_groups(groups: Sequence[TrialGroup]) -> str:
    names = [
        group.name
        for group in groups
        if any(result.info and result.info.pretrained_checksum for result in group.results)
    ]
    if len(names) == len(groups):
        return "These scores use pretrained weights."
    return f"The scores of {', '.join(names[:MAX_LISTED_GROUPS])} use pretrained weights."
