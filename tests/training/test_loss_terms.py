"""Tests of the class weights, the focal factor and the Tversky term of the built-in loss."""

import pytest
import torch
from torch.nn import functional as F

from segcore.config.sections import LossSettings
from segcore.data.manifest import Split
from segcore.labels import IGNORE_INDEX
from segcore.training.losses import CrossEntropyDiceLoss

CLASS_PIXEL_COUNTS = [900, 100]


def compute_loss(logits, labels, **settings):
    split = Split(shards=[], pixels=CLASS_PIXEL_COUNTS, pixels_where_present=CLASS_PIXEL_COUNTS, ignored=0, sizes={})
    criterion = CrossEntropyDiceLoss(LossSettings(**settings), split, torch.device("cpu"))
    return criterion(logits, labels, criterion.compute_normalizers(labels))


def make_partly_ignored_batch():
    """Return logits and labels whose first row is ignored, and the other rows' probabilities and one-hot labels."""
    torch.manual_seed(0)
    logits = torch.randn(1, 2, 6, 6)
    labels = torch.randint(2, (1, 6, 6))
    labels[0, 0] = IGNORE_INDEX
    probabilities = logits.softmax(1)[0, :, 1:]
    one_hot = F.one_hot(labels[0, 1:]).movedim(-1, 0)
    return logits, labels, probabilities, one_hot


@pytest.mark.parametrize(("keep_areas", "expected_probability"), [(1, 0.3), (0, 0.5625)])
def test_keep_areas_calibrates_probabilities_despite_class_weights(keep_areas, expected_probability):
    """Ten pixels share their logits. Three belong to the rare class, whose weight is three times the other's."""
    labels = (torch.arange(10) < 3).long().view(1, 1, 10)
    logits = torch.zeros(1, 2, 1, 1, requires_grad=True)
    optimizer = torch.optim.SGD([logits], lr=1)
    for _ in range(60):
        optimizer.zero_grad()
        compute_loss(logits.expand(1, 2, 1, 10), labels, dice=0, keep_areas=keep_areas).backward()
        optimizer.step()
    assert logits.softmax(1)[0, 1].item() == pytest.approx(expected_probability, abs=1e-3)


def test_focal_loss_matches_published_formula():
    logits, labels, probabilities, one_hot = make_partly_ignored_batch()
    target_probabilities = (probabilities * one_hot).sum(0)
    expected = (-((1 - target_probabilities) ** 2) * target_probabilities.log()).mean()
    actual = compute_loss(logits, labels, class_weights="none", dice=0, focal=2)
    assert actual.item() == pytest.approx(expected.item())


def test_tversky_term_matches_published_formula():
    logits, labels, probabilities, one_hot = make_partly_ignored_batch()
    true_positives = (probabilities * one_hot).sum((1, 2))
    false_positives = (probabilities * (1 - one_hot)).sum((1, 2))
    false_negatives = ((1 - probabilities) * one_hot).sum((1, 2))
    tversky_index = true_positives / (true_positives + 0.3 * false_positives + 0.7 * false_negatives)
    with_term = compute_loss(logits, labels, class_weights="none", dice=0, tversky=1)
    without_term = compute_loss(logits, labels, class_weights="none", dice=0)
    assert (with_term - without_term).item() == pytest.approx((1 - tversky_index).mean().item(), rel=1e-5)


@pytest.mark.parametrize(("true_label", "expected"), [(0, 0.25), (1, 0), (IGNORE_INDEX, 0)])
def test_false_positive_term_penalizes_only_absent_classes(true_label, expected):
    """Four pixels are predicted as class 1, and have ``true_label``."""
    predictions = torch.zeros(1, 8, 8, dtype=torch.int64)
    predictions[0, :2, :2] = 1
    logits = 30.0 * F.one_hot(predictions).movedim(-1, 1)
    labels = predictions * true_label
    difference = compute_loss(logits, labels, false_positive_area=4) - compute_loss(logits, labels)
    assert difference.item() == pytest.approx(expected, abs=1e-5)
