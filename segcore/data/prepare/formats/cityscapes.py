"""Reads Cityscapes (Cordts et al., 2016): ``leftImg8bit`` frames with ``gtFine`` masks of ``labelIds``."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from segcore.data.io.files import SourceFile
from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.masks.decoding import decode_mask
from segcore.data.prepare.source import SamplePair, Source
from segcore.data.subsampling import sample_evenly
from segcore.errors import ImageDecodeError, UserError
from segcore.labels import IGNORE_INDEX, ClassRow, count_pixel_values

IMAGE_SUFFIX = "_leftImg8bit.png"
MASK_SUFFIX = "_gtFine_labelIds.png"
TRAIN_ID_SUFFIX = "_gtFine_labelTrainIds.png"
LABELED_SPLITS = ("train", "val")
UNLABELED_SPLITS = ("test", "train_extra")

_EVALUATED_CLASSES = (
    ClassRow("road", (128, 64, 128), 7),
    ClassRow("sidewalk", (244, 35, 232), 8),
    ClassRow("building", (70, 70, 70), 11),
    ClassRow("wall", (102, 102, 156), 12),
    ClassRow("fence", (190, 153, 153), 13),
    ClassRow("pole", (153, 153, 153), 17),
    ClassRow("traffic light", (250, 170, 30), 19),
    ClassRow("traffic sign", (220, 220, 0), 20),
    ClassRow("vegetation", (107, 142, 35), 21),
    ClassRow("terrain", (152, 251, 152), 22),
    ClassRow("sky", (70, 130, 180), 23),
    ClassRow("person", (220, 20, 60), 24),
    ClassRow("rider", (255, 0, 0), 25),
    ClassRow("car", (0, 0, 142), 26),
    ClassRow("truck", (0, 0, 70), 27),
    ClassRow("bus", (0, 60, 100), 28),
    ClassRow("train", (0, 80, 100), 31),
    ClassRow("motorcycle", (0, 0, 230), 32),
    ClassRow("bicycle", (119, 11, 32), 33),
)
_IGNORED_CLASSES = tuple(
    ClassRow("void", None, value, True) for value in range(34) if all(row.value != value for row in _EVALUATED_CLASSES)
)
TABLE = ClassTable("Cityscapes' 19 training classes", _EVALUATED_CLASSES + _IGNORED_CLASSES)
TRAIN_ID_TABLE = ClassTable(
    "Cityscapes' train ids", tuple(replace(row, value=index) for index, row in enumerate(_EVALUATED_CLASSES))
)


def read(files: Sequence[SourceFile]) -> Source | None:
    images = _index_by_frame(files, IMAGE_SUFFIX)
    label_id_masks = _index_by_frame(files, MASK_SUFFIX)
    masks = label_id_masks or _index_by_frame(files, TRAIN_ID_SUFFIX)
    if not images and not masks:
        return None
    if not images or not masks:
        raise UserError(
            f"This looks like Cityscapes, but has no *{MASK_SUFFIX if images else IMAGE_SUFFIX} files. Pass both "
            "leftImg8bit and gtFine: the directory that holds the two, or both zip files."
        )
    source = Source("Cityscapes", has_splits=True)
    source.handled_files.update(
        file for file in files if "_gtFine_" in file.entry.path or file.entry.path.endswith(IMAGE_SUFFIX)
    )
    skipped_count = 0
    for frame in sorted(images.keys() | masks.keys()):
        file = images.get(frame) or masks[frame]
        split = next((part for part in reversed(file.path.parts) if part in LABELED_SPLITS + UNLABELED_SPLITS), None)
        if split in UNLABELED_SPLITS:
            skipped_count += 1
        elif frame in images and frame in masks:
            source.pairs.append(SamplePair.from_files(images[frame], masks[frame], split))
        else:
            source.problems.append(f"{file}: it has no {'mask' if frame in images else 'image'}")
    if skipped_count:
        source.notes.append(f"Left out {skipped_count:,} test and extra frames, which have no usable fine labels.")
    source.layout_table = TABLE if label_id_masks and not _has_train_ids(source.pairs) else TRAIN_ID_TABLE
    return source


def _index_by_frame(files: Sequence[SourceFile], suffix: str) -> dict[str, SourceFile]:
    return {file.path.name.removesuffix(suffix): file for file in files if file.entry.path.endswith(suffix)}


def _has_train_ids(pairs: Sequence[SamplePair]) -> bool:
    """Return whether the ``labelIds`` files were converted to train ids in place, as they are in some copies."""
    counts = np.zeros(256, np.int64)
    for pair in sample_evenly(pairs, 8):
        with suppress(ImageDecodeError):
            counts += count_pixel_values(decode_mask(pair.mask.files[0].read()).pixels)[:256]
    if counts[len(_EVALUATED_CLASSES) : IGNORE_INDEX].any():
        return False
    is_mostly_void = 2 * sum(counts[row.value] for row in _IGNORED_CLASSES) > counts.sum()
    return bool(counts[IGNORE_INDEX] or is_mostly_void)
