"""The dispute score, which ranks images by how likely their labels are to be wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from segcore.evaluation.scoring import ScoredSample
from segcore.labels import IGNORE_INDEX
from segcore.metrics import describe_empty_prediction

BOUNDARY_TOLERANCE_PIXELS = 3  # Two careful annotations of one boundary may differ by this much.
SMOOTHING_PIXELS = 30  # This is added to denominators, so a class of this area in an image gets half the weight.
MIN_RELIABILITY = 0.25
MIN_DISPUTE_CUTOFF = 0.1
CUTOFF_MEDIAN_FACTOR = 3
MIN_ASSESSING_IOU = 0.5  # Below this score, a disagreement is more likely to be the model's error than the label's.


def compute_dispute_cutoff(dispute_scores: Sequence[float], pixel_metrics: Mapping[str, Any]) -> float | None:
    """Return the score from which an image is listed, or None if the model is too inaccurate to assess labels.

    The median score reflects the model's own errors, so the cut-off rises with it.
    """
    positive_class_name = pixel_metrics["object"]
    iou = pixel_metrics["per_class_iou"][positive_class_name] if positive_class_name else pixel_metrics["miou"]
    if iou is None or iou < MIN_ASSESSING_IOU or describe_empty_prediction(pixel_metrics):
        return None
    return max(MIN_DISPUTE_CUTOFF, CUTOFF_MEDIAN_FACTOR * float(np.median(dispute_scores)))


def compute_dispute_score(scored: ScoredSample, unions: np.ndarray, decoded_labels: np.ndarray) -> float:
    """Return the fraction of each class's union where the model contradicts the label, averaged over the classes.

    If ``scored`` has probabilities, each pixel is weighted by the model's confidence. The result is between 0 and 1.

    Args:
        scored: The sample and its prediction.
        unions: The pixel count of each class's union, shape ``[C]``.
        decoded_labels: The prediction after ``threshold`` and ``min_area``. Pixels that they changed do not count.
    """
    device = scored.labels.device
    labels = scored.labels.flatten()
    ground_truth = torch.from_numpy(scored.sample.mask.copy()).to(device).flatten()
    argmax_labels = scored.labels.cpu().numpy()
    disagreement_mask = find_disagreement_mask(scored.sample.mask, argmax_labels) & (decoded_labels == argmax_labels)
    pixel_indices = torch.from_numpy(np.flatnonzero(disagreement_mask)).to(device)
    true_classes = ground_truth[pixel_indices].long()
    predicted_classes = labels[pixel_indices].long()

    if scored.probabilities is None:
        weights = torch.ones(len(pixel_indices), device=device)
    else:
        probabilities = scored.probabilities.flatten(1)
        margins = probabilities[predicted_classes, pixel_indices] - probabilities[true_classes, pixel_indices]
        reliabilities = _estimate_class_reliabilities(probabilities, labels)
        weights = margins**2 * torch.minimum(reliabilities[true_classes], reliabilities[predicted_classes])

    false_negatives = torch.bincount(true_classes, weights, len(unions)).cpu().numpy()
    false_positives = torch.bincount(predicted_classes, weights, len(unions)).cpu().numpy()
    class_scores = (false_negatives + false_positives) / (unions + SMOOTHING_PIXELS)
    return float(np.sum(class_scores) / max(np.count_nonzero(unions), 1))


def _estimate_class_reliabilities(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return a weight for each class, from the IoU that the model expects under its ``probabilities`` ``[C, pixels]``.

    If the model is uncertain about a class or does not detect it at all, the error is more likely the model's than
    the label's, so the class gets a lower weight.
    """
    class_count = len(probabilities)
    intersections = torch.bincount(labels, probabilities.amax(dim=0), class_count)
    unions = torch.bincount(labels, minlength=class_count) + probabilities.sum(dim=1) - intersections
    expected_ious = intersections / (unions + SMOOTHING_PIXELS)
    return MIN_RELIABILITY + (1 - MIN_RELIABILITY) * expected_ious


def find_disagreement_mask(ground_truth: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """Return where the two label maps differ, excluding boundary shifts of up to ``BOUNDARY_TOLERANCE_PIXELS``."""
    is_different = (ground_truth != prediction) & (ground_truth != IGNORE_INDEX)
    kernel_size = 2 * BOUNDARY_TOLERANCE_PIXELS + 1
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    is_unmatched = np.zeros(ground_truth.shape, bool)
    for labels, other_labels in ((ground_truth, prediction), (prediction, ground_truth)):
        for label in np.unique(labels[is_different]):
            neighborhood = cv2.dilate((other_labels == label).view(np.uint8), kernel)
            is_unmatched |= (labels == label) & (neighborhood == 0)
    return is_unmatched & is_different
