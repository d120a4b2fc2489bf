"""No object is lost when overlapping shapes are rasterized, or when labels are exported and read back."""

import json
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pytest

import segcore
from segcore.inference import polygon_export
from segcore.inference.coco_export import write_coco
from segcore.storage import parse_storage_path
from tests.fixtures.samples import make_image_from_mask, read_prepared_samples, save_image

CLASS_NAMES = ["background", "facade", "window", "door"]
IMAGE_SIZE = 64


class Box(NamedTuple):
    """A rectangle whose right and bottom edges are exclusive."""

    label: int
    left: int
    top: int
    right: int
    bottom: int

    def to_polygon(self):
        return [self.left, self.top, self.right, self.top, self.right, self.bottom, self.left, self.bottom]


def write_coco_boxes(boxes):
    document = {
        "images": [{"id": 0, "file_name": "0.png"}],
        "categories": [{"id": label, "name": CLASS_NAMES[label]} for label in (1, 2, 3)],
        "annotations": [{"image_id": 0, "category_id": box.label, "segmentation": [box.to_polygon()]} for box in boxes],
    }
    Path("data/annotations.json").write_text(json.dumps(document))


def write_yolo_boxes(boxes):
    lines = []
    for box in boxes:
        # YOLO polygons run through the last pixels, so their edges are inclusive.
        polygon = box._replace(right=box.right - 1, bottom=box.bottom - 1).to_polygon()
        lines.append(" ".join(map(str, [box.label - 1, *np.divide(polygon, IMAGE_SIZE)])))
    Path("data/labels").mkdir()
    Path("data/labels/0.txt").write_text("\n".join(lines))
    Path("data/data.yaml").write_text(f"names: [{', '.join(CLASS_NAMES[1:])}]")


def write_cvat_boxes(boxes):
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASS_NAMES[1:])
    shapes = "".join(
        f'<box label="{CLASS_NAMES[label]}" xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}" z_order="0"/>'
        for label, left, top, right, bottom in boxes
    )
    image = f'<image name="0.png" height="{IMAGE_SIZE}" width="{IMAGE_SIZE}">{shapes}</image>'
    Path("data/annotations.xml").write_text(f"<annotations><meta><labels>{labels}</labels></meta>{image}</annotations>")


def write_binary_mask_boxes(boxes):
    rows = ["image,mask,class"]
    for index, box in enumerate(boxes):
        save_image(Path(f"data/objects/{index}.png"), paint_boxes([box._replace(label=255)]))
        rows.append(f"images/0.png,objects/{index}.png,{CLASS_NAMES[box.label]}")
    Path("data/pairs.csv").write_text("\n".join(rows))


BOX_WRITERS = {
    "coco": write_coco_boxes,
    "yolo": write_yolo_boxes,
    "cvat": write_cvat_boxes,
    "binary masks": write_binary_mask_boxes,
}


def write_boxes(format_name, boxes):
    """Write one image that is annotated with ``boxes``, in that order, and return its directory."""
    save_image(Path("data/images/0.png"), make_image_from_mask(paint_boxes([])))
    BOX_WRITERS[format_name](boxes)
    return "data"


def make_random_squares(seed):
    """Return seven squares of different sizes, in random order."""
    rng = np.random.default_rng(seed)
    boxes = []
    for index, side in enumerate(rng.choice(np.arange(4, 48), 7, replace=False).tolist()):
        left, top = rng.integers(0, IMAGE_SIZE - side, 2).tolist()
        boxes.append(Box(1 + index % 3, left, top, left + side, top + side))
    return boxes


def paint_boxes(boxes):
    """Return the labels with narrower boxes on top."""
    labels = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    for box in sorted(boxes, key=lambda box: box.right - box.left, reverse=True):
        labels[box.top : box.bottom, box.left : box.right] = box.label
    return labels


def prepare_labels(source):
    """Prepare a source with one image, and return its labels as indices into ``CLASS_NAMES``."""
    manifest = segcore.prepare(source, "shards")
    lookup_table = np.full(256, 255, np.uint8)
    lookup_table[: len(manifest.names)] = [CLASS_NAMES.index(name) for name in manifest.names]
    (sample,) = read_prepared_samples("shards").values()
    return lookup_table[sample.mask]


def export_labels(format_name, labels):
    directory = Path(format_name)
    save_image(directory / "0.png", make_image_from_mask(labels))
    if format_name == "labelme":
        document = polygon_export.build_labelme_document(labels, CLASS_NAMES, "0.png")
        (directory / "0.json").write_text(json.dumps(document))
    else:
        annotations = list(polygon_export.iter_coco_annotations(labels, CLASS_NAMES))
        image = {"image": {"file_name": "0.png"}, "objects": annotations}
        write_coco(parse_storage_path(directory / "annotations.json"), [image], CLASS_NAMES)
    return directory


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format_name", BOX_WRITERS)
def test_smaller_shapes_are_painted_on_top(format_name, seed):
    boxes = make_random_squares(seed)
    np.testing.assert_array_equal(prepare_labels(write_boxes(format_name, boxes)), paint_boxes(boxes))


def test_occluded_fraction_is_reported():
    source = write_boxes("coco", [Box(2, 10, 10, 20, 20), Box(1, 0, 0, 40, 50)])
    assert any(note.endswith("facade 5.0%.") for note in segcore.prepare(source, "shards").notes)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format_name", ["labelme", "coco"])
def test_export_round_trip_keeps_classes_holes_and_ignored_regions(format_name, seed):
    expected = paint_boxes(make_random_squares(seed))
    expected[20:30, 20:30] = 255
    expected[40:50, 5:15] = 1
    expected[43:47, 8:12] = 0

    actual = prepare_labels(export_labels(format_name, expected))

    assert (actual[21:29, 21:29] == 255).all()
    assert (actual[44:46, 9:11] == 0).all()
    assert set(actual.ravel()) == set(expected.ravel())
    assert (actual == expected).mean() > 0.98  # The export simplifies outlines.


def test_labelme_round_trip_keeps_hole_inside_diagonal_outline():
    labels = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    cv2.polylines(labels, [np.int32([(32, 4), (60, 32), (32, 60), (4, 32)])], isClosed=True, color=1)
    np.testing.assert_array_equal(prepare_labels(export_labels("labelme", labels)), labels)
