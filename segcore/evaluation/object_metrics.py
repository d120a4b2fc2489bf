"""Aggregates the object counts of images into object scores and image detection rates, with confidence intervals."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np

from segcore.evaluation.bootstrap import Bootstrap, Estimate, estimate_proportions
from segcore.evaluation.object_matching import MIN_MATCH_IOU, SIZE_BIN_MIN_AREAS, ObjectCounts
from segcore.evaluation.result_types import DetectionRates, ObjectScores, ObjectSummary, ScoreDifference, SizeRecall
from segcore.inference.thresholding import LabelDecoder
from segcore.runs.checkpoint_format import ModelSpec

OBJECT_SCORE_NAMES = ("precision", "recall", "f1")
DETECTION_RATE_NAMES = ("detection_rate", "false_alarm_rate")
_RATIO_NAMES = (*OBJECT_SCORE_NAMES, *DETECTION_RATE_NAMES)


def list_object_classes(spec: ModelSpec) -> dict[str, int]:
    """Return the index of each class that has objects, by name. These are all classes but the background."""
    background_label = LabelDecoder.from_spec(spec).background_label
    return {name: index for index, name in enumerate(spec.names) if index != background_label}


def summarize_objects(
    image_counts: Sequence[ObjectCounts], groups: Sequence[str | None], class_names: Sequence[str]
) -> ObjectSummary:
    """Return the scores of ``class_names``, which are the classes that ``image_counts`` were counted for."""
    ratio_terms = _build_ratio_terms(image_counts)
    totals = ratio_terms.sum(axis=0)
    estimates = estimate_proportions(ratio_terms.reshape(len(image_counts), 2, -1), groups)
    objects = {}
    image_detection = {}
    for index, class_estimates in enumerate(batched(estimates, totals.shape[-1])):
        precision, recall, jaccard, detection, false_alarm, *size_recalls = class_estimates
        predicted_count, true_count, _, positive_count, negative_count, *size_counts = totals[1, index].tolist()
        f1 = _convert_jaccard_to_f1(jaccard)
        objects[class_names[index]] = ObjectScores(
            # As for pixels, a labeled class that is never predicted has precision 0.
            precision=0.0 if true_count and not predicted_count else precision.value,
            precision_interval=precision.interval,
            recall=recall.value,
            recall_interval=recall.interval,
            f1=f1.value,
            f1_interval=f1.interval,
            true_objects=true_count,
            predicted_objects=predicted_count,
            matched_objects=int(totals[0, index, 0]),
            recall_by_size=_build_size_recalls(size_recalls, size_counts),
        )
        image_detection[class_names[index]] = _build_rates(detection, false_alarm, positive_count, negative_count)
    f1_scores = [scores["f1"] for scores in objects.values() if scores["f1"] is not None]
    return {
        "objects": objects,
        "mean_object_f1": float(np.mean(f1_scores)) if f1_scores else None,
        "object_match_iou": MIN_MATCH_IOU,
        "image_detection": image_detection,
        "images_without_objects": count_images_without_objects(image_counts),
    }


def count_images_without_objects(image_counts: Sequence[ObjectCounts]) -> int:
    return sum(counts.is_labeled and not counts.true_by_size.any() for counts in image_counts)


def estimate_detection_rates(
    is_positive: np.ndarray, is_negative: np.ndarray, has_alarm: np.ndarray, groups: Sequence[str | None]
) -> DetectionRates:
    """Return the fractions of the positive and of the negative images that have an alarm. Masks are ``[images]``."""
    terms = _build_detection_terms(is_positive, is_negative, has_alarm)
    detection, false_alarm = estimate_proportions(terms, groups)
    return _build_rates(detection, false_alarm, int(is_positive.sum()), int(is_negative.sum()))


def compare_objects(
    first_counts: Sequence[ObjectCounts],
    second_counts: Sequence[ObjectCounts],
    groups: Sequence[str | None],
    class_names: Sequence[str],
) -> dict[str, Any]:
    """Return ``objects`` and ``image_detection`` as the first run's scores minus the second's, on the same images."""
    run_terms = []
    for image_counts in (first_counts, second_counts):
        terms = _build_ratio_terms(image_counts)[..., : len(_RATIO_NAMES)]
        # F1 is twice the matches, divided by the union plus the matches.
        f1_terms = terms[..., _RATIO_NAMES.index("f1")]
        f1_terms += f1_terms[:, :1].copy()
        run_terms.append(terms.reshape(len(image_counts), 2, -1))
    _, *estimates = Bootstrap(run_terms, groups).estimate_differences(0, 1)
    objects = {}
    image_detection = {}
    for class_name, class_estimates in zip(class_names, batched(estimates, len(_RATIO_NAMES)), strict=True):
        differences = {
            name: ScoreDifference(difference=estimate.value, interval=estimate.interval)
            for name, estimate in zip(_RATIO_NAMES, class_estimates, strict=True)
        }
        objects[class_name] = {name: differences[name] for name in OBJECT_SCORE_NAMES}
        image_detection[class_name] = {name: differences[name] for name in DETECTION_RATE_NAMES}
    return {"objects": objects, "image_detection": image_detection}


def _build_ratio_terms(image_counts: Sequence[ObjectCounts]) -> np.ndarray:
    """Return each image's numerators and denominators, shape ``[images, 2, C, ratios]``.

    The ratios are those of ``_RATIO_NAMES``, followed by the recall of each size bin. F1 is represented by the
    Jaccard index of the objects, which unlike F1 is a binomial proportion.
    """
    true_by_size, matched_by_size, predicted, is_labeled = map(np.array, zip(*image_counts, strict=True))
    true = true_by_size.sum(axis=-1)
    matched = matched_by_size.sum(axis=-1)
    numerators = np.stack([matched, matched, matched], axis=-1)
    denominators = np.stack([predicted, true, true + predicted - matched], axis=-1)
    object_terms = np.stack([numerators, denominators], axis=1)
    detection_terms = _build_detection_terms(true > 0, (true == 0) & is_labeled[:, None], predicted > 0)
    size_terms = np.stack([matched_by_size, true_by_size], axis=1)
    return np.concatenate([object_terms, detection_terms, size_terms], axis=-1)


def _build_detection_terms(is_positive: np.ndarray, is_negative: np.ndarray, has_alarm: np.ndarray) -> np.ndarray:
    """Map masks ``[images, ...]`` to the terms of the two ``DETECTION_RATE_NAMES``, shape ``[images, 2, ..., 2]``."""
    denominators = np.stack([is_positive, is_negative], axis=-1)
    return np.stack([denominators & has_alarm[..., None], denominators], axis=1).astype(np.int64)


def _convert_jaccard_to_f1(jaccard: Estimate) -> Estimate:
    if jaccard.value is None or jaccard.interval is None:
        return jaccard
    value, lower, upper = (2 * bound / (1 + bound) for bound in (jaccard.value, *jaccard.interval))
    return Estimate(value, [lower, upper])


def _build_size_recalls(estimates: Sequence[Estimate], true_counts: Sequence[int]) -> list[SizeRecall]:
    max_areas = [*(area - 1 for area in SIZE_BIN_MIN_AREAS[1:]), None]
    return [
        SizeRecall(min_area=min_area, max_area=max_area, true_objects=count, recall=recall, recall_interval=interval)
        for min_area, max_area, count, (recall, interval) in zip(
            SIZE_BIN_MIN_AREAS, max_areas, true_counts, estimates, strict=True
        )
    ]


def _build_rates(
    detection: Estimate, false_alarm: Estimate, positive_count: int, negative_count: int
) -> DetectionRates:
    return {
        "detection_rate": detection.value,
        "detection_rate_interval": detection.interval,
        "false_alarm_rate": false_alarm.value,
        "false_alarm_rate_interval": false_alarm.interval,
        "positive_images": positive_count,
        "negative_images": negative_count,
    }
