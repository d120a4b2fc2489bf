"""``segcore.inspect`` on sources that are not prepared yet."""

from pathlib import Path

import numpy as np
from PIL import Image

import segcore
from tests.fixtures.samples import make_block_mask, make_image_from_mask, save_image, write_raw_dataset
from tests.fixtures.source_files import write_source


def test_inspect_reports_near_duplicates_across_splits(tmp_path):
    root = write_raw_dataset(tmp_path / "in", size=(160, 160))
    assert segcore.inspect(root)["near_duplicates"] == {}

    similar_image = make_image_from_mask(make_block_mask(3, (160, 160)), 99)
    save_image(root / "val/images/000.png", np.roll(similar_image, 1, axis=1))
    examples = segcore.inspect(root)["near_duplicates"]["val"]["examples"]
    assert examples == [["val/images/000.png", "train/images/003.png"]]


def test_contact_sheet_allows_newline_in_file_name():
    mask = make_block_mask(9)
    save_image(Path("in/images/two\nlines.png"), make_image_from_mask(mask))
    save_image(Path("in/masks/two\nlines.png"), mask)
    segcore.inspect(write_source({}, count=2), sheet="sheet.png")
    assert Image.open("sheet.png").width > 100
