"""Class tables are parsed in the formats that users save them in."""

import pytest

from segcore import UserError
from segcore.data.prepare.masks.class_table_parser import parse_class_table
from segcore.labels import ClassRow

EXPECTED_ROWS = (ClassRow("red", (200, 30, 30)), ClassRow("green", (30, 200, 30)), ClassRow("blue", (30, 30, 200)))
TABLE_VARIANTS = {
    "csv": "name,r,g,b\nred,200,30,30\ngreen,30,200,30\nblue,30,30,200\n",
    "bom and blank rows": (
        "\ufeffName, R, G, B\r\nred, 200, 30, 30\r\n\r\ngreen, 30, 200, 30\r\nblue, 30, 30, 200\r\n,,,\r\n"
    ),
    "european excel": "sep=;\nMy classes;;;\nNAME;r;g;b\nred;200;30;30\ngreen;30;2,0E+02;30\nblue;30;30;200,0",
    "total row": "name,color,pixels\nred,#C81E1E,5\ngreen,#1EC81E,6\nblue,#1E1EC8,7\nTotal,,18\n",
    "tabs": "color\tname\n#C81E1E\tred\n1ec81e\t green \nrgb(30, 30, 200)\tblue",
    "more commas than delimiters": "name;color\nred;200,30,30\ngreen;30,200,30\nblue;30,30,200",
    "carriage returns": 'name,colour,notes\rred,"200,30,30",x\rgreen,#1EC81E,\rblue,#1E1EC8',
    "camvid": "200 30 30\tred\n30 200 30\t\tgreen\n30 30 200\tblue",
    "supervisely": (
        '{"classes": [{"title": "red", "color": "#C81E1E"}, {"title": "green", "color": [30, 200, 30]},'
        '{"title": "blue", "color": "#1E1EC8"}]}'
    ),
    "cvat label map": "# label:color_rgb:parts:actions\nred:200,30,30::\ngreen:30,200,30::\nblue:30,30,200::",
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_yield_same_rows(variant):
    assert parse_class_table(TABLE_VARIANTS[variant].encode(), "table").rows == EXPECTED_ROWS


def test_total_row_with_value_is_a_class():
    table = parse_class_table(b"name,value\nnone,0\npartial,1\ntotal,2", "table")
    assert table.names == ["none", "partial", "total"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name,value\na,0\nb,x", "line 3: 'x' is not an integer"),
        (b"name,value\na,0\nb,0", "same value"),
        (b"name,color\na,#000000\nb,1E+05", r"line 3: '1E\+05' is not a color"),
        (b"name,value\na,0\nb,c,1", "more cells"),
        (b"name,value\na,0", "needs 2 to 255"),
        (b"what,ever\n1,2", "needs a header"),
        ("name,value\né,0\nb,1".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_invalid_table_error_names_the_cause(content, message):
    with pytest.raises(UserError, match=message):
        parse_class_table(content, "table.csv")
