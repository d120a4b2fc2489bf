"""The per-class statistics of a mask match a direct computation on its pixels."""

import cv2
import numpy as np
import pytest

from segcore.data.mask_statistics import PERIMETER_PER_EDGE, compute_width, measure_mask

HEIGHT = 720
WIDTH = 730
MIN_OBJECT_AREA = 4


def compute_perimeter(region):
    edge_count = np.count_nonzero(np.diff(region, axis=0)) + np.count_nonzero(np.diff(region, axis=1))
    return PERIMETER_PER_EDGE * edge_count


def compute_min_object_width(region):
    label_count, component_map = cv2.connectedComponents(region.view(np.uint8))
    components = (component_map == label for label in range(1, label_count))
    return min(
        compute_width(component.sum(), compute_perimeter(component))
        for component in components
        if component.sum() >= MIN_OBJECT_AREA
    )


@pytest.mark.parametrize("seed", range(5))
def test_mask_statistics_match_pixelwise_computation(seed):
    rng = np.random.default_rng(seed)
    blocks = rng.choice(np.uint8([0, 0, 1, 2, 255]), (9, 11))
    mask = cv2.resize(blocks, (WIDTH, HEIGHT), interpolation=cv2.INTER_NEAREST)
    cv2.line(mask, *rng.integers(0, HEIGHT, (2, 2)).tolist(), 1)

    for record in measure_mask(mask):
        region = mask == record["label"]
        centroid_x = np.nonzero(region)[1].mean() + 0.5
        assert record["area"] == region.sum()
        assert record["outline"] == pytest.approx(compute_perimeter(region))
        assert record["x"] == pytest.approx(centroid_x / WIDTH - 0.5, abs=1e-3)
        assert record["thinnest"] == pytest.approx(compute_min_object_width(region), rel=2e-3)
