"""Loss functions.

Each loss is a sum over images, divided by normalizers of the global batch. The gradient is therefore the same however
that batch is split over workers and micro-batches.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from segcore.config.sections import LossSettings
from segcore.data.manifest import Split
from segcore.errors import UserError
from segcore.labels import IGNORE_INDEX
from segcore.runtime.histogram import sum_by_bin

DICE_BETA = 0.5  # The Tversky index with this β is the Dice score.


def compute_class_weights(settings: LossSettings, train: Split) -> np.ndarray:
    """Return one weight per class, from the pixel counts of ``train``, by the method ``settings.class_weights``."""
    pixel_counts = np.array(train.pixels, dtype=np.float64)
    match settings.class_weights:
        case "inverse-log":
            return 1 / np.log(1.1 + pixel_counts / pixel_counts.sum())
        case "inverse-root" | "inverse-fourth-root":
            exponent = -0.5 if settings.class_weights == "inverse-root" else -0.25
            return np.maximum(pixel_counts / pixel_counts.sum(), settings.least_share) ** exponent
        case "median-frequency":  # As in Eigen and Fergus, a class's frequency is over the images that contain it.
            frequencies = pixel_counts / np.maximum(train.pixels_where_present, 1)
            is_present = pixel_counts > 0
            median = np.median(frequencies[is_present])
            return np.divide(median, frequencies, out=np.zeros_like(pixel_counts), where=is_present)
        case "none":
            return np.ones_like(pixel_counts)


class Criterion(Protocol):
    """The training loss, for ``logits`` of shape ``[N, C, H, W]`` and int64 ``labels`` of shape ``[N, H, W]``."""

    def compute_normalizers(self, labels: Tensor) -> Tensor:
        """Return the contribution of ``labels`` to the normalizers, which the loop sums over the global batch."""

    def __call__(self, logits: Tensor, labels: Tensor, normalizers: Tensor) -> Tensor:
        """Return these images' term of the global batch's loss. If no pixel is labeled, it is zero rather than NaN."""


class CrossEntropyDiceLoss:
    """Weighted cross-entropy with an optional focal factor, plus optional soft Dice and Tversky terms."""

    def __init__(self, settings: LossSettings, train: Split, device: torch.device) -> None:
        self._focal_gamma = settings.focal
        class_weights = torch.tensor(compute_class_weights(settings, train), dtype=torch.float32, device=device)
        self._weight_by_label = F.pad(class_weights, (0, IGNORE_INDEX + 1 - len(class_weights)))
        # Weighted cross-entropy is minimal where a probability is proportional to weight × the true probability.
        # Computing it on probabilities that are multiplied by the weights keeps the network's probabilities calibrated.
        self._probability_scales = class_weights.where(class_weights > 0, 1) ** settings.keep_areas
        self._should_scale_probabilities = settings.keep_areas > 0 and settings.class_weights != "none"
        tversky_terms = [(settings.dice, DICE_BETA), (settings.tversky, settings.tversky_misses)]
        self._tversky_terms = [(weight, beta) for weight, beta in tversky_terms if weight]
        self._false_positive_area = settings.false_positive_area
        self._false_positive_weight = settings.dice if settings.false_positive_area else 0

    def compute_normalizers(self, labels: Tensor) -> Tensor:
        """Return the total class weight of the labeled pixels, and the number of labeled images."""
        return torch.stack([self._weight_by_label.take(labels).sum(), _count_labeled_images(labels)])

    def __call__(self, logits: Tensor, labels: Tensor, normalizers: Tensor) -> Tensor:
        total_weight, image_count = normalizers.clamp(min=1e-12).unbind()
        log_probs = logits.to(torch.float32, memory_format=torch.contiguous_format).log_softmax(dim=1).flatten(2)
        probs = log_probs.exp()
        labels = labels.flatten(1)
        targets = labels.masked_fill(labels == IGNORE_INDEX, 0)  # Every target is a valid class index.
        target_log_probs = log_probs.gather(1, targets[:, None])[:, 0]

        loss = self._sum_cross_entropy(target_log_probs, probs, labels, targets) / total_weight
        if self._tversky_terms:
            areas = _compute_soft_areas(target_log_probs, probs, labels, targets)
            for weight, beta in self._tversky_terms:
                loss = loss + weight * _compute_tversky_loss(areas, beta).sum() / image_count
            if self._false_positive_weight:
                image_losses = _compute_false_positive_loss(areas, self._false_positive_area)
                loss = loss + self._false_positive_weight * image_losses.sum() / image_count
        return loss

    def _sum_cross_entropy(self, target_log_probs: Tensor, probs: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        if self._should_scale_probabilities:
            target_log_probs = target_log_probs + self._probability_scales.log().take(targets)
            target_log_probs = target_log_probs - (probs * self._probability_scales[:, None]).sum(dim=1).log()
        pixel_weights = self._weight_by_label.take(labels)
        if self._focal_gamma:
            pixel_weights = pixel_weights * (1 - target_log_probs.exp()).clamp(min=1e-6) ** self._focal_gamma
        return -(pixel_weights * target_log_probs).sum()


class CustomLoss:
    """The user's loss: a function, module or class that maps ``(logits, labels)`` to a mean over the images."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor], device: torch.device) -> None:
        self.function: Any = function() if inspect.isclass(function) else function
        if isinstance(self.function, torch.nn.Module):
            self.function = copy.deepcopy(self.function).to(device)

    def compute_normalizers(self, labels: Tensor) -> Tensor:
        return _count_labeled_images(labels)[None]

    def __call__(self, logits: Tensor, labels: Tensor, normalizers: Tensor) -> Tensor:
        image_count = _count_labeled_images(labels)
        # Most losses are NaN if no pixel is labeled. The labels are then set to 0, and `image_count` zeroes the loss.
        labels = labels * (image_count > 0)
        loss = self.function(logits.to(torch.float32, memory_format=torch.contiguous_format), labels)
        if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
            raise UserError("The function given as loss= must return a scalar tensor that is computed from the logits.")
        return loss * image_count / normalizers[0].clamp(min=1)


class _SoftAreas(NamedTuple):
    """Areas in pixels for each image and class, shape ``[N, C]``. A prediction counts with its probability."""

    intersection: Tensor
    target: Tensor
    predicted: Tensor


def _count_labeled_images(labels: Tensor) -> Tensor:
    return (labels != IGNORE_INDEX).flatten(1).any(dim=1).sum()


def _compute_soft_areas(target_log_probs: Tensor, probs: Tensor, labels: Tensor, targets: Tensor) -> _SoftAreas:
    """Sum the areas of the labeled pixels. ``probs`` has shape ``[N, C, pixels]``, and the others ``[N, pixels]``.

    The sums are indexed by class, because one-hot labels would add several passes over a tensor the size of ``probs``.
    """
    class_count = probs.shape[1]
    is_labeled = (labels != IGNORE_INDEX).float()
    intersection = sum_by_bin(target_log_probs.exp() * is_labeled, targets, class_count)
    target_area = sum_by_bin(is_labeled, targets, class_count)
    predicted_area = (probs * is_labeled[:, None]).sum(dim=2)
    return _SoftAreas(intersection, target_area, predicted_area)


def _compute_tversky_loss(areas: _SoftAreas, beta: float) -> Tensor:
    """Return one minus the soft Tversky index of each image, averaged over the classes in its labels.

    ``beta`` is the cost of a false negative, and ``1 - beta`` is the cost of a false positive.
    """
    numerator = 2 * areas.intersection
    denominator = 2 * (1 - beta) * areas.predicted + 2 * beta * areas.target
    class_losses = 1 - numerator / denominator.clamp(min=1)
    is_present = areas.target > 0
    return (class_losses * is_present).sum(dim=1) / is_present.sum(dim=1).clamp(min=1)


def _compute_false_positive_loss(areas: _SoftAreas, smoothing_area: float) -> Tensor:
    """Return one minus the smoothed Dice score of the classes that each image does not contain.

    Cross-entropy is a mean over the pixels, so it barely penalizes a small false positive. This term weighs one like a
    missed object, whose Dice loss is averaged with that of the background and is therefore at most one half.
    """
    absent_area = (areas.predicted * (areas.target == 0)).sum(dim=1)
    return 0.5 * absent_area / (absent_area + smoothing_area)
