"""Invalid annotation files are rejected with a message that names the cause."""

import pytest

import segcore
from segcore import UserError
from tests.fixtures.annotations import HEIGHT, SQUARE, WIDTH, make_coco_document, make_labelme_document
from tests.fixtures.source_files import write_file, write_images


def make_coco_with_segmentation(segmentation, file_name="a.jpg"):
    return make_coco_document([file_name], [(0, 3, segmentation)])


# Each case has a file name, the file's content and a fragment of the expected error message.
CASES = {
    "deep-json": ("a.json", '{"shapes": ' + "[" * 10**6, "nested too deeply"),
    "deep-xml": ("a.xml", "<annotations>" + "<a>" * 10**6, "nested too deeply"),
    "xml-entity": (
        "a.xml",
        '<!DOCTYPE a [<!ENTITY x SYSTEM "../outside.jpg">]><annotations>&x;</annotations>',
        "entities",
    ),
    "labelme-external-image": (
        "b.json",
        make_labelme_document("../outside.jpg", ("x", "polygon", SQUARE)),
        "not in the source",
    ),
    "coco-external-image": ("b.json", make_coco_with_segmentation([SQUARE], "../outside.jpg"), "not in the source"),
    "coco-distant-point": ("b.json", make_coco_with_segmentation([[0, 0, 1e9, 0, 5, 5]]), "far outside"),
    "coco-long-rle": (
        "b.json",
        make_coco_with_segmentation({"size": [HEIGHT, WIDTH], "counts": [5, 10**8]}),
        "do not add up",
    ),
    "coco-short-rle": (
        "b.json",
        make_coco_with_segmentation({"size": [HEIGHT, WIDTH], "counts": "12"}),
        "do not add up",
    ),
    "coco-boxes": ("b.json", make_coco_with_segmentation([]), "boxes and no outlines"),
    "yolo-boxes": ("a.txt", "0 0.5 0.5 0.2 0.2", "boxes and no outlines"),
    "labelme-size-mismatch": (
        "a.json",
        make_labelme_document("a.jpg", ("x", "polygon", SQUARE), imageHeight=WIDTH, imageWidth=HEIGHT),
        "drawn on 48×40",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_invalid_annotation_file_is_rejected(case):
    name, content, message = CASES[case]
    write_images("a.jpg", "../outside.jpg")
    write_file(name, content)
    with pytest.raises(UserError, match=message):
        segcore.prepare("in", "out")
