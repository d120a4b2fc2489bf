"""Tests of the output paths of ``segcore.predict``."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import segcore
from segcore import UserError
from tests.fixtures.samples import make_block_mask, make_image_from_mask, save_image


@pytest.fixture
def input_path():
    return save_image(Path("in/x.png"), make_image_from_mask(make_block_mask(0)))


def test_inputs_with_same_name_get_distinct_outputs(trained):
    names = ["in/a/x.png", "in/b/x.png", "in/b/x.bmp", "other/b/x.png", "single/y.v2.png"]
    for seed, name in enumerate(names):
        save_image(Path(name), make_image_from_mask(make_block_mask(seed, (37, 53 + seed))))

    mask_paths = segcore.predict(trained["run"], ["in", "other", "single/y.v2.png"], "out")["masks"]
    assert len(set(mask_paths.values())) == 5
    assert Path("out/a/x.png").exists()
    assert Path("out/y.v2.png").exists()
    model = segcore.load(trained["run"])
    for image_path, mask_path in mask_paths.items():
        np.testing.assert_array_equal(Image.open(mask_path), model.predict(image_path))


@pytest.mark.parametrize("output_directory", ["in", "link"])
def test_output_never_overwrites_input(trained, input_path, output_directory):
    content = input_path.read_bytes()
    Path("link").symlink_to("in")
    with pytest.raises(UserError, match="overwrite an input"):
        segcore.predict(trained["run"], "in", output_directory)
    assert input_path.read_bytes() == content


def test_outputs_inside_input_directory_are_not_inputs(trained, input_path):
    content = input_path.read_bytes()
    for _ in range(2):
        assert len(segcore.predict(trained["run"], "in", "in/out")["masks"]) == 1
    assert input_path.read_bytes() == content
