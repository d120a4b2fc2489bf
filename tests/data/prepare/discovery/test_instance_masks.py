"""Instance masks, which ``prepare`` merges into one foreground class."""

from pathlib import Path

import numpy as np
import pytest

import segcore
from segcore import UserError
from tests.fixtures.samples import (
    SHARED_DIRECTORY,
    make_image_from_mask,
    save_image,
)
from tests.fixtures.source_files import assert_masks_equal, write_file


def make_instance_mask(instance_count):
    """Return a 64×64 mask with a grid of squares that are numbered from 1 to ``instance_count``."""
    mask = np.zeros((64, 64), np.uint16)
    for index in range(instance_count):
        row, column = divmod(index, 8)
        mask[8 * row + 1 : 8 * row + 7, 8 * column + 1 : 8 * column + 7] = index + 1
    return mask


def write_instance_masks(max_instance_count):
    """Write four images with instance masks, and return the expected binary masks by image name."""
    expected_masks = {}
    for index, instance_count in enumerate((2, 3, max_instance_count // 2, max_instance_count)):
        mask = make_instance_mask(instance_count)
        save_image(Path(f"in/images/{index}.png"), make_image_from_mask(mask, index))
        save_image(Path(f"in/masks/{index}.png"), mask)
        expected_masks[f"images/{index}.png"] = (mask > 0).astype(np.uint8)
    return expected_masks


def test_masks_with_many_instances_are_binarized():
    expected_masks = write_instance_masks(60)
    assert len(segcore.prepare("in", "out").classes) == 2
    assert_masks_equal(expected_masks)


@pytest.mark.parametrize("class_table", ["name,value\nback,0\ncell,*", "back\ncell"])
def test_masks_with_few_instances_require_class_table(class_table):
    expected_masks = write_instance_masks(8)
    with pytest.raises(UserError, match=r"object,\*"):
        segcore.prepare("in", "out")

    write_file("classes.txt", class_table)
    assert len(segcore.prepare("in", "out").classes) == 2
    assert_masks_equal(expected_masks)


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("c{index}/images/c{index}.png", "c{index}/masks/{instance}f3a{instance}9c.png"),
        ("images/c{index}.png", "masks/c{index}/{instance}.png"),
        ("images/c{index}.png", "masks/c{index}_{instance}.png"),
    ],
)
def test_per_instance_mask_files_are_merged(image_pattern, mask_pattern):
    expected_masks = {}
    for index in range(4):
        instance_count = index + 1
        mask = make_instance_mask(instance_count)
        image_name = image_pattern.format(index=index)
        save_image(Path("in", image_name), make_image_from_mask(mask, index))
        for instance in range(1, instance_count + 1):
            mask_name = mask_pattern.format(index=index, instance=instance)
            save_image(Path("in", mask_name), (mask == instance) * np.uint8(255))
        expected_masks[image_name] = (mask > 0).astype(np.uint8)
    segcore.prepare("in", "out")
    assert_masks_equal(expected_masks)


@pytest.mark.skipif(not (SHARED_DIRECTORY / "data/nuclei").is_dir(), reason="shared/data/nuclei is missing")
@pytest.mark.parametrize("name", ["nuclei", "nuclei-by-object"])
def test_real_nuclei_dataset_has_two_classes(name):
    assert segcore.prepare(SHARED_DIRECTORY / "data" / name, "out").names == ["background", "foreground"]
