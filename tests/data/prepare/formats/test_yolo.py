"""Reading YOLO segmentation labels."""

import cv2
import numpy as np
import pytest

import segcore
from segcore import UserError
from tests.fixtures.annotations import HEIGHT, TRIANGLE, WIDTH
from tests.fixtures.samples import read_prepared_samples
from tests.fixtures.source_files import write_file, write_images, write_source


def test_roboflow_export_is_read():
    write_images("train/images/a.jpg", "train/images/nothing.jpg", "valid/images/a.jpg")
    points = np.reshape(TRIANGLE, (-1, 2))
    coordinates = " ".join(map(str, (points / (WIDTH, HEIGHT)).ravel()))
    for split, class_index in (("train", 1), ("valid", 0)):
        write_file(f"{split}/labels/a.txt", f"{class_index} {coordinates}\r\n\r\n")
    write_file("data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: ['no', pear]")

    manifest = segcore.prepare("in", "out")
    assert manifest.names == ["background", "no", "pear"]
    assert [split.images for split in manifest.splits.values()] == [2, 1]
    expected_mask = cv2.fillPoly(np.zeros((HEIGHT, WIDTH), np.uint8), [points.astype(np.int32)], 2)
    np.testing.assert_array_equal(read_prepared_samples("out")["train/images/a.jpg"].mask, expected_mask)


@pytest.mark.parametrize(
    ("label_line", "settings", "message"),
    [
        ("0 0.5 0.5 0.4 0.3 0.4 0.45 0.6 0.45", "kpt_shape: [2, 2]", "keypoints"),
        ("0 0.5 0.5 0.4 0.3 0.4 0.45 2 0.6 0.45 1", "", "keypoints"),
        ("0 0.5 0.5 0.4 0.3 0.91", "", "has boxes and no outlines"),
        ("", "", "label files are empty"),
    ],
)
def test_labels_without_polygons_are_rejected(label_line, settings, message):
    files = {f"labels/{index}.txt": label_line for index in range(6)}
    files["data.yaml"] = f"names: [fish]\n{settings}"
    with pytest.raises(UserError, match=message):
        segcore.prepare(write_source(files, encode_mask=None), "out")
