"""Tests that the names in a class table are preserved in messages and outputs."""

import warnings
from pathlib import Path

import pytest

import segcore
from segcore import UserError
from tests.fixtures.samples import FAST_SETTINGS, SAMPLE_COLORS, make_block_mask, make_image_from_mask, save_image


def test_non_latin_class_names_cause_no_warning(photos):
    (photos / "classes.csv").write_text("name,value\n道路,0\n건물,1\nдерево \U000e0100,2")
    with warnings.catch_warnings(action="error", category=UserWarning):
        run = segcore.train(data=photos, steps=8, validate_every=8, **FAST_SETTINGS)["run"]
        result = segcore.evaluate(run, out="scores")
    assert "道路" in result["per_class_iou"]


def test_suggested_class_table_keeps_existing_rows():
    for seed in range(3):
        save_image(Path(f"in/images/{seed}.png"), make_image_from_mask(make_block_mask(seed)))
        save_image(Path(f"in/masks/{seed}.png"), SAMPLE_COLORS[make_block_mask(seed, classes=4)])
    rows = ['"sea, deep",#1E1EC8,false', "edge,#1EC81E,true", "land,#C81E1E,false"]
    Path("in/classes.csv").write_text("\n".join(["name,color,ignore", *rows]))
    with pytest.raises(UserError) as error:
        segcore.prepare("in", "out")
    suggested_lines = [line.strip() for line in str(error.value).splitlines()[-5:]]
    assert [line.rpartition(",")[0] for line in suggested_lines[1:]] == [*rows, "class4,#DCDC28,false"]
    Path("in/classes.csv").write_text("\n".join(suggested_lines))
    assert segcore.prepare("in", "out").names == ["sea, deep", "land", "class4"]
