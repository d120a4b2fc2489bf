"""Reading COCO annotations."""

import numpy as np
from pycocotools import mask as coco_mask

import segcore
from tests.fixtures.annotations import HEIGHT, SQUARE, TRIANGLE, WIDTH, make_coco_document, rasterize_with_pycocotools
from tests.fixtures.samples import read_prepared_samples
from tests.fixtures.source_files import write_file, write_images


def test_polygons_and_compressed_and_uncompressed_rle_are_read():
    write_images("train2017/a.jpg", "train2017/b.jpg", "train2017/empty.jpg", "val2017/a.jpg")
    square_mask = rasterize_with_pycocotools(SQUARE)
    compressed_rle = coco_mask.encode(np.asfortranarray(square_mask, np.uint8))
    compressed_rle["counts"] = compressed_rle["counts"].decode()
    uncompressed_rle = {"size": [HEIGHT, WIDTH], "counts": [HEIGHT, 2 * HEIGHT, HEIGHT * (WIDTH - 3)]}
    train_annotations = [(0, 7, [TRIANGLE]), (0, 3, compressed_rle), (1, 7, uncompressed_rle)]
    train_document = make_coco_document(["a.jpg", "b.jpg", "empty.jpg"], train_annotations)
    write_file("annotations/instances_train2017.json", train_document)
    write_file("annotations/instances_val2017.json", make_coco_document(["a.jpg"], [(0, 3, [SQUARE]), (0, 7, [])]))
    write_file("annotations/person_keypoints_val2017.json", make_coco_document(["a.jpg"], [(0, 7, [TRIANGLE])]))

    manifest = segcore.prepare("in", "out")
    assert manifest.names == ["background", "apple", "pear"]
    assert manifest.splits["val"].images == 1
    # The 4×4 bounding box of the annotation without a segmentation is ignored.
    assert manifest.splits["val"].ignored == 16
    samples = read_prepared_samples("out")
    expected_mask = np.where(square_mask, 1, 2 * rasterize_with_pycocotools(TRIANGLE))
    np.testing.assert_array_equal(samples["train2017/a.jpg"].mask, expected_mask)
    assert samples["train2017/b.jpg"].mask[0, :4].tolist() == [0, 2, 2, 0]
    assert not samples["train2017/empty.jpg"].mask.any()
