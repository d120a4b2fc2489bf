from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from segcore.errors import UserError
from segcore.inference.thresholding import LabelDecoder
from segcore.labels import IGNORE_INDEX


def create_decoder(min_area, names=("background", "a", "b"), positive_class=None):
    return LabelDecoder.from_spec(SimpleNamespace(names=names, positive_class=positive_class), min_area=min_area)


def make_random_labels(generator):
    size = generator.integers(1, 30, 2)
    return generator.choice(np.uint8([0, 1, 2, IGNORE_INDEX]), size, p=generator.dirichlet([4, 4, 2, 1]))


@pytest.mark.parametrize(
    ("names", "positive_class", "expected"),
    [
        (("part", "defect"), 1, [0, 1, 1, 0]),
        (("defect", "part"), 0, [1, 1, 1, 1]),
        (("a", "b", "background"), None, [2, 1, 1, 2]),
        (("a", "b", "c"), None, [IGNORE_INDEX, 1, 1, IGNORE_INDEX]),
    ],
)
def test_small_components_become_the_background_label(names, positive_class, expected):
    assert create_decoder(2, names, positive_class).postprocess(np.uint8([[0, 1, 1, 0]])).tolist() == [expected]


def test_nodata_pixels_do_not_count_toward_the_area():
    labels = create_decoder(2).postprocess(np.uint8([[1, 1]]), np.array([[False, True]]))
    assert labels.tolist() == [[0, IGNORE_INDEX]]


def test_min_area_matches_scipy():
    generator = np.random.default_rng(0)
    for min_area in range(30):
        labels = make_random_labels(generator)
        expected = labels.copy()
        for label in (1, 2):
            components, _ = ndimage.label(labels == label, np.ones((3, 3)))
            expected[(labels == label) & (np.bincount(components.ravel())[components] < min_area)] = 0
        np.testing.assert_array_equal(create_decoder(min_area).postprocess(labels), expected)


def test_strips_match_the_whole_image():
    generator = np.random.default_rng(0)
    for _ in range(300):
        labels = make_random_labels(generator)
        decoder = create_decoder(int(generator.integers(0, 40)))
        planes = np.stack([labels, labels])
        strip_height = generator.integers(1, 8)
        strips = [(top, planes[:, top : top + strip_height].copy()) for top in range(0, len(labels), strip_height)]
        actual = np.full_like(planes, 99)
        for top, strip in decoder.postprocess_strips(strips):
            actual[:, top : top + strip.shape[1]] = strip
        np.testing.assert_array_equal(actual, [decoder.postprocess(labels.copy()), labels])


@pytest.mark.parametrize("min_area", [-1, 2.5])
def test_invalid_min_area_is_rejected(min_area):
    with pytest.raises(UserError, match=f"min_area={min_area} is invalid"):
        create_decoder(min_area)
