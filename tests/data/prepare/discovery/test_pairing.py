"""Pairing of images with masks in sources that have no known layout."""

import shlex
from pathlib import Path

import pytest

import segcore
from segcore import UserError
from tests.fixtures.samples import (
    make_block_mask,
    read_prepared_samples,
    run_cli_process,
    save_image,
)
from tests.fixtures.source_files import assert_masks_equal, count_images_by_split, write_pairs, write_source


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("Bilder/{index}.png", "Wahrheit/{index}.png"),
        ("01/t{index:03}.tif", "01_GT/SEG/man_seg{index:03}.tif"),
        ("scan_{index}_flair.png", "scan_{index}_lesion.png"),
        ("p{index}/t1.png", "p{index}/outline.png"),
        ("all/{index}a.png", "all/{index}b.png"),
        ("ISIC_Input/ISIC_{index:07}.png", "ISIC_GroundTruth/ISIC_{index:07}_segmentation.png"),
        ("x/tile{index}.png", "y/tile_{index:03}.png"),
        ("image_2/um_{index:06}.png", "gt_image_2/um_road_{index:06}.png"),
        ("照片/图{index}.png", "标注/图{index}.png"),
    ],
)
def test_files_are_paired_by_content_and_common_name_tokens(image_pattern, mask_pattern):
    expected_masks = write_pairs(image_pattern, mask_pattern)
    segcore.prepare("in", "out")
    assert_masks_equal(expected_masks)


def test_unmatched_files_are_not_paired_with_each_other():
    write_pairs("Bilder/{index}.png", "Wahrheit/{index}.png")
    Path("in/Bilder/1.png").unlink()
    Path("in/Wahrheit/4.png").unlink()
    with pytest.raises(UserError, match=r"(?s)1.png: it has no image.*4.png: it has no mask.*--unlabelled"):
        segcore.prepare("in", "out")


def test_suggested_option_resolves_ambiguous_mask_directories():
    expected_masks = write_pairs(mask_pattern="anna/{index}.png")
    for index in range(6):
        save_image(Path(f"in/boris/{index}.png"), make_block_mask(index + 50))
    with pytest.raises(UserError, match="two sets of masks") as error_info:
        segcore.prepare("in", "out")

    suggested_option = str(error_info.value).partition("the first: ")[2].splitlines()[0]
    process = run_cli_process("prepare", "in", "out", *shlex.split(suggested_option))
    assert process.returncode == 0
    assert "Not used: 6 image files, such as boris/0.png" in process.stderr
    assert_masks_equal(expected_masks)


def test_skip_option_drops_unlabeled_images():
    write_pairs()
    write_pairs(mask_pattern=None, splits=("", ""), first_index=6)
    manifest = segcore.prepare("in", "out", unlabelled="skip")
    assert sum(count_images_by_split(manifest).values()) == 6


def test_background_option_keeps_unlabeled_images():
    write_pairs()
    write_pairs(mask_pattern=None, splits=("", ""), first_index=6)
    manifest = segcore.prepare("in", "out", unlabelled="background")
    assert sum(count_images_by_split(manifest).values()) == 8
    assert not read_prepared_samples("out")["images/7.png"].mask.any()


def test_error_names_unsupported_annotation_file():
    source = write_source({"via_region_data.json": '{"0.png": {"regions": []}}'}, encode_mask=None)
    with pytest.raises(UserError, match=r"via_region_data\.json may hold labels"):
        segcore.prepare(source, "out")
