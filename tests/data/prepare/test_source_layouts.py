"""Images are paired with their masks in common directory layouts and in archives."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import segcore
from segcore import UserError
from tests.fixtures.samples import (
    SAMPLE_COLORS,
    make_block_mask,
    make_image_from_mask,
    read_prepared_samples,
    save_image,
)


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("images/{index}.png", "masks/{index}.png"),
        ("img_dir/{split}/{index}.png", "ann_dir/{split}/{index}.png"),
        ("{split}/{index}.png", "{split}_labels/{index}_L.png"),
        ("{split}/{index}.png", "{split}annot/{index}.png"),
        ("{split}_images/a/b/{index}.bmp", "{split}_masks/a/b/{index}.PNG"),
        ("segmentation/{index}_sat.png", "segmentation/{index}_mask.png"),
        ("Case {index}/Images/scan.tif", "Case {index}/Ground Truth/scan.png"),
        ("case{index}/image.png", "case{index}/mask.png"),
        ("imgs/image_{index}.png", "gt/mask_{index}.png"),
        ("drone/{index}.png", "labels/{index}.png.png"),
        ("images/é {index}_L.png", "annotations/é {index}_L.png"),
    ],
)
def test_each_image_is_paired_with_its_mask(image_pattern, mask_pattern):
    expected = {}
    for index in range(6):
        fields = {"index": index, "split": "val" if index > 3 else "train"}
        image_name = image_pattern.format(**fields)
        mask = make_block_mask(index)
        save_image(Path("in", image_name), make_image_from_mask(mask))
        save_image(Path("in", mask_pattern.format(**fields)), mask)
        expected[image_name] = mask
    Path("in/._metadata.png").write_bytes(b"an AppleDouble file")

    manifest = segcore.prepare("in", "out")

    np.testing.assert_equal({name: sample.mask for name, sample in read_prepared_samples("out").items()}, expected)
    if "{split}" in image_pattern:
        assert manifest.splits["val"].images == 2


@pytest.mark.parametrize(("stem", "second_class"), [("2008_00000", "aeroplane"), ("custom", "class 1")])
def test_voc_layout_uses_class_masks_and_segmentation_lists(stem, second_class):
    root = Path("VOCdevkit/VOC2012")
    for index in range(5):
        save_image(root / f"JPEGImages/{stem}{index}.jpg", make_image_from_mask(make_block_mask(index)))
    for index in range(4):
        save_image(root / f"SegmentationClass/{stem}{index}.png", make_block_mask(index), SAMPLE_COLORS)
        save_image(root / f"SegmentationObject/{stem}{index}.png", make_block_mask(index + 9), SAMPLE_COLORS)
    split_lists = {"Segmentation/train": [0, 1, 2], "Segmentation/val": [3], "Main/train": [4], "Main/val": [0]}
    for list_name, indices in split_lists.items():
        list_path = root / f"ImageSets/{list_name}.txt"
        list_path.parent.mkdir(parents=True, exist_ok=True)
        list_path.write_text("".join(f"{stem}{index}\r\n" for index in indices))

    manifest = segcore.prepare("VOCdevkit", "out")

    assert manifest.names[1] == second_class
    assert manifest.splits["train"].images == 3
    assert manifest.splits["val"].images == 1
    labels = [sample.mask for _, sample in sorted(read_prepared_samples("out").items())]
    np.testing.assert_array_equal(labels, [make_block_mask(index) for index in range(4)])


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archive_has_same_fingerprint_as_its_directory(raw, data, tmp_path, archive_format):
    archive = shutil.make_archive(tmp_path / "archive", archive_format, raw.parent, raw.name)
    assert segcore.prepare(archive, "out").fingerprint == segcore.inspect(data)["fingerprint"]


@pytest.mark.parametrize("archive_name", ["archive.zip", "archive.tar"])
@pytest.mark.parametrize("member_pattern", ["../escaped.png", "{tmp_path}/escaped.png"])
def test_archive_member_outside_root_is_rejected(tmp_path, member_pattern, archive_name):
    member_name = member_pattern.format(tmp_path=tmp_path)
    with zipfile.ZipFile("archive.zip", "w") as archive:
        archive.writestr(member_name, b"x")
    with tarfile.open("archive.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(member_name), io.BytesIO())
    with pytest.raises(UserError, match="points outside"):
        segcore.prepare(archive_name, "out")
