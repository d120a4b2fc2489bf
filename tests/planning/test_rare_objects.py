"""Tests of which datasets count as rare objects on a background."""

import numpy as np
import pytest

from segcore.data.mask_statistics import RECORD_DTYPE
from segcore.planning.rare_objects import find_rare_objects


def find_objects_in_areas(areas_by_image):
    """Call ``find_rare_objects`` for images that have the given pixel count of each class."""
    areas = np.array(areas_by_image)
    rows, labels = np.nonzero(areas)
    records = np.zeros(len(rows), RECORD_DTYPE)
    records["row"] = rows
    records["label"] = labels
    records["area"] = areas[rows, labels]
    return find_rare_objects(records, areas.sum(axis=0).tolist())


@pytest.mark.parametrize(
    ("areas_by_image", "expected_image_count"),
    [
        pytest.param([[1000, 0]] * 9 + [[700, 300]], 1, id="mostly-empty"),
        pytest.param([[995, 5]] * 10, 10, id="tiny-objects"),
        pytest.param([[500, 500, 0, 0]] * 8 + [[500, 490, 10, 0], [500, 490, 0, 10]], 2, id="defects-on-part"),
    ],
)
def test_rare_objects_are_found(areas_by_image, expected_image_count):
    assert find_objects_in_areas(areas_by_image).image_count == expected_image_count


@pytest.mark.parametrize(
    "areas_by_image",
    [
        pytest.param([[900, 100]] * 10, id="frequent-objects"),
        pytest.param([[300, 300, 400, 0]] * 9 + [[300, 300, 390, 10]], id="scene-with-rare-class"),
        pytest.param([[1000, 0]] * 10, id="no-objects"),
    ],
)
def test_other_datasets_have_no_rare_objects(areas_by_image):
    assert find_objects_in_areas(areas_by_image) is None
