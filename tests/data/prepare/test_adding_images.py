"""Preparing existing shards together with new raw images."""

import shutil
from pathlib import Path

import segcore
from tests.fixtures.samples import make_block_mask, make_image_from_mask, save_image, write_raw_dataset
from tests.fixtures.source_files import assert_masks_equal, read_names_by_split, write_file, write_pairs


def test_adding_images_keeps_splits_and_updates_corrected_masks():
    expected_masks = write_pairs(splits=("",) * 12)
    write_file("classes.txt", "sky\nwall\ndoor")
    segcore.prepare("in", "first", val_share=0.4)
    shutil.rmtree("in")

    # Image 11 is in both sources, with a corrected mask in the second.
    expected_masks |= write_pairs(splits=("",) * 9, first_index=11)
    expected_masks["images/11.png"] = make_block_mask(77)
    save_image(Path("in/masks/11.png"), make_block_mask(77))
    assert segcore.prepare(["first", "in"], "out").names == ["sky", "wall", "door"]
    assert_masks_equal(expected_masks)

    names_before = read_names_by_split("first")
    names_after = read_names_by_split("out")
    assert names_before["train"] < names_after["train"]
    assert names_before["val"] < names_after["val"]


def test_black_ignored_pixels_of_existing_shards_are_not_reported_as_nodata(tmp_path):
    image = make_image_from_mask(make_block_mask(0))
    image[:2] = 0
    save_image(write_raw_dataset(tmp_path / "old") / "train/images/000.png", image)
    segcore.prepare("old", "first")
    write_raw_dataset(tmp_path / "new", first_seed=40)
    manifest = segcore.prepare(["first", "new"], "out")
    assert not any("no data" in note for note in manifest.notes)
