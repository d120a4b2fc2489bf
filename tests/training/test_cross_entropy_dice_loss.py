"""Tests that compare ``CrossEntropyDiceLoss`` and its class weights with reference implementations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from segcore.config.schema import LossSettings
from segcore.data.manifest import Split
from segcore.training.losses import CrossEntropyDiceLoss, compute_class_weights

TRAIN_SPLIT = Split(shards=[], pixels=[70, 20, 10], pixels_where_present=[100, 100, 25], ignored=0, sizes={})


def make_criterion(**settings):
    return CrossEntropyDiceLoss(LossSettings(**settings), TRAIN_SPLIT, torch.device("cpu"))


def compute_loss(criterion, logits, labels):
    return criterion(logits, labels, criterion.compute_normalizers(labels))


def make_batch(seed):
    """Return logits and labels for five images. Half of the pixels and one whole image are ignored."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(0, 3, (5, 6, 7), generator=generator)
    labels[torch.rand(labels.shape, generator=generator) < 0.5] = 255
    labels[3] = 255
    return torch.randn(5, 3, 6, 7, generator=generator, requires_grad=True), labels


def compute_reference_dice_loss(logits, labels):
    image_losses = []
    for probabilities, mask in zip(logits.softmax(1), labels, strict=True):
        dice_scores = []
        for class_index in mask[mask != 255].unique():
            is_class = mask == class_index
            intersection = probabilities[class_index][is_class].sum()
            predicted_area = probabilities[class_index][mask != 255].sum()
            dice_scores.append(2 * intersection / (predicted_area + is_class.sum()))
        if dice_scores:
            image_losses.append(1 - sum(dice_scores) / len(dice_scores))
    return sum(image_losses) / len(image_losses)


@pytest.mark.parametrize("scheme", ["none", "inverse-log", "inverse-root", "median-frequency"])
@pytest.mark.parametrize("keep_areas", [0, 1])
def test_loss_without_dice_equals_weighted_cross_entropy(scheme, keep_areas):
    logits, labels = make_batch(0)
    weights = torch.tensor(compute_class_weights(LossSettings(class_weights=scheme), TRAIN_SPLIT)).float()
    logit_offsets = keep_areas * weights.where(weights > 0, 1).log()[:, None, None]
    expected = F.cross_entropy(logits + logit_offsets, labels, weights, ignore_index=255)
    criterion = make_criterion(class_weights=scheme, dice=0, keep_areas=keep_areas)
    torch.testing.assert_close(compute_loss(criterion, logits, labels), expected)


def test_dice_term_averages_over_classes_present_in_each_image():
    logits, labels = make_batch(1)
    actual = compute_loss(make_criterion(dice=1), logits, labels)
    expected = compute_loss(make_criterion(dice=0), logits, labels) + compute_reference_dice_loss(logits, labels)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


@given(st.integers(0, 99), st.integers(2, 5))
def test_micro_batch_losses_sum_to_batch_loss(seed, micro_batch_count):
    logits, labels = make_batch(seed)
    criterion = make_criterion(dice=1)
    logit_chunks = logits.tensor_split(micro_batch_count)
    label_chunks = labels.tensor_split(micro_batch_count)
    normalizers = sum(criterion.compute_normalizers(chunk) for chunk in label_chunks)
    losses = [criterion(*chunks, normalizers) for chunks in zip(logit_chunks, label_chunks, strict=True)]
    torch.testing.assert_close(sum(losses), compute_loss(criterion, logits, labels))


def test_fully_ignored_batch_has_zero_loss_and_gradient():
    logits, labels = make_batch(0)
    loss = compute_loss(make_criterion(dice=1), logits, torch.full_like(labels, 255))
    loss.backward()
    assert loss == 0
    assert (logits.grad == 0).all()


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("inverse-log", 1 / np.log([1.8, 1.3, 1.2])),
        ("inverse-root", np.array([0.7, 0.2, 0.1]) ** -0.5),
        ("median-frequency", [0.4 / 0.7, 2, 1]),
    ],
)
def test_class_weights_match_formula(scheme, expected):
    assert compute_class_weights(LossSettings(class_weights=scheme), TRAIN_SPLIT) == pytest.approx(expected)
