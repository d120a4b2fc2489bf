"""Reads Pascal VOC's layout (Everingham et al., 2010): ``JPEGImages``, ``SegmentationClass`` and split lists."""

import re
from collections.abc import Sequence

from segcore.data.io.files import SourceFile
from segcore.data.prepare.discovery import split_lists
from segcore.data.prepare.formats import directories
from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.source import Source
from segcore.labels import ClassRow

CLASS_NAMES = [
    "background",
    "aeroplane",
    "bicycle",
    "bird",
    "boat",
    "bottle",
    "bus",
    "car",
    "cat",
    "chair",
    "cow",
    "diningtable",
    "dog",
    "horse",
    "motorbike",
    "person",
    "pottedplant",
    "sheep",
    "sofa",
    "train",
    "tvmonitor",
]


def _make_class_row(index: int) -> ClassRow:
    """Return the class with its VOC color, whose channels take the bits of ``index`` in turn, high bit first."""
    red, green, blue = (
        sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(2)) for channel in range(3)
    )
    return ClassRow(CLASS_NAMES[index], (red, green, blue), index)


TABLE = ClassTable("Pascal VOC's 21 classes", tuple(map(_make_class_row, range(len(CLASS_NAMES)))))


def read(files: Sequence[SourceFile]) -> Source | None:
    masks = [file for file in files if file.is_image and "/SegmentationClass/" in f"/{file}"]
    images = [file for file in files if file.is_image and "/JPEGImages/" in f"/{file}"]
    if not masks or not images:
        return None
    list_files = [file for file in files if file.suffix == ".txt" and file.path.parent.name == "Segmentation"]
    if list_files:  # Most of VOC's images are for its other tasks, and have no mask.
        labeled_stems = {file.path.stem for file in masks}
        images = [file for file in images if file.path.stem in labeled_stems] or images
    source = directories.read(images + masks, "Pascal VOC")
    split_lists.assign_splits_from_lists(source, list_files)
    source.has_splits = any(pair.split for pair in source.pairs)
    # Labeling tools export other classes in this layout, so VOC's table applies only to VOC's file names.
    if all(re.fullmatch(r"20(0[7-9]|1[0-2])_\d{6}", file.path.stem) or "VOC2007" in file.path.parts for file in masks):
        source.layout_table = TABLE
    return source
