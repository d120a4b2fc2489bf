import torch
from hypothesis import given
from hypothesis import strategies as st

from segcore.distillation.labeler import compute_pseudo_labels
from segcore.labels import IGNORE_INDEX


def test_pixel_below_min_confidence_is_ignored():
    foreground = torch.tensor([[0.95, 0.9, 0.85, 0.6, 0.1]])
    labels = compute_pseudo_labels(torch.stack([1 - foreground, foreground]), min_confidence=0.8)
    assert labels.tolist() == [[1, 1, 1, IGNORE_INDEX, 0]]


@given(seed=st.integers(0, 1000), min_confidence=st.floats(0, 1))
def test_confident_half_of_each_class_is_kept(seed, min_confidence):
    probabilities = torch.randn(4, 9, 7, generator=torch.Generator().manual_seed(seed)).softmax(dim=0)
    labels = compute_pseudo_labels(probabilities, min_confidence)
    for label in range(4):
        assert 2 * (labels == label).sum() >= (probabilities.argmax(dim=0) == label).sum()
