"""16-bit images are scaled by one white level for the whole data set."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import segcore
from tests.fixtures.samples import make_block_mask, read_prepared_samples, save_image


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_12_bit_images_are_scaled_by_stored_white_level(suffix, channel_count):
    dim_levels = np.uint16([0, 1000, 2000])
    bright_levels = np.uint16([0, 1000, 4095])
    Path("in/images").mkdir(parents=True)
    for index, levels in enumerate([dim_levels, bright_levels, bright_levels, bright_levels]):
        mask = make_block_mask(index, (64, 64))
        cv2.imwrite(f"in/images/{index}{suffix}", np.dstack([levels[mask]] * channel_count))
        save_image(Path(f"in/masks/{index}.png"), mask)

    manifest = segcore.prepare("in", "out")

    assert manifest.white_level == 4095
    assert 0.2 < manifest.mean[0] < 0.6
    samples = read_prepared_samples("out")
    assert np.unique(samples[f"images/0{suffix}"].image) == pytest.approx(dim_levels / 4095 * 255)
    assert np.unique(samples[f"images/1{suffix}"].image) == pytest.approx(bright_levels / 4095 * 255)
