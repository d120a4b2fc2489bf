"""Summarizes a dataset for the automatic plan, from its manifest and the statistics of all its masks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segcore.data import symmetry
from segcore.data.dataset import Dataset
from segcore.data.manifest import Manifest
from segcore.data.mask_statistics import compute_width
from segcore.data.resize_spec import ResizeSpec
from segcore.data.sample_statistics import SampleStatistics, load_statistics
from segcore.labels import is_background
from segcore.planning.rare_objects import RareObjects, find_rare_objects
from segcore.storage import StoragePath

MIN_RAREST_CLASS_IMAGES = 10  # A training subset should contain the rarest class in this many images.


@dataclass(frozen=True)
class DatasetStatistics:
    """The properties of a dataset that the automatic plan depends on. Sizes are in pixels, after ``resize``.

    Attributes:
        min_image_count: The size of the smallest training subset that is likely to contain every class several times.
        typical_size: The height and width of the training image with the median area.
        min_side: The shorter side of the training image at the 10th percentile of area.
        class_fractions: The fraction of the labeled training pixels, for each class that occurs in the training split.
        class_widths: The mean width (twice the area divided by the perimeter), for each class that occurs in the
            training or validation split.
        thinnest_object: The class and width of the thinnest object in any mask. It is None if some images are too
            small to be downscaled, because their objects are not measured.
        vertical_asymmetry: The evidence that the images have a fixed up direction, if there is any.
        horizontal_asymmetry: The evidence that a horizontal flip would turn one class into another, if there is any.
        cache_bytes: The space that the node cache's size limit leaves for encoder features.
        rare_objects: The statistics of the rare classes, if the dataset consists of rare objects on a background.
    """

    train_image_count: int
    min_image_count: int
    band_count: int
    is_resized: bool
    typical_size: tuple[int, int]
    min_side: int
    train_pixels: int
    val_pixels: int
    class_fractions: dict[str, float]
    class_widths: dict[str, float]
    thinnest_object: tuple[str, float] | None
    vertical_asymmetry: str | None
    horizontal_asymmetry: str | None
    cache_bytes: float
    rare_objects: RareObjects | None = None


def compute_dataset_statistics(
    dataset_path: StoragePath, manifest: Manifest, resize: tuple[int, int] | None, cache_gb: float | None
) -> DatasetStatistics:
    """Return the statistics of a prepared dataset, for the settings ``resize`` and ``cache_gb``."""
    resize = resize or manifest.resize
    resize_spec = ResizeSpec(resize)
    class_names = manifest.names
    train = manifest.get_split("train")
    train_shapes = train.shapes
    train_pixels = train.count_input_pixels(resize_spec)
    labeled_pixels = sum(train.pixels)

    records = _load_mask_records(dataset_path, manifest)
    train_records = records[records["row"] < train.images]
    areas = np.bincount(records["label"], records["area"], len(class_names))
    perimeters = np.bincount(records["label"], records["outline"], len(class_names))
    resize_factor = math.sqrt(train_pixels / train.count_input_pixels(ResizeSpec()))
    widths = resize_factor * compute_width(areas, perimeters)

    min_image_count = train.images
    if manifest.is_content_ordered:  # Otherwise the dataset does not support subsets.
        # This approximates the fraction of the images that contain the rarest class.
        rarest_class_frequency = min(filter(None, train.pixels_where_present)) / labeled_pixels
        min_image_count = math.ceil(MIN_RAREST_CLASS_IMAGES / rarest_class_frequency)

    return DatasetStatistics(
        train_image_count=train.images,
        min_image_count=min_image_count,
        band_count=manifest.scaler.band_count,
        is_resized=bool(resize),
        typical_size=resize or train_shapes[len(train_shapes) // 2],
        min_side=min(resize or train_shapes[len(train_shapes) // 10]),
        train_pixels=train_pixels,
        val_pixels=manifest.get_split("val").count_input_pixels(resize_spec),
        class_fractions={
            name: pixels / labeled_pixels for name, pixels in zip(class_names, train.pixels, strict=True) if pixels
        },
        class_widths={name: float(width) for name, width in zip(class_names, widths, strict=True) if width},
        thinnest_object=_find_thinnest_object(records, class_names, areas, perimeters),
        vertical_asymmetry=symmetry.find_vertical_asymmetry(records, class_names),
        # A val split can be one video, whose frames the sign test would count as independent evidence.
        horizontal_asymmetry=symmetry.find_horizontal_asymmetry(train_records, class_names),
        cache_bytes=Dataset(dataset_path, manifest, cache_gb, resize_spec).free_cache_bytes,
        rare_objects=find_rare_objects(train_records, train.pixels),
    )


def _load_mask_records(dataset_path: StoragePath, manifest: Manifest) -> np.ndarray:
    """Return one ``RECORD_DTYPE`` record for each class in each training mask, then in each validation mask."""
    split_statistics = [load_statistics(dataset_path, manifest, split).serialize() for split in ("train", "val")]
    return SampleStatistics.concatenate(split_statistics).records


def _find_thinnest_object(
    records: np.ndarray, class_names: Sequence[str], areas: np.ndarray, perimeters: np.ndarray
) -> tuple[str, float] | None:
    """Return the class and width of the thinnest connected component, given the total area and perimeter by class.

    Thin background components are usually gaps between objects, and are ignored. They do count if the background is on
    average thinner than the other classes, because it is then the structure of interest, such as cell membranes.
    """
    is_foreground = np.array([not is_background(name) for name in class_names])
    foreground_width = compute_width(areas[is_foreground].sum(), perimeters[is_foreground].sum())
    is_object_class = is_foreground | (compute_width(areas, perimeters) < foreground_width)
    object_records = records[is_object_class[records["label"]]]
    object_widths = object_records["thinnest"].astype(float)
    if not len(object_records) or np.isnan(object_widths).any():
        return None
    index = object_widths.argmin()
    return class_names[object_records["label"][index]], float(object_widths[index])
