"""Evaluates one model: its scores, its worst images and the labels that it disputes."""

import math
import secrets
import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from segcore import models
from segcore.data.resolve import PreparedDataset
from segcore.errors import UserError, format_count
from segcore.evaluation.bootstrap import Bootstrap
from segcore.evaluation.dispute import compute_dispute_cutoff
from segcore.evaluation.image_metrics import ImageScores, MetricAccumulator, ThumbnailFactory, Thumbnails
from segcore.evaluation.object_metrics import list_object_classes, summarize_objects
from segcore.evaluation.operating_point import OperatingPointSearch, collect_operating_point_notes
from segcore.evaluation.page import EvaluationReport, check_report_overwrite
from segcore.evaluation.result_types import EvaluateResult, OperatingPoint
from segcore.evaluation.sample_selection import (
    SampleSelection,
    make_sample_readers,
    read_model_train_ids,
    select_samples,
)
from segcore.inference.segmenter import InferenceOptions
from segcore.inference.thresholding import LabelDecoder
from segcore.inference.trained_model import TrainedModel
from segcore.labels import recolor_first_class
from segcore.metrics import (
    build_class_scores,
    compute_iou,
    compute_metrics,
    compute_nanmean,
    convert_nan_to_none,
    describe_empty_prediction,
)
from segcore.render.notebook import NotebookResult
from segcore.render.terminal import format_evaluation_headline
from segcore.runs import provenance
from segcore.runs.run import Run
from segcore.storage import StoragePath, StoragePathLike, parse_storage_path

WORST_THUMBNAIL_COUNT = 6
DISPUTED_THUMBNAIL_COUNT = 8
MAX_LISTED_DISPUTED_COUNT = 50


class _TopK:
    """Keeps the ``count`` images with the highest keys, and creates thumbnails only for images that enter the list."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._entries: list[tuple[float, ImageScores, Thumbnails]] = []

    def add(self, key: float, scores: ImageScores, create_thumbnails: ThumbnailFactory) -> None:
        is_full = len(self._entries) == self._count
        if math.isnan(key) or (is_full and key <= self._entries[-1][0]):
            return
        self._entries.append((key, scores, create_thumbnails()))
        self._entries.sort(key=lambda entry: -entry[0])
        del self._entries[self._count :]

    @property
    def images(self) -> list[tuple[ImageScores, Thumbnails]]:
        return [(scores, thumbnails) for _, scores, thumbnails in self._entries]


def evaluate_model(
    model: TrainedModel,
    options: InferenceOptions,
    *,
    data: StoragePathLike | None,
    classes: str | None,
    split: str | None,
    out: StoragePathLike | bool,
    threshold: float | None = None,
    min_area: int | None = None,
    max_false_alarm_rate: float | None = None,
) -> EvaluateResult:
    """Evaluate ``model``, and write its report if ``out`` requests it. ``segcore.evaluate`` documents the arguments."""
    model.segmenter.check_inference_options(options)
    decoder = LabelDecoder.from_spec(model.spec, threshold, min_area)
    output_directory = None if isinstance(out, bool) else parse_storage_path(out)
    if output_directory is not None:
        check_report_overwrite(output_directory)

    samples = select_samples(model, data, classes, split)
    point = None
    if max_false_alarm_rate is not None:
        search = OperatingPointSearch(model, options, max_false_alarm_rate, threshold, min_area)
        point = _find_operating_point(search, data, classes)
        decoder = LabelDecoder.from_spec(model.spec, point["threshold"], point["min_area"])
    report = _build_report(model, options, decoder, *samples)
    if point:
        report.summary["operating_point"] = point
        report.summary["notes"] += collect_operating_point_notes(point)
    if output_directory is not None:
        report.write(output_directory)
    elif out:
        _write_to_run_directory(report, model.source_path)

    figure_renderers = [report.render_learning_curve] if report.history else []
    if point:
        figure_renderers.append(report.render_detection_curve)
    figure_renderers.append(report.render_worst_images)
    result = NotebookResult(report.summary).with_display(format_evaluation_headline(report.summary), figure_renderers)
    return cast(EvaluateResult, result)


def _find_operating_point(
    search: OperatingPointSearch, data: StoragePathLike | None, classes: str | None
) -> OperatingPoint:
    """Select the point on the default images of ``evaluate``, and score it on the test split if there is one."""
    dataset, val_selection, _ = select_samples(search.model, data, classes, None)
    point = search.select_point(dataset, val_selection)
    if "test" in dataset.manifest.splits and "test" not in val_selection.indices:
        dataset, test_selection, _ = select_samples(search.model, data, classes, "test")
        point["test"] = search.score_point(point, dataset, test_selection)
    return point


def _build_report(
    model: TrainedModel,
    options: InferenceOptions,
    decoder: LabelDecoder,
    dataset: PreparedDataset,
    selection: SampleSelection,
    has_data_changed: bool,
) -> EvaluationReport:
    positive_class = model.spec.positive_class
    object_classes = list_object_classes(model.spec)
    readers = make_sample_readers(model, dataset, selection)
    accumulator = MetricAccumulator(model.segmenter, readers, options, list(object_classes.values()), decoder)
    image_scores = []
    worst = _TopK(WORST_THUMBNAIL_COUNT)
    disputed = _TopK(DISPUTED_THUMBNAIL_COUNT)
    for scores, create_thumbnails in accumulator.iter_image_scores(detailed=True):
        image_scores.append(scores)
        worst.add(-scores.compute_primary_iou(positive_class), scores, create_thumbnails)
        if scores.dispute:
            disputed.add(scores.dispute, scores, create_thumbnails)

    pixel_metrics = compute_metrics(model.classes, accumulator.confusion_matrix.tolist(), positive_class)
    dispute_cutoff = compute_dispute_cutoff([scores.dispute for scores in image_scores], pixel_metrics)
    min_dispute = math.inf if dispute_cutoff is None else dispute_cutoff
    unassigned_count = int(accumulator.confusion_matrix[:, -1].sum())
    prediction_notes = _collect_prediction_notes(pixel_metrics, decoder, unassigned_count)
    groups = selection.get_groups(dataset)
    split_faults = selection.find_faults(dataset)
    summary = {
        **pixel_metrics,
        **_compute_confidence_intervals(image_scores, groups, model.classes),
        **summarize_objects([scores.object_counts for scores in image_scores], groups, list(object_classes)),
        **_compute_boundary_metrics(image_scores, model.classes),
        "parameters": models.count_parameters(model.segmenter.network)[0],
        "split": selection.name,
        "images": len(selection),
        "trained_on_images": selection.train_overlap_count,
        "data_changed": has_data_changed,
        "split_faults": split_faults,
        "notes": _collect_notes(model, dataset, selection, has_data_changed, split_faults, prediction_notes),
        "resolution": dict(accumulator.size_counts.most_common()),
        "step": model.spec.step,
        "precision": model.segmenter.precision,
        "views": {"tile": options.tile, "flip": options.flip, "scales": list(options.scales)},
        "threshold": decoder.threshold,
        "min_area": decoder.min_area,
        "unassigned_pixels": unassigned_count,
        "worst": [_summarize_image(scores) for scores, _ in worst.images],
        "disputed": _list_disputed_images(image_scores, min_dispute),
        "dispute_cutoff": dispute_cutoff,
    }
    run = Run(model.source_path)
    return EvaluationReport(
        name=model.source_path.name,
        summary=summary,
        classes=recolor_first_class(model.spec.classes),
        positive_class=positive_class,
        history=run.read_state().history if run.exists() else [],
        image_scores=image_scores,
        image_splits=selection.get_split_names(dataset, read_model_train_ids(model)),
        worst_images=worst.images,
        disputed_images=[entry for entry in disputed.images if entry[0].dispute >= min_dispute],
    )


def _collect_notes(
    model: TrainedModel,
    dataset: PreparedDataset,
    selection: SampleSelection,
    has_data_changed: bool,
    split_faults: Sequence[str],
    prediction_notes: Sequence[str],
) -> list[str]:
    """Return the caveats that a reader needs in order to interpret the scores."""
    notes = []
    if has_data_changed:
        notes.append("The data has changed since this run was trained on it. These scores are for the current data.")
    if leakage_warning := provenance.format_leakage_warning(selection.train_overlap_count, len(selection)):
        notes.append(leakage_warning)
    notes += split_faults
    if dataset.manifest.resize and "train" in selection.indices:
        height, width = dataset.manifest.resize
        notes.append(f"Training images are scored at {height}×{width}, the size to which prepare resized them.")
    notes += prediction_notes
    if models.has_pretrained_weights(model.spec.model, model.spec.model_args):
        notes.append("These scores use pretrained weights.")
    return notes


def _collect_prediction_notes(pixel_metrics: dict[str, Any], decoder: LabelDecoder, unassigned_count: int) -> list[str]:
    notes = []
    if unassigned_count:
        notes.append(
            f"threshold or min_area left {format_count(unassigned_count, 'labeled pixel')} without a class. "
            "They count as false negatives, and are not in the confusion matrix."
        )
    if empty_prediction_note := describe_empty_prediction(pixel_metrics):
        is_argmax = decoder.threshold is None and not decoder.min_area
        decoder_note = "With this threshold and min_area, only one class is predicted. Try lower values."
        notes.append(empty_prediction_note if is_argmax else decoder_note)
    return notes


def _list_disputed_images(image_scores: Sequence[ImageScores], min_dispute: float) -> list[dict[str, Any]]:
    ranked_scores = sorted(image_scores, key=lambda scores: -scores.dispute)
    return [
        _summarize_image(scores)
        for scores in ranked_scores[:MAX_LISTED_DISPUTED_COUNT]
        if scores.dispute >= min_dispute
    ]


def _summarize_image(scores: ImageScores) -> dict[str, Any]:
    return {
        "name": scores.name,
        "miou": float(compute_iou(scores.overlaps)[0]),
        "pixel_accuracy": scores.pixel_accuracy,
        "dispute": scores.dispute,
    }


def _compute_confidence_intervals(
    image_scores: Sequence[ImageScores], groups: Sequence[str | None], class_names: Sequence[str]
) -> dict[str, Any]:
    bootstrap = Bootstrap([np.stack([scores.overlaps for scores in image_scores])], groups)
    miou_interval, *class_intervals = (estimate.interval for estimate in bootstrap.estimate_scores())
    return {
        "miou_interval": miou_interval,
        "per_class_iou_interval": dict(zip(class_names, class_intervals, strict=True)),
        "resampled": {"what": bootstrap.unit_name, "count": bootstrap.unit_count},
    }


def _compute_boundary_metrics(image_scores: Sequence[ImageScores], class_names: Sequence[str]) -> dict[str, Any]:
    """Aggregate boundary IoU and HD95 over the images.

    HD95 is undefined where a class occurs only in the labels or only in the prediction. Skipping those images makes
    the mean look better than it is, so their number is reported too.
    """
    boundary_ious = compute_iou(np.array([scores.boundary_overlaps for scores in image_scores]).sum(axis=0))
    class_hd95 = compute_nanmean(np.array([scores.hd95 for scores in image_scores]))
    is_undefined = [(scores.true_areas > 0) != (scores.predicted_areas > 0) for scores in image_scores]
    undefined_counts = np.sum(is_undefined, axis=0).tolist()
    return {
        "mean_boundary_iou": convert_nan_to_none(boundary_ious[0]),
        "per_class_boundary_iou": build_class_scores(class_names, boundary_ious[1:]),
        "mean_hd95": convert_nan_to_none(compute_nanmean(class_hd95)),
        "per_class_hd95": build_class_scores(class_names, class_hd95),
        "per_class_images_without_hd95": dict(zip(class_names, undefined_counts, strict=True)),
    }


def _write_to_run_directory(report: EvaluationReport, source_path: StoragePath) -> None:
    """Write ``report`` to a new directory under ``evaluations``, in the run or next to the checkpoint file."""
    parent = source_path.parent if source_path.is_file() else source_path
    name = f"{report.summary['split']}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    try:
        report.write(parent / f"evaluations/{name}")
    except UserError as error:  # The scores are still returned if the storage is read-only.
        report.summary["notes"].append(f"{error} To save the scores and figures, pass --out.")
