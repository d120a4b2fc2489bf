"""Reads arbitrary directories of images and mask files. This is the fallback for sources in no known layout."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from segcore.data.io.files import SourceFile
from segcore.data.prepare.discovery import file_classification, path_tokens
from segcore.data.prepare.discovery.ambiguity import check_unambiguous_pairing
from segcore.data.prepare.discovery.file_classification import RasterCandidate
from segcore.data.prepare.discovery.pairing import Pairing, pair_images_with_masks, partition_images_and_masks
from segcore.data.prepare.formats import annotation_io
from segcore.data.prepare.inputs import BinaryMasks, ImageFile
from segcore.data.prepare.options import PrepareOptionError
from segcore.data.prepare.source import SamplePair, Source
from segcore.data.subsampling import sample_evenly
from segcore.errors import UserError
from segcore.labels import ClassRow

LAYOUT_NAME = "folders"  # Manifests store it, and `inspect` prints it.
INSTANCE_CLASS_NAME = "foreground"
SHAPE_FORMAT_NAMES = "LabelMe, COCO, YOLO, CVAT for images, Label Studio JSON, VIA 2 JSON or GeoJSON"
UNSUPPORTED_VECTOR_SUFFIXES = (".geojson.gz", ".shp", ".gpkg", ".kml")
UNSUPPORTED_SUFFIXES = (
    ".json",
    ".xml",
    ".qpdata",
    ".nii",
    ".nii.gz",
    ".nrrd",
    ".mha",
    ".dcm",
    *UNSUPPORTED_VECTOR_SUFFIXES,
)
CSV_EXPORT_MARKERS = (b"region_shape_attributes", b"original_width")  # From VIA and from Label Studio.
EXPLICIT_PAIRING_HINT = (
    "Select them with globs: segcore prepare SOURCE DEST --images 'photos/**' --masks 'drawn/**'\n"
    "Or put a pairs.csv in the source, with the columns image and mask."
)


def read(files: Sequence[SourceFile], layout: str = LAYOUT_NAME) -> Source:
    candidates = file_classification.classify_by_name([file for file in files if file.is_image])
    pairing = pair_images_with_masks(candidates)
    if not pairing.is_complete:
        file_classification.classify_by_content(candidates)
        pairing = pair_images_with_masks(candidates)
    images, masks = partition_images_and_masks(candidates)
    if not images or not masks:
        raise _make_single_role_error(files, len(candidates), "masks" if masks else "images")
    return build_source_from_pairing(candidates, pairing, layout)


def has_mask_pairs(files: Sequence[SourceFile]) -> bool:
    """Return whether at least half of the rasters in ``files`` form pairs of an image and a mask, by their content."""
    candidates = file_classification.classify_by_name([file for file in files if file.is_image])
    file_classification.classify_by_content(candidates)
    return 4 * len(pair_images_with_masks(candidates).masks_by_image) >= len(candidates) > 0


def _make_single_role_error(files: Sequence[SourceFile], raster_count: int, role_name: str) -> UserError:
    """Explain a source whose rasters are all images or all masks, naming an unsupported format if it has one."""
    suffix_counts = Counter(file.suffix for file in files if not file.is_image)
    for suffix, count in suffix_counts.most_common(1):
        if 2 * count >= raster_count > 1:
            return UserError(
                f"Found {raster_count:,} raster files that all look like {role_name}, and {count:,} {suffix} files in "
                f"an unsupported format. Save them as PNG or TIFF, or export the labels as {SHAPE_FORMAT_NAMES}."
            )
    for file in files:
        is_csv_export = file.suffix == ".csv" and annotation_io.contains_any_marker(file, *CSV_EXPORT_MARKERS)
        if is_csv_export or file.entry.path.lower().endswith(UNSUPPORTED_SUFFIXES):
            return UserError(
                f"Found no pairs of images and masks. {file} may hold labels, but is in an unsupported format. "
                f"Export the labels as PNG or TIFF masks, {SHAPE_FORMAT_NAMES}."
            )
    return PrepareOptionError(
        f"Found {raster_count:,} raster files, but not both images and masks: all look like {role_name}. There are no "
        f"labels from {SHAPE_FORMAT_NAMES} either.\n{EXPLICIT_PAIRING_HINT}"
    )


def build_source_from_pairing(candidates: Sequence[RasterCandidate], pairing: Pairing, layout: str) -> Source:
    if not pairing.masks_by_image and not pairing.ambiguous:
        images, masks = partition_images_and_masks(candidates)
        raise UserError(
            "No image could be paired with a mask: their names have too little in common, as "
            f"{images[0].file} and {masks[0].file}.\n"
            "Put a pairs.csv in the source, with the columns image and mask, and a row for each pair."
        )
    has_instance_masks = any(len(masks) > 1 for masks in pairing.masks_by_image.values())
    if has_instance_masks or not pairing.is_complete:
        file_classification.group_by_name_pattern(candidates)
        check_unambiguous_pairing(pairing)

    source = Source(layout)
    if has_instance_masks:
        source.annotation_classes = [ClassRow(INSTANCE_CLASS_NAME)]
        source.notes.append("Each object has its own mask file. They are merged into one class.")
    for image, masks in pairing.masks_by_image.items():
        if has_instance_masks:
            annotation = BinaryMasks(tuple((INSTANCE_CLASS_NAME, mask.file) for mask in masks))
            source.pairs.append(SamplePair(ImageFile(image.file), annotation))
        else:
            source.pairs.append(SamplePair.from_files(image.file, masks[0].file))
    for group in pairing.ambiguous:
        paths = ", ".join(str(candidate.file) for candidate in group[:6])
        source.problems.append(f"{paths}: it is not clear which mask belongs to which image")
        source.handled_files.update(candidate.file for candidate in group)

    unmatched_images, unmatched_masks = partition_images_and_masks(pairing.unmatched)
    for mask in unmatched_masks:
        source.problems.append(f"{mask.file}: it has no image")
        source.handled_files.add(mask.file)
    if unmatched_images:
        _handle_unmatched_images(source, unmatched_images, list(pairing.masks_by_image))
    return source


def _is_in_test_directory(candidate: RasterCandidate) -> bool:
    return "test" in map(path_tokens.parse_strict_split_name, candidate.directories)


def _handle_unmatched_images(
    source: Source, unmatched_images: Sequence[RasterCandidate], paired_images: Sequence[RasterCandidate]
) -> None:
    """Exclude the files that are evidently not training samples, and record the others as unlabeled images."""
    has_pairs_at_root = any(not image.directories for image in paired_images)
    has_test_labels = any(map(_is_in_test_directory, paired_images))
    paired_stems = {image.stem for image in paired_images if image.role_from_name == "image"}
    paired_groups = {image.name_group for image in paired_images}
    files_by_reason = defaultdict(list)
    for image in unmatched_images:
        is_other_kind = image.role_from_name != "image" and image.name_group not in paired_groups
        if _is_in_test_directory(image) and not has_test_labels:
            files_by_reason["test images, which have no masks"].append(image.file)
        elif not image.directories and not has_pairs_at_root:
            files_by_reason["images outside the data directories"].append(image.file)
        elif is_other_kind and (image.stem in paired_stems or image.role_from_name):
            files_by_reason["other images of the same scenes, which are not masks"].append(image.file)
        else:
            source.unlabeled_images.append(image.file)
    for reason, files in files_by_reason.items():
        source.exclude_files(files, reason)


def check_roles_not_swapped(pairs: Sequence[SamplePair]) -> None:
    """Raise ``PrepareOptionError`` if the images look like masks and the masks like images."""
    sample = sample_evenly(pairs, 3)
    if any(file_classification.is_mask_like(pair.mask.files[0]) for pair in sample):
        return
    if all(file_classification.is_mask_like(pair.file) for pair in sample):
        raise PrepareOptionError(
            f"{pairs[0].mask} looks like a photo, and {pairs[0].image} like its mask.\n{EXPLICIT_PAIRING_HINT}"
        )
