"""Pixel metrics, computed from a confusion matrix whose rows are true classes and whose columns are predictions.

A matrix may have one extra column, for the pixels that have no predicted class. They count as false negatives.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from segcore.labels import find_positive_class


def count_overlaps(confusion_matrix: np.ndarray) -> np.ndarray:
    """Return the pixel counts of each class's intersection and union, shape ``[2, C]``."""
    intersections = confusion_matrix.diagonal()
    unions = confusion_matrix.sum(axis=1) + confusion_matrix.sum(axis=0)[: len(intersections)] - intersections
    return np.stack([intersections, unions])


def compute_iou(overlaps: np.ndarray) -> np.ndarray:
    """Compute the mean IoU and the IoU of each class.

    Args:
        overlaps: Intersections and unions, shape ``[..., 2, C]``.

    Returns:
        An array of shape ``[..., 1 + C]`` with the mean first. A class whose union is empty is NaN, and is excluded
        from the mean.
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        class_ious = overlaps[..., 0, :] / overlaps[..., 1, :]
    mean_iou = compute_nanmean(class_ious, axis=-1)
    return np.concatenate([mean_iou[..., None], class_ious], axis=-1)


def compute_nanmean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return ``np.nanmean(values, axis)``, without its warning when all values are NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=axis) / (~np.isnan(values)).sum(axis=axis)


def convert_nan_to_none(value: float | np.ndarray) -> float | None:
    """Return a scalar as a JSON-serializable float, or None if it is NaN."""
    return None if math.isnan(value) else float(value)


def build_class_scores(class_names: Sequence[str], scores: np.ndarray) -> dict[str, float | None]:
    """Map each class name to its entry of ``scores``, with None for NaN."""
    return {name: convert_nan_to_none(score) for name, score in zip(class_names, scores, strict=True)}


def compute_metrics(
    class_names: Sequence[str], confusion_matrix: list[list[int]], positive_class: int | None = None
) -> dict[str, Any]:
    """Compute the per-class and mean scores, as fractions.

    A class that occurs in neither the labels nor the predictions scores None, and is excluded from the means.

    Args:
        class_names: The name of each class, by index.
        confusion_matrix: Pixel counts, indexed by true class and then by predicted class.
        positive_class: The index of the positive class if there are two classes. By default it is inferred from
            ``class_names`` and ``confusion_matrix``.
    """
    matrix = np.array(confusion_matrix, dtype=np.float64)
    true_positives = matrix.diagonal()
    true_areas = matrix.sum(axis=1)
    predicted_areas = matrix.sum(axis=0)[: len(matrix)]
    if positive_class is None:
        positive_class = find_positive_class(class_names, true_areas.tolist())

    ious = compute_iou(count_overlaps(matrix))
    with np.errstate(invalid="ignore", divide="ignore"):
        # A labeled class that is never predicted has precision 0, because excluding it would inflate the mean.
        precisions = np.where((predicted_areas == 0) & (true_areas > 0), 0, true_positives / predicted_areas)
        recalls = true_positives / true_areas
        f1_scores = 2 * true_positives / (true_areas + predicted_areas)
        area_ratios = np.where(true_areas > 0, predicted_areas / true_areas, np.nan)
        pixel_accuracy = true_positives.sum() / matrix.sum()
    mean_recall = convert_nan_to_none(compute_nanmean(recalls))
    return {
        "miou": convert_nan_to_none(ious[0]),
        "pixel_accuracy": convert_nan_to_none(pixel_accuracy),
        "mean_accuracy": mean_recall,
        "mean_precision": convert_nan_to_none(compute_nanmean(precisions)),
        "mean_recall": mean_recall,
        "mean_f1": convert_nan_to_none(compute_nanmean(f1_scores)),
        "per_class_iou": build_class_scores(class_names, ious[1:]),
        "per_class_precision": build_class_scores(class_names, precisions),
        "per_class_recall": build_class_scores(class_names, recalls),
        "per_class_f1": build_class_scores(class_names, f1_scores),
        "per_class_area_ratio": build_class_scores(class_names, area_ratios),
        "object": None if positive_class is None else class_names[positive_class],
        "confusion_matrix": [row[: len(matrix)] for row in confusion_matrix],
    }


def describe_empty_prediction(metrics: Mapping[str, Any]) -> str | None:
    """Return a warning if ``metrics``, from ``compute_metrics``, show that one class is predicted for every pixel."""
    matrix = np.array(metrics["confusion_matrix"])
    predicted_classes = np.flatnonzero(matrix.sum(axis=0))
    true_classes = np.flatnonzero(matrix.sum(axis=1))
    if len(predicted_classes) != 1 or len(true_classes) < 2:
        return None
    class_name = list(metrics["per_class_iou"])[predicted_classes[0]]
    return (
        f"The model predicts {class_name} for every pixel, so it has not learned the other classes. "
        "Train for more steps; for rare classes, also try loss.keep_areas=0."
    )
