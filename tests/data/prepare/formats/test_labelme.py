"""Reading LabelMe annotations."""

import base64
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import segcore
from segcore import UserError
from segcore.data.io.images import encode_png
from tests.fixtures.annotations import (
    HEIGHT,
    SQUARE,
    TRIANGLE,
    WIDTH,
    make_labelme_document,
    rasterize_with_pillow,
)
from tests.fixtures.samples import (
    make_block_mask,
    make_image_from_mask,
    read_prepared_samples,
    save_image,
)
from tests.fixtures.source_files import (
    prepare_first_mask,
    write_file,
    write_images,
    write_source,
)


def encode_base64_png(pixels):
    return base64.b64encode(encode_png(pixels)).decode()


def write_single_shape_source(shape, **fields):
    """Write one image and a LabelMe document with ``shape`` and ``fields``. Return the source path."""
    return write_source({"images/0.json": {"shapes": [shape]} | fields}, encode_mask=None, count=1)


@pytest.mark.parametrize(
    ("shape_type", "points", "expected_mask"),
    [
        ("polygon", TRIANGLE, rasterize_with_pillow("polygon", TRIANGLE, outline=1)),
        ("rectangle", [30, 20, 4, 5], rasterize_with_pillow("rectangle", (4, 5, 30, 20))),
        ("circle", [20, 20, 23, 24], rasterize_with_pillow("ellipse", (15, 15, 25, 25), outline=1)),
        ("line", [2, 3, 40, 30], rasterize_with_pillow("line", [2, 3, 40, 30], width=10, joint="curve")),
        ("linestrip", TRIANGLE, rasterize_with_pillow("line", TRIANGLE, width=10, joint="curve")),
        ("point", [9, 9], rasterize_with_pillow("ellipse", (4, 4, 14, 14), outline=1)),
        ("mask", [7, 3, 11, 5], rasterize_with_pillow("rectangle", (7, 3, 11, 5))),
    ],
)
def test_shape_matches_pillow_rasterization(shape_type, points, expected_mask):
    write_images("a.jpg")
    document = make_labelme_document("a.jpg", ("leaf", shape_type, points))
    document["shapes"][0]["mask"] = encode_base64_png(np.ones((3, 5), np.uint8))
    write_file("a.json", document)
    assert segcore.prepare("in", "out").names == ["background", "leaf"]
    np.testing.assert_array_equal(read_prepared_samples("out")["a.jpg"].mask, expected_mask)


def test_project_with_overlapping_shapes_and_linked_embedded_and_unlabeled_images():
    write_images("photos/a.jpg", "photos/never opened.jpg")
    pear = ("pear", "polygon", TRIANGLE)
    apple = ("apple ", "polygon", SQUARE)
    ignored_region = ("__ignore__", "rectangle", [0, 0, 47, 1])
    embedded_image = make_image_from_mask(make_block_mask(5))
    write_file("json/a.json", make_labelme_document("..\\photos\\a.jpg", pear, apple, ignored_region))
    write_file(
        "json/b.json", make_labelme_document("/elsewhere/b.png", pear, imageData=encode_base64_png(embedded_image))
    )

    manifest = segcore.prepare("in", "out")
    assert manifest.names == ["background", "apple", "pear"]
    assert any("never opened" in note for note in manifest.notes)
    samples = read_prepared_samples("out")
    assert samples["photos/a.jpg"].mask[[20, 10, 1, 39], [20, 20, 20, 0]].tolist() == [1, 2, 255, 0]
    np.testing.assert_array_equal(samples["json/b.json"].image, embedded_image)


def test_class_table_orders_and_ignores_named_classes():
    write_images("a.jpg")
    write_file("a.json", make_labelme_document("a.jpg", ("pear", "polygon", TRIANGLE), ("apple", "polygon", SQUARE)))
    Path("table.csv").write_text("name,color,ignore\nplum,#000001,\npear,#000002,\napple,#000003,yes")
    assert segcore.prepare("in", "out", classes="table.csv").names == ["background", "plum", "pear"]
    assert read_prepared_samples("out")["a.jpg"].mask[[20, 10], [20, 20]].tolist() == [255, 2]


def test_shape_without_label_is_rejected():
    source = write_single_shape_source({"label": None, "points": [[0, 0], [9, 0], [9, 9]]})
    with pytest.raises(UserError, match="a shape has no label"):
        segcore.prepare(source, "out")


@pytest.mark.parametrize(
    ("points", "rows", "columns"),
    [([[4, 2], [8, 5]], slice(2, 6), slice(4, 9)), ([[3.6, 1.7], [8, 5]], slice(2, 12), slice(4, 14))],
)
def test_mask_shape_is_rounded_and_cropped(points, rows, columns):
    encoded_mask = encode_base64_png(np.full((10, 10), 255, np.uint8))
    shape = {"label": "cell", "shape_type": "mask", "points": points, "mask": encoded_mask}
    source = write_single_shape_source(shape, imageHeight="40", imageWidth="48")
    expected = np.zeros((HEIGHT, WIDTH), np.uint8)
    expected[rows, columns] = 1
    np.testing.assert_array_equal(prepare_first_mask(source), expected)


def test_line_strip_has_round_joints():
    points = [(5, 30), (24, 8), (43, 30)]
    source = write_single_shape_source({"label": "crack", "shape_type": "linestrip", "points": points})
    expected = rasterize_with_pillow("line", points, width=10, joint="curve")
    np.testing.assert_array_equal(prepare_first_mask(source), expected)


def test_outline_over_length_limit_is_rejected():
    source = write_single_shape_source({"label": "a", "points": [[-900, -900], [900, 900]] * 5000})
    with pytest.raises(UserError, match="outline is longer than the limit"):
        segcore.prepare(source, "out")


def test_size_mismatch_error_names_exif_rotation():
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation 6 is a rotation by 90 degrees.
    shape = {"label": "a", "points": [[0, 0], [9, 0], [9, 9]]}
    source = write_single_shape_source(shape, imageHeight=HEIGHT, imageWidth=WIDTH)
    save_image(Path("in/images/0.png"), make_image_from_mask(make_block_mask(0)), exif=exif)
    with pytest.raises(UserError, match="EXIF"):
        segcore.prepare(source, "out")
