"""``segcore.inspect`` describes a raw source without an explicit ``prepare``."""

import pytest
from PIL import Image

import segcore
from tests.fixtures.samples import save_image, write_raw_dataset


@pytest.fixture(scope="module")
def sheet_path(tmp_path_factory):
    return tmp_path_factory.mktemp("sheet") / "sheet.png"


@pytest.fixture(scope="module")
def report(tmp_path_factory, sheet_path):
    """The result for data with one training image copied into val, and one class that never occurs."""
    root = write_raw_dataset(tmp_path_factory.mktemp("raw"))
    save_image(root / "val/images/000.bmp", Image.open(root / "train/images/003.png"))
    (root / "val/images/000.png").unlink()
    (root / "classes.txt").write_text("a\nb\nc\nrare\n")
    return segcore.inspect(root, sheet=sheet_path)


def test_duplicates_across_splits_are_reported(report):
    assert report["duplicates"] == [["train: train/images/003.png", "val: val/images/000.bmp"]]


def test_missing_classes_are_reported(report):
    assert report["splits"]["val"]["missing"] == ["rare"]


def test_images_and_pixels_are_counted(report):
    val_report = report["splits"]["val"]
    assert val_report["images"] == 5
    assert val_report["sizes"] == {"40x48": 5}
    assert val_report["ignored"] == 5 * 2 * 48
    assert sum(val_report["pixels"].values()) == 5 * 38 * 48


def test_contact_sheet_is_written(report, sheet_path):
    assert Image.open(sheet_path).width > 1000
