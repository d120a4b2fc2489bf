"""Computes the metrics of finished trials that ``segcore report --boundaries`` and ``--objects`` request."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from segcore.errors import UserError
from segcore.evaluation.boundary_metrics import count_boundary_overlap
from segcore.evaluation.object_matching import count_objects
from segcore.evaluation.object_metrics import list_object_classes, summarize_objects
from segcore.evaluation.sample_selection import make_sample_readers, select_samples
from segcore.evaluation.scoring import score_samples
from segcore.inference.trained_model import TrainedModel
from segcore.metrics import compute_iou
from segcore.render.terminal import show_progress
from segcore.runs.run import BoundaryMetrics, ObjectMetrics, Run
from segcore.runs.sweep import Sweep
from segcore.sweeps.groups import read_trial_results


@dataclass(frozen=True)
class _PendingTrial:
    run: Run
    needs_boundaries: bool
    needs_objects: bool


def write_optional_metrics(
    sweep: Sweep, load_model: Callable[[Run], TrainedModel], *, boundaries: bool, objects: bool
) -> None:
    """Score each finished trial that lacks a requested metric, in one pass over val, and store the results."""
    trials = [
        _PendingTrial(
            result.run,
            needs_boundaries=boundaries and "boundary_iou" not in result.scores,
            needs_objects=objects and "object_f1" not in result.scores,
        )
        for result in read_trial_results(sweep, sweep.read_info())
        if result.status == "finished"
    ]
    trials = [trial for trial in trials if trial.needs_boundaries or trial.needs_objects]
    with show_progress("Scoring trials", len(trials)) as update_progress:
        for completed_count, trial in enumerate(trials, 1):
            _score_trial(trial, load_model(trial.run))
            update_progress(completed_count)


def _score_trial(trial: _PendingTrial, model: TrainedModel) -> None:
    dataset, selection, has_data_changed = select_samples(model, None, None, "val")
    if has_data_changed:
        raise UserError(
            f"The data of {model.source_path} has changed since training, so its scores would not be comparable."
        )
    object_classes = list_object_classes(model.spec)
    boundary_counts = []
    object_counts = []
    for scored in score_samples(model.segmenter, make_sample_readers(model, dataset, selection)):
        labels = scored.labels.cpu().numpy()
        if trial.needs_boundaries:
            boundary_counts.append(count_boundary_overlap(scored.sample.mask, labels, len(model.classes)))
        if trial.needs_objects:
            object_counts.append(count_objects(scored.sample.mask, labels, list(object_classes.values())))

    if trial.needs_boundaries:
        trial.run.write_record(BoundaryMetrics(mean_iou=compute_iou(np.sum(boundary_counts, axis=0))[0]))
    if trial.needs_objects:
        summary = summarize_objects(object_counts, selection.get_groups(dataset), list(object_classes))
        class_rates = summary["image_detection"].values()
        metrics = ObjectMetrics(
            object_f1=summary["mean_object_f1"],
            detection_rate=_compute_mean(rates["detection_rate"] for rates in class_rates),
            false_alarm_rate=_compute_mean(rates["false_alarm_rate"] for rates in class_rates),
        )
        trial.run.write_record(metrics)


def _compute_mean(values: Iterable[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return statistics.mean(defined_values) if defined_values else None
