"""Sources whose images, masks, splits and groups are listed in ``pairs.csv``."""

from pathlib import Path

import numpy as np
import pytest

import segcore
from segcore import UserError
from tests.fixtures.samples import (
    make_block_mask,
    make_image_from_mask,
    save_image,
)
from tests.fixtures.source_files import assert_masks_equal, count_images_by_split, write_file, write_pairs, write_source


def test_pairs_csv_overrides_layout_detection():
    expected_masks = write_pairs("masks/{index}.png", "test/other {index}.png")
    splits = ["train"] * 4 + ["Valid"] * 2
    rows = [f"masks\\{index}.png;test/other {index}.png;{split};p{index // 2};x" for index, split in enumerate(splits)]
    write_file("pairs.csv", "\r\n".join(["\ufeffImage;Mask;Split;Group;Who", *rows]))
    manifest = segcore.prepare("in", "out")
    assert_masks_equal(expected_masks)
    assert count_images_by_split(manifest) == {"train": 4, "val": 2}
    assert manifest.get_groups("val") == ["p2", "p2"]
    assert any("not used: who" in note for note in manifest.notes)


@pytest.mark.parametrize("path", ["../outside/0.png", "/outside/0.png"])
def test_path_outside_source_is_rejected(tmp_path, path):
    write_pairs()
    save_image(tmp_path / "outside/0.png", make_image_from_mask(make_block_mask(0)))
    write_file("pairs.csv", f"image,mask\nimages/1.png,masks/1.png\n{path},masks/0.png")
    with pytest.raises(UserError, match="not an image file in the source"):
        segcore.prepare("in", "out")


def test_per_class_mask_files_require_class_column():
    expected_masks = write_pairs(mask_pattern=None)
    rows = ["image,mask,class"]
    for index in range(6):
        for value, class_name in ((1, "car"), (2, "road")):
            mask_name = f"masks/{index}_{class_name}.png"
            save_image(Path("in", mask_name), (make_block_mask(index) == value) * np.uint8(255))
            rows.append(f"images/{index}.png,{mask_name},{class_name}")
    with pytest.raises(UserError, match="image, mask and class"):
        segcore.prepare("in", "out")

    write_file("pairs.csv", "\n".join(rows))
    assert segcore.prepare("in", "out").names == ["background", "car", "road"]
    assert_masks_equal(expected_masks)


def test_pairs_csv_allows_title_line_and_no_break_space():
    groups = ["patient 1", "patient\N{NO-BREAK SPACE}1", "patient 2", "patient 3"]
    rows = [f"images/{index}.png;masks/{index}.png;{group}" for index, group in enumerate(groups)]
    source = write_source({"pairs.csv": "\n".join(["My scans", "image;mask;group", *rows])}, count=4)
    manifest = segcore.prepare(source, "out")
    actual_groups = {group for split in manifest.splits for group in manifest.get_groups(split)}
    assert actual_groups == {"patient 1", "patient 2", "patient 3"}
