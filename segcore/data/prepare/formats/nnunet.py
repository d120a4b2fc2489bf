"""Reads nnU-Net's raw layout for 2-D images (Isensee et al., 2021). Its ``dataset.json`` is an ordinary class table."""

import re
from collections import defaultdict
from collections.abc import Sequence

from segcore.data.io.files import SourceFile
from segcore.data.prepare.inputs import BandFiles, ImageFile, MaskFile
from segcore.data.prepare.source import SamplePair, Source

_IMAGE_PATH_PATTERN = re.compile(r"(.*)images(Tr|Ts)/([^/]+)_\d{4}\.\w+")
_MASK_PATH_PATTERN = re.compile(r"(.*)labels(Tr|Ts)/([^/]+)\.\w+")


def read(files: Sequence[SourceFile]) -> Source | None:
    images = defaultdict(list)  # Both are keyed by (prefix, "Tr" or "Ts", case name).
    masks = {}
    for file in (file for file in files if file.is_image):
        if match := _IMAGE_PATH_PATTERN.fullmatch(str(file)):
            images[match.groups()].append(file)
        elif match := _MASK_PATH_PATTERN.fullmatch(str(file)):
            masks[match.groups()] = file
    if not images.keys() & masks.keys():
        return None
    source = Source("nnU-Net", has_splits=True)
    unlabeled_test_files = []
    for case, band_files in images.items():
        split = "train" if case[1] == "Tr" else "test"
        if case in masks:
            image = BandFiles(tuple(band_files)) if len(band_files) > 1 else ImageFile(band_files[0])
            source.pairs.append(SamplePair(image, MaskFile(masks[case]), split))
        elif split == "train":
            source.unlabeled_images.append(band_files[0])
        else:
            unlabeled_test_files += band_files
    source.problems += [f"{mask}: it has no image" for case, mask in masks.items() if case not in images]
    source.exclude_files(unlabeled_test_files, "test images, which have no masks")
    return source
