"""Compares trained models on the same images, with a paired bootstrap interval for each difference."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from segcore.data.image_hashing import get_image_ids
from segcore.data.resolve import PreparedDataset
from segcore.errors import UserError
from segcore.evaluation.bootstrap import Bootstrap, Estimate
from segcore.evaluation.image_metrics import ImageScores, MetricAccumulator
from segcore.evaluation.object_metrics import compare_objects, list_object_classes, summarize_objects
from segcore.evaluation.result_types import CompareResult, ImageDifference, RunComparison, ScoreDifference
from segcore.evaluation.sample_selection import (
    SampleSelection,
    make_sample_readers,
    read_model_train_ids,
    select_samples,
)
from segcore.inference.segmenter import DEFAULT_INFERENCE_OPTIONS
from segcore.inference.thresholding import LabelDecoder
from segcore.inference.trained_model import TrainedModel
from segcore.metrics import compute_iou
from segcore.models import has_pretrained_weights
from segcore.render.terminal import format_interval, format_percent
from segcore.runs import provenance
from segcore.runs.run import Run
from segcore.storage import StoragePathLike

MAX_DIFFERING_IMAGE_COUNT = 10
MIN_BOOTSTRAP_UNIT_COUNT = 10  # With fewer images or groups than this, the result carries a warning.
SEED_VARIANCE_NOTE = (
    "The interval does not include variation between seeds, so retraining could change the ranking. "
    "To measure that variation, use `segcore sweep seed=0..4`."
)


def compare_models(
    models: Sequence[TrainedModel],
    run_names: Sequence[str],
    *,
    data: StoragePathLike | None,
    classes: str | None,
    split: str | None,
    threshold: float | None = None,
    min_area: int | None = None,
) -> CompareResult:
    """Score ``models`` on the same images and compare each pair. ``segcore.compare`` documents the arguments."""
    decoders = [LabelDecoder.from_spec(model.spec, threshold, min_area) for model in models]
    dataset, selection, has_data_changed = select_samples(models[0], data, classes, split)
    notes = [f"The data has changed since {run_names[0]} was trained on it."] if has_data_changed else []
    for model, run_name in zip(models, run_names, strict=True):
        notes += _collect_model_notes(model, run_name)
    train_ids = np.concatenate([read_model_train_ids(model) for model in models])
    selection, overlap_note = _exclude_training_images(dataset, selection, train_ids, split)
    if overlap_note:
        notes.append(overlap_note)
    split_faults = selection.find_faults(dataset)
    notes += split_faults

    class_names = list(dict.fromkeys(name for model in models for name in model.classes))
    object_class_names = [
        name for name in list_object_classes(models[0].spec) if all(name in model.classes for model in models)
    ]
    run_scores = [
        _score_images(model, decoder, dataset, selection, object_class_names)
        for model, decoder in zip(models, decoders, strict=True)
    ]
    image_names = [scores.name for scores in run_scores[0]]
    object_counts = [[scores.object_counts for scores in image_scores] for image_scores in run_scores]
    overlaps = _stack_overlaps(models, run_scores, class_names)
    groups = selection.get_groups(dataset)
    bootstrap = Bootstrap(list(overlaps), groups)
    image_mious = compute_iou(overlaps)[..., 0]
    comparisons = []
    for first, second in combinations(range(len(models)), 2):
        miou_estimate, *class_estimates = bootstrap.estimate_differences(first, second)
        class_differences = [
            ScoreDifference(difference=estimate.value, interval=estimate.interval) for estimate in class_estimates
        ]
        object_differences = compare_objects(object_counts[first], object_counts[second], groups, object_class_names)
        comparison = RunComparison(
            a=run_names[first],
            b=run_names[second],
            difference=miou_estimate.value,
            interval=miou_estimate.interval,
            verdict=_format_conclusion(run_names[first], run_names[second], miou_estimate),
            detection_verdict=_format_detection_conclusion(
                run_names[first], run_names[second], object_differences["image_detection"]
            ),
            per_class=dict(zip(class_names, class_differences, strict=True)),
            objects=object_differences["objects"],
            image_detection=object_differences["image_detection"],
            most_different=_find_largest_differences(image_names, image_mious[first], image_mious[second]),
        )
        comparisons.append(comparison)
    run_mious = [bootstrap.estimate_scores(index)[0].value for index in range(len(models))]
    return {
        "runs": [
            {"run": name, "miou": miou, **summarize_objects(counts, groups, object_class_names)}
            for name, miou, counts in zip(run_names, run_mious, object_counts, strict=True)
        ],
        "split": selection.name,
        "images": len(selection),
        "threshold": threshold,
        "min_area": min_area or 0,
        "resampled": {"what": bootstrap.unit_name, "count": bootstrap.unit_count},
        "comparisons": comparisons,
        "split_faults": split_faults,
        "notes": notes + _collect_interval_notes(bootstrap, len(models)),
    }


def _collect_model_notes(model: TrainedModel, run_name: str) -> list[str]:
    notes = []
    if has_pretrained_weights(model.spec.model, model.spec.model_args):
        notes.append(f"{run_name} uses pretrained weights.")
    run = Run(model.source_path)
    if run.exists() and not run.read_result():
        notes.append(f"{run_name} has not finished training; its weights are from step {model.spec.step:,}.")
    return notes


def _collect_interval_notes(bootstrap: Bootstrap, run_count: int) -> list[str]:
    notes = []
    if bootstrap.unit_count < MIN_BOOTSTRAP_UNIT_COUNT:
        units = f"{bootstrap.unit_count} {bootstrap.unit_name}"
        notes.append(f"There are only {units} to resample, so the interval may be too narrow.")
    if run_count > 2:
        notes.append("The intervals are not corrected for multiple comparisons.")
    return [*notes, SEED_VARIANCE_NOTE]


def _exclude_training_images(
    dataset: PreparedDataset, selection: SampleSelection, train_ids: np.ndarray, split: str | None
) -> tuple[SampleSelection, str | None]:
    """Return ``selection`` without the images in ``train_ids``, and a note about them if there are any.

    If ``split`` is ``train`` or ``all``, the user asked for training images, so they remain.
    """
    image_ids = {name: get_image_ids(*dataset, name)[indices] for name, indices in selection.indices.items()}
    overlap_count = provenance.count_leaked_images(np.concatenate(list(image_ids.values())), train_ids)
    if not overlap_count or split in ("train", "all"):
        return selection, provenance.format_leakage_warning(overlap_count, len(selection))
    if overlap_count == len(selection):
        raise UserError(
            "Every selected image is in the training set of at least one run. "
            "Use --data or --split to select images that no run was trained on."
        )
    indices = {name: selection.indices[name][~np.isin(ids, train_ids)] for name, ids in image_ids.items()}
    note = f"Excluded {overlap_count:,} of {len(selection):,} images, because at least one run was trained on them."
    return replace(selection, indices=indices, train_overlap_count=0), note


def _score_images(
    model: TrainedModel,
    decoder: LabelDecoder,
    dataset: PreparedDataset,
    selection: SampleSelection,
    object_class_names: Sequence[str],
) -> list[ImageScores]:
    readers = make_sample_readers(model, dataset, selection)
    object_class_indices = [model.classes.index(name) for name in object_class_names]
    accumulator = MetricAccumulator(model.segmenter, readers, DEFAULT_INFERENCE_OPTIONS, object_class_indices, decoder)
    return [scores for scores, _ in accumulator.iter_image_scores(detailed=False)]


def _stack_overlaps(
    models: Sequence[TrainedModel], run_scores: Sequence[Sequence[ImageScores]], class_names: list[str]
) -> np.ndarray:
    """Return the intersections and unions, shape ``[models, images, 2, len(class_names)]``."""
    overlaps = np.zeros((len(models), len(run_scores[0]), 2, len(class_names)))
    for model, image_scores, model_overlaps in zip(models, run_scores, overlaps, strict=True):
        class_indices = [class_names.index(name) for name in model.classes]
        model_overlaps[..., class_indices] = [scores.overlaps for scores in image_scores]
    return overlaps


def _format_conclusion(first_name: str, second_name: str, estimate: Estimate) -> str:
    """Describe ``estimate``, the first run's mIoU minus the second's, in one sentence."""
    difference, interval = estimate
    subtraction = f"{first_name} minus {second_name} is {format_percent(difference)} mIoU points"
    if difference is None or not interval:
        return f"{subtraction}. A confidence interval needs at least two images or groups."
    lower, upper = interval
    if lower <= 0 <= upper:
        return f"No significant difference: {subtraction} (95% interval {format_interval(interval)})."
    if difference < 0:
        return _format_conclusion(second_name, first_name, Estimate(-difference, [-upper, -lower]))
    return (
        f"{first_name} is better than {second_name} by {format_percent(difference)} mIoU points "
        f"(95% interval {format_interval(interval)})."
    )


def _format_detection_conclusion(
    first_name: str, second_name: str, differences_by_class: Mapping[str, Mapping[str, ScoreDifference]]
) -> str:
    """Describe each significant difference in the detection rate or the false alarm rate, in one sentence each."""
    sentences = []
    for class_name, differences in differences_by_class.items():
        for rate_name, estimate in differences.items():
            difference, interval = estimate["difference"], estimate["interval"]
            if difference is None or not interval or interval[0] <= 0 <= interval[1]:
                continue
            higher_name, lower_name = (first_name, second_name) if difference > 0 else (second_name, first_name)
            sentences.append(
                f"{class_name}: the {rate_name.replace('_', ' ')} of {higher_name} is "
                f"{format_percent(abs(difference))} points higher than that of {lower_name} "
                f"(95% interval {format_interval(sorted(map(abs, interval)))})."
            )
    return " ".join(sentences) or "No significant difference in the detection rate or the false alarm rate."


def _find_largest_differences(
    image_names: Sequence[str], first_mious: np.ndarray, second_mious: np.ndarray
) -> list[ImageDifference]:
    differences = first_mious - second_mious
    magnitudes = np.nan_to_num(np.abs(differences))
    ranked_indices = np.argsort(-magnitudes, kind="stable")[:MAX_DIFFERING_IMAGE_COUNT]
    return [
        {
            "image": image_names[index],
            "a": float(first_mious[index]),
            "b": float(second_mious[index]),
            "difference": float(differences[index]),
        }
        for index in ranked_indices
        if magnitudes[index]
    ]
