"""Tests of tiled inference."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import segcore
from segcore.inference.tiling import stitch_tile_labels
from tests.fixtures.samples import make_block_mask, make_image_from_mask


@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from([32, 45, 64, 100]))
def test_stitching_equals_weighted_sum_over_whole_image(height, width, tile_size):
    expected_scores = torch.zeros(3, height, width)
    overlap = tile_size - max(tile_size * 3 // 4 // 32 * 32, tile_size // 2)
    offsets = torch.arange(tile_size)
    weights = (torch.minimum(offsets + 0.5, tile_size - 0.5 - offsets) / overlap).clamp(max=1) ** 3

    def score_tile(rows, columns):
        scores = torch.rand(expected_scores[:, rows, columns].shape)
        expected_scores[:, rows, columns] += scores * weights[: scores.shape[1], None] * weights[: scores.shape[2]]
        return scores

    torch.manual_seed(0)
    labels = stitch_tile_labels(score_tile, height, width, tile_size, torch.device("cpu"))
    assert expected_scores.sum(0).min() > 0
    assert (labels == expected_scores.argmax(0)).float().mean() > 0.999


def test_tiled_prediction_matches_untiled_prediction(trained):
    model = segcore.load(trained["run"], precision="fp32")
    image = make_image_from_mask(make_block_mask(0, (900, 1100)))
    assert (model.predict(image, tile=512) == model.predict(image)).mean() > 0.9995
