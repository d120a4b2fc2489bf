"""Discovery of class tables among the files of a source."""

import pytest

import segcore
from segcore import UserError
from tests.fixtures.source_files import write_source


@pytest.mark.parametrize(
    ("name", "text", "expected_names"),
    [
        ("id2label.json", '{"0": "sky", "1": "wall", "2": "door"}', ["sky", "wall", "door"]),
        ("my_classes.json", '{"sky": 0, "wall": 1, "door": 2}', ["sky", "wall", "door"]),
        ("label_list.txt", "sky\nwall\ndoor", ["sky", "wall", "door"]),
        ("docs/legend.tsv", "ID\tName\n0\tsky\n1\twall\n2\tdoor", ["sky", "wall", "door"]),
        ("data.yaml", "masks_dir: masks\nnames: {0: road, 1: no, 2: car}", ["road", "no", "car"]),
        ("data.yaml", "names: [road, car]\nlabel_mapping: {0: ignore_label, 1: 0, 2: 1}", ["road", "car"]),
        ("mask_color_map.json", '{"type": "grayscale", "colors": {"cat": 1, "dog": 2}}', ["background", "cat", "dog"]),
        ("classes.csv", "name,value,note\nroad,0,\ncar,1,\nsky,2,\nTotal,3,", ["road", "car", "sky"]),
        ("classes.csv", "name,value\nreceipt,0\ndate,1\nTotal,2", ["receipt", "date", "Total"]),
    ],
)
def test_class_table_is_read(name, text, expected_names):
    assert segcore.prepare(write_source({name: text}), "out").names == expected_names


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("my_labels.csv", "name,value\nroad,0\ncar,l\nsky,2", "line 3"),
        ("my_labels.csv", "name,value\nroad,0\ncar,1\nsky,2".encode("utf-16"), "UTF-16"),
        (
            "dataset.json",
            '{"labels": {"background": 0, "a": [1, 2], "b": 2}, "regions_class_order": [1, 2]}',
            "regions",
        ),
    ],
)
def test_unreadable_class_table_is_rejected(name, content, message):
    with pytest.raises(UserError, match=message):
        segcore.prepare(write_source({name: content}), "out")


@pytest.mark.parametrize(
    ("text", "message"), [("wall\ndoor", "may lack the background"), ("name,value\nwall,1\ndoor,2", "whether 0 is")]
)
def test_class_table_without_row_for_zero_is_rejected(text, message):
    with pytest.raises(UserError, match=rf"(?s){message}.*wall,1.*door,2"):
        segcore.prepare(write_source({"classes.txt": text}), "out")
