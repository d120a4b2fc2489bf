"""Splits that come from list files, directory names and groups."""

import shutil

import pytest

import segcore
from segcore import UserError
from tests.fixtures.samples import (
    write_raw_dataset,
)
from tests.fixtures.source_files import count_images_by_split, read_names_by_split, write_pairs, write_source


def write_pairs_in_directories(directories, first_index=0):
    """Write one image and its mask per item of ``directories``."""
    write_pairs("{split}/images/{index}.png", "{split}/masks/{index}.png", directories, first_index)


@pytest.mark.parametrize(
    ("files", "expected_counts"),
    [
        ({"val.txt": "4\n5"}, {"train": 4, "val": 2}),
        ({"val.txt": "4.png", "test.txt": "images/5.png"}, {"train": 4, "val": 1, "test": 1}),
        ({"trainval.txt": "0\n1\n2\n3\n4", "val.txt": "4", "test.txt": "5"}, {"train": 4, "val": 1, "test": 1}),
        ({"train.csv": "file,x\n0.png,1\n1.png,1", "dev.csv": "file,x\n2.png,1"}, {"train": 2, "val": 1}),
        (
            {"folds.json": '{"train": ["0", "1", "2"], "valid": ["3"], "test": ["4"]}'},
            {"train": 3, "val": 1, "test": 1},
        ),
        ({"meta.csv": "id,set\n0,train\n1,train\n2,val\n3,test"}, {"train": 2, "val": 1, "test": 1}),
        (
            {"splits.yaml": "train: [0.png, 1.png]\nval: [2.png, 3.png, 4.png]\ntest: [5.png]"},
            {"train": 2, "val": 3, "test": 1},
        ),
    ],
)
def test_split_lists_are_read(files, expected_counts):
    assert count_images_by_split(segcore.prepare(write_source(files), "out")) == expected_counts


@pytest.mark.parametrize(("name", "text"), [("val.txt", "0\n1"), ("splits.csv", "image,split\n0,val")])
def test_utf16_split_list_is_rejected(name, text):
    with pytest.raises(UserError, match="UTF-16"):
        segcore.prepare(write_source({name: text.encode("utf-16")}), "out")


def test_location_names_that_contain_split_names_are_not_splits():
    write_pairs_in_directories(["Val d'Isere", "test track", "Paris"] * 4)
    manifest = segcore.prepare("in", "out")
    assert manifest.held_out
    assert "test" not in manifest.splits
    assert any("test track" in note for note in manifest.notes)


def test_directories_that_differ_only_in_split_name_are_splits():
    write_pairs_in_directories(["cats_train"] * 4 + ["cats_val"] * 2)
    assert count_images_by_split(segcore.prepare("in", "out")) == {"train": 4, "val": 2}


def test_unknown_sibling_of_train_directory_requires_resplit():
    write_pairs_in_directories(["train"] * 4 + ["Pruefung"] * 2)
    with pytest.raises(UserError, match="--resplit"):
        segcore.prepare("in", "out")
    assert segcore.prepare("in", "out", resplit=True).held_out


def test_root_directory_of_archive_is_not_a_split(tmp_path):
    write_raw_dataset(tmp_path / "test", {"": 8})
    archive = shutil.make_archive("test", "zip", tmp_path, "test")
    assert segcore.prepare(archive, "zipped").fingerprint == segcore.prepare("test", "plain").fingerprint


@pytest.mark.parametrize("group_by", ["folder", r"patient(\d+)"])
def test_groups_stay_in_one_split_after_adding_images(group_by):
    write_pairs_in_directories([f"patient{index // 3}" for index in range(30)])
    segcore.prepare("in", "out", group_by=group_by, val_share=0.3)
    shutil.rmtree("in")
    write_pairs_in_directories([f"patient{index}" for index in range(12)], first_index=30)
    segcore.prepare(["out", "in"], "extended")

    train_names, val_names = read_names_by_split("extended").values()
    train_groups = {name.partition("/")[0] for name in train_names}
    val_groups = {name.partition("/")[0] for name in val_names}
    assert train_groups
    assert val_groups
    assert train_groups.isdisjoint(val_groups)


def test_val_share_sets_validation_fraction():
    write_pairs(splits=("",) * 60)
    assert 20 <= segcore.prepare("in", "out", val_share=0.5).splits["val"].images <= 40
