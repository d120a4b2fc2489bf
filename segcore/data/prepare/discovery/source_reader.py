"""Detects the layout of a source, finds its class table and its splits, and accounts for every file in it."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from segcore.data.io.files import SourceFile
from segcore.data.prepare import tiff_tiling
from segcore.data.prepare.discovery import class_tables, file_classification, splits
from segcore.data.prepare.formats import (
    camvid,
    cityscapes,
    coco,
    cvat,
    directories,
    geojson,
    globs,
    label_studio,
    labelme,
    nnunet,
    pairs_csv,
    via,
    voc,
    yolo,
)
from segcore.data.prepare.inputs import EmptyAnnotation, ImageFile
from segcore.data.prepare.masks.rasterization import ShapeAnnotation
from segcore.data.prepare.options import PrepareOptionError, PrepareOptions
from segcore.data.prepare.source import SamplePair, Source
from segcore.data.shards import SHARD_SUFFIX
from segcore.data.subsampling import sample_evenly
from segcore.errors import format_count

# Each reader returns None unless the files are in its format. The fallback is `directories.read`.
LAYOUT_READERS = (pairs_csv.read, cityscapes.read, camvid.read, voc.read, nnunet.read, labelme.read_exported)
SHAPE_READERS = (labelme.read, coco.read, cvat.read, yolo.read, label_studio.read)
# These also take a class table, which selects the attribute of the shapes that holds their class.
ATTRIBUTE_SHAPE_READERS = (via.read, geojson.read)

MAX_LISTED_UNLABELED = 20
MAX_LISTED_DIRECTORIES = 5
MAX_LISTED_FILE_TYPES = 12
UNLABELED_HINT = (
    "For images without a mask, pass --unlabelled skip if they are yet to be labeled, or --unlabelled background if "
    "they show no defect and no object, which labels all their pixels as background."
)


def read_source(files: Sequence[SourceFile], options: PrepareOptions) -> Source:
    """Return the sample pairs in ``files``, sorted by image path, with their splits and class table."""
    source = _read_layout(files, options)
    _handle_unlabeled_images(source, options.unlabelled)
    if not source.annotation_classes and not source.has_splits and not options.resplit:
        yolo.apply_data_yaml_splits(source, files)
    splits.assign_source_splits(source, files, options.resplit)
    source.custom_table = class_tables.load_class_table(options.classes) or class_tables.find_class_table(files, source)
    source.pairs.sort(key=lambda pair: str(pair.image))
    tiff_tiling.expand_pages_and_tiles(source)
    _report_unused_files(source, files)
    return source


def _read_layout(files: Sequence[SourceFile], options: PrepareOptions) -> Source:
    if options.images or options.masks:
        return _read_selected_files(files, options)
    for read in LAYOUT_READERS:
        if source := read(files):
            return source
    rasters = [file for file in files if file.is_image]
    # If a tool has exported both masks and shapes, the masks are its own rendering, and take precedence.
    may_have_shapes = len(rasters) < len(files) and not _has_mask_files(rasters)
    if not may_have_shapes:
        return directories.read(files)
    # A GeoJSON file beside masks, such as an area of interest, must not make images of those masks.
    geojson_files = set(geojson.find_files(files))
    excluded_files = geojson_files if geojson_files and directories.has_mask_pairs(files) else set()
    label_files = [file for file in files if file not in excluded_files]
    return _read_shapes(files, label_files, options) or directories.read(files)


def _read_selected_files(files: Sequence[SourceFile], options: PrepareOptions) -> Source:
    images = globs.filter_by_glob(files, options.images, "--images") if options.images else None
    masks = globs.filter_by_glob(files, options.masks, "--masks") if options.masks else None
    if not any(file.is_image for file in masks or ()):
        selected_images = set(images or files)
        selected_files = [file for file in files if file in selected_images or not file.is_image]
        if source := _read_shapes(selected_files, masks or files, options):
            return source
    return globs.read(files, images, masks)


def _has_mask_files(rasters: Sequence[SourceFile]) -> bool:
    """Return whether at least a third of ``rasters``, but not all, are named as masks, and a sample looks like one."""
    candidates = file_classification.classify_by_name(rasters)
    masks = [candidate.file for candidate in candidates if candidate.role_from_name == "mask"]
    if not len(masks) < len(rasters) <= 3 * len(masks):
        return False
    return any(map(file_classification.is_mask_like, sample_evenly(masks, 3)))


def _read_shapes(
    files: Sequence[SourceFile], label_files: Sequence[SourceFile], options: PrepareOptions
) -> Source | None:
    table = class_tables.load_class_table(options.classes) or class_tables.find_standard_table(files)
    readers: list[Callable[..., Source | None]] = [*SHAPE_READERS]
    readers += [partial(read, table=table) for read in ATTRIBUTE_SHAPE_READERS]
    source = next(filter(None, (read(files, label_files) for read in readers)), None)
    if not source:
        return None
    _check_no_unread_labels(source, label_files)
    empty_pairs = [pair for pair in source.pairs if isinstance(pair.mask, ShapeAnnotation) and not pair.mask.shapes]
    if empty_pairs:
        count = format_count(len(empty_pairs), "image")
        source.notes.append(f"Found {count} with no shape, such as {empty_pairs[0].image}.")
    labeled_images = {pair.file for pair in source.pairs}
    source.unlabeled_images = [file for file in files if file.is_image and file not in labeled_images]
    source.should_skip_unlabeled = True
    return source


def _check_no_unread_labels(source: Source, label_files: Sequence[SourceFile]) -> None:
    """Raise ``PrepareOptionError`` if ``label_files`` also has labels in a format other than that of ``source``."""
    unread_files = [file for file in label_files if file not in source.handled_files]
    for find_files in (label_studio.find_files, via.find_files, geojson.find_files):
        for file in find_files(unread_files):
            raise PrepareOptionError(
                f"The source has {source.layout}, and {file} has labels in another format. Select the label files of "
                f"one format in `segcore prepare`, as with --masks {shlex.quote(str(file))}."
            )
    read_stems = {file.path.name.partition(".")[0] for file in source.handled_files}
    for file in unread_files:
        # A file with the name of one that was read is the original from which that was converted.
        is_converted = file.path.name.partition(".")[0] in read_stems
        if file.path.name.lower().endswith(directories.UNSUPPORTED_VECTOR_SUFFIXES) and not is_converted:
            raise PrepareOptionError(
                f"{file} may hold labels, but is in an unsupported format. Convert it to uncompressed GeoJSON, or "
                "select the other label files with --masks in `segcore prepare`."
            )


def _handle_unlabeled_images(source: Source, policy: str | None) -> None:
    """Apply ``policy``, the value of ``--unlabelled``. Without one, an image that lacks a mask is a problem."""
    images = source.unlabeled_images
    if not images:
        return
    source.handled_files.update(images)
    if policy == "background":
        source.pairs += [SamplePair(ImageFile(image), EmptyAnnotation()) for image in images]
        source.notes.append(f"Labeled {format_count(len(images), 'image')} without labels as all background.")
    elif policy == "skip":
        source.exclude_files(images, "images without labels")
    elif source.should_skip_unlabeled:
        source.exclude_files(images, "images without labels (if they contain no object, pass --unlabelled background)")
    else:
        source.problems += [f"{image}: it has no mask" for image in images[:MAX_LISTED_UNLABELED]]
        remaining_counts = Counter(image.path.parent for image in images[MAX_LISTED_UNLABELED:])
        for directory, count in remaining_counts.most_common(MAX_LISTED_DIRECTORIES):
            source.problems.append(f"{directory}/: {format_count(count, 'more image')} with no mask")
        source.hint = UNLABELED_HINT


def _report_unused_files(source: Source, files: Sequence[SourceFile]) -> None:
    paired_files = {file for pair in source.pairs for file in (*pair.image.files, *pair.mask.files)}
    unused_files = [file for file in files if file not in paired_files and file not in source.handled_files]
    dataset_directories = {file.path.parent.parent for file in unused_files if file.entry.path.endswith(SHARD_SUFFIX)}
    for directory in sorted(dataset_directories):
        source.notes.append(f"Left out the prepared data in {directory}. To add to it, pass it as a separate source.")
        unused_files = [file for file in unused_files if not file.path.is_relative_to(directory / "shards")]

    files_by_type = defaultdict(list)
    for file in unused_files:
        files_by_type["image" if file.is_image else file.suffix or "other"].append(file)
    descriptions = [_describe_files(group, file_type) for file_type, group in files_by_type.items()]
    if descriptions:
        ending = " and more" if len(descriptions) > MAX_LISTED_FILE_TYPES else ""
        source.notes.append(f"Not used: {'; '.join(descriptions[:MAX_LISTED_FILE_TYPES])}{ending}.")


def _describe_files(files: Sequence[SourceFile], file_type: str) -> str:
    if len(files) <= 3:
        return ", ".join(map(str, files))
    return f"{len(files):,} {file_type} files, such as {files[0]}"
