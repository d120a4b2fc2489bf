"""Reading Label Studio's JSON export."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

import segcore
from segcore import UserError
from segcore.labels import IGNORE_INDEX
from tests.fixtures.annotations import HEIGHT, WIDTH
from tests.fixtures.samples import read_prepared_samples
from tests.fixtures.source_files import write_file, write_images

# The output of label-studio-sdk 2.1.6's `mask2rle` for a 40×48 mask whose [2:4, 3:9] is 255, and [4, 3:5] is 200, 60.
BRUSH_RLE = list(bytes.fromhex("00001e00391bff018b00c2fffa9c030bffea7008f2233ce35d6000"))
LEFT_HALF = {"points": [[0, 0], [50, 0], [50, 100], [0, 100]]}


def make_result(value, label="leaf", result_type="polygonlabels", **fields):
    labels = {result_type: [label]} if label else {}
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return {"type": result_type, "to_name": "image", "value": value | labels, **size, **fields}


def make_task(*results, image="a.png"):
    return {"data": {"image": image}, "annotations": [{"result": list(results), "was_cancelled": False}]}


def prepare_tasks(*tasks, image_names=("a.png",)):
    write_images(*image_names)
    write_file("project-1.json", tasks)
    return segcore.prepare("in", "out")


def prepare_mask(*results):
    prepare_tasks(make_task(*results))
    return read_prepared_samples("out")["a.png"].mask


def make_box_mask(rows, columns):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[rows, columns] = 1
    return mask


def test_polygon_percentages_are_scaled_per_axis():
    mask = prepare_mask(make_result({"points": [[25, 10], [50, 10], [50, 50], [25, 50]]}))
    np.testing.assert_array_equal(mask, make_box_mask(slice(4, 20), slice(12, 24)))


def test_rectangle_rotates_clockwise_about_top_left_corner():
    value = {"x": 50, "y": 25, "width": 25, "height": 10, "rotation": 90}
    mask = prepare_mask(make_result(value, result_type="rectanglelabels"))
    np.testing.assert_array_equal(mask, make_box_mask(slice(10, 22), slice(20, 24)))


def test_ellipse_rotates_clockwise_about_center():
    value = {"x": 50, "y": 50, "radiusX": 25, "radiusY": 10, "rotation": 30}
    mask = prepare_mask(make_result(value, result_type="ellipselabels"))
    rows, columns = np.indices(mask.shape) + 0.5
    offsets = (columns - 24 + 1j * (rows - 20)) * np.exp(-1j * np.radians(30))
    np.testing.assert_array_equal(mask, np.hypot(offsets.real / 12, offsets.imag / 4) < 1)


def test_brush_is_thresholded_at_half_of_maximum_alpha():
    mask = prepare_mask(make_result({"format": "rle", "rle": BRUSH_RLE}, result_type="brushlabels"))
    expected_mask = make_box_mask(slice(2, 4), slice(3, 9))
    expected_mask[4, 3] = 1
    np.testing.assert_array_equal(mask, expected_mask)


@pytest.mark.parametrize(
    ("rle", "message"),
    [(BRUSH_RLE[:-6], "truncated"), ([255] * 20, "not 4 for each pixel"), ([300], "annotation is invalid")],
)
def test_invalid_brush_is_rejected(rle, message):
    with pytest.raises(UserError, match=f"task 1: .*{message}"):
        prepare_mask(make_result({"rle": rle}, result_type="brushlabels"))


def test_bitmask_is_read_from_alpha():
    expected_mask = make_box_mask(slice(5, 9), slice(1, 30))
    buffer = io.BytesIO()
    Image.fromarray(expected_mask[..., None] * np.uint8([0, 0, 0, 255])).save(buffer, "PNG")
    value = {"imageDataURL": f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"}
    np.testing.assert_array_equal(prepare_mask(make_result(value, result_type="bitmasklabels")), expected_mask)


def test_results_with_same_id_are_one_region():
    results = [make_result(LEFT_HALF, None, "polygon", id="r"), make_result(LEFT_HALF, "stem", "labels", id="r")]
    manifest = prepare_tasks(make_task(*results))
    assert manifest.names == ["background", "stem"]


def test_region_without_label_is_ignored():
    mask = prepare_mask(make_result(LEFT_HALF), make_result({"points": [[0, 0], [100, 0], [100, 50]]}, None))
    assert (mask[:, :24] == 1).all()
    assert mask[1, 40] == IGNORE_INDEX


def test_keypoints_are_reported():
    keypoint = make_result({"x": 5, "y": 5, "width": 0.3}, "tip", "keypointlabels")
    manifest = prepare_tasks(make_task(make_result(LEFT_HALF), keypoint))
    assert any("1 keypointlabels" in note for note in manifest.notes)


@pytest.mark.parametrize(
    ("first_fields", "second_fields", "expected_name"),
    [
        ({}, {}, "second"),
        ({"updated_at": "2026-02-01T00:00:00Z"}, {"updated_at": "2026-01-01T00:00:00Z"}, "first"),
        ({"ground_truth": True}, {"updated_at": "2026-01-01T00:00:00Z"}, "first"),
        ({}, {"was_cancelled": True}, "first"),
    ],
    ids=["last", "most-recent", "ground-truth", "cancelled"],
)
def test_one_annotation_is_selected(first_fields, second_fields, expected_name):
    annotations = [
        {"result": [make_result(LEFT_HALF, "first")], **first_fields},
        {"result": [make_result(LEFT_HALF, "second")], **second_fields},
    ]
    manifest = prepare_tasks(make_task() | {"annotations": annotations})
    assert manifest.names == ["background", expected_name]


def test_only_submitted_annotations_label_images():
    cancelled_task = make_task(image="c.png") | {"annotations": [{"result": [], "was_cancelled": True}]}
    predicted_task = {"data": {"image": "d.png"}, "predictions": [{"result": [make_result(LEFT_HALF)]}]}
    tasks = [make_task(make_result(LEFT_HALF)), make_task(image="b.png"), cancelled_task, predicted_task]
    prepare_tasks(*tasks, image_names=("a.png", "b.png", "c.png", "d.png"))
    assert read_prepared_samples("out").keys() == {"a.png", "b.png"}


@pytest.mark.parametrize(
    ("url", "image_name"),
    [
        ("/data/upload/3/0a1b2c3d-a.png", "images/a.png"),
        ("/data/upload/3/0a1b2c3d-a.png", "images/0a1b2c3d-a.png"),
        ("/data/upload/3/0a1b2c3d-leaf_1.png", "images/leaf (1).png"),
        ("/data/local-files/?d=photos/a%20b%2Bc.png", "photos/a b+c.png"),
        ("s3://bucket/photos/a.png", "photos/a.png"),
        ("https://example.invalid/a%20b.png?signature=1", "a b.png"),
    ],
)
def test_image_url_is_resolved_in_source(url, image_name):
    prepare_tasks(make_task(make_result(LEFT_HALF), image=url), image_names=(image_name, "other.png"))
    assert read_prepared_samples("out").keys() == {image_name}


def test_two_uploads_of_one_name_are_rejected():
    first_task = make_task(make_result(LEFT_HALF), image="/data/upload/1/00000000-a.png")
    with pytest.raises(UserError, match=r"task 1 and .*task 2 are different labels for a\.png"):
        prepare_tasks(first_task, make_task(image="/data/upload/1/11111111-a.png"))


def test_image_of_other_size_is_rejected():
    with pytest.raises(UserError, match="it was drawn on 40×96 pixels"):
        prepare_mask(make_result(LEFT_HALF, original_width=96))


def test_json_min_export_is_rejected():
    task = {"image": "a.png", "annotator": 1, "label": [LEFT_HALF | {"original_width": WIDTH}]}
    with pytest.raises(UserError, match="Export as JSON, not as JSON-MIN"):
        prepare_tasks(task)
