"""Mask pixels on object borders that belong to no class."""

import cv2
import numpy as np
import pytest

from tests.fixtures.samples import make_block_mask
from tests.fixtures.source_files import prepare_first_mask, write_source


def blur_foreground(mask):
    """Return class 1 of ``mask`` as an antialiased mask of 0 to 255."""
    return cv2.GaussianBlur(np.uint8(255) * (mask == 1), (3, 3), 0)


def test_voc_border_color_is_ignored():
    colors = np.uint8([(0, 0, 0), (128, 0, 0), (224, 224, 192)])
    actual = prepare_first_mask(write_source({}, lambda mask: colors[mask]))
    np.testing.assert_array_equal(actual, np.uint8([0, 1, 255])[make_block_mask(0)])


@pytest.mark.parametrize("files", [{}, {"classes.csv": "name,value\nbackground,0\ndefect,*"}])
def test_antialiased_binary_mask_is_thresholded(files):
    actual = prepare_first_mask(write_source(files, blur_foreground))
    np.testing.assert_array_equal(actual, blur_foreground(make_block_mask(0)) > 127)
