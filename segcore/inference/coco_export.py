"""Writes predictions to a COCO annotation file, merging them with those of earlier ``predict`` calls."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from segcore.labels import IGNORE_NAME, find_background_index
from segcore.storage import StoragePath, output_signature

# "image" is a COCO image record. "objects" lists its annotations, each with a class name as its "category".
AnnotatedImage = dict[str, Any]


def write_coco(path: StoragePath, images: Sequence[AnnotatedImage], class_names: Sequence[str]) -> None:
    """Write ``images`` to ``path``. They replace any existing entries that have the same ``file_name``."""
    existing_images, existing_class_names = _read_existing_images(path)
    images_by_name = {image["image"]["file_name"]: image for image in (*existing_images, *images)}
    merged_images = [images_by_name[name] for name in sorted(images_by_name)]
    category_ids = _assign_category_ids(merged_images, class_names, existing_class_names)

    image_records = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(merged_images, 1):
        image_records.append(image["image"] | {"id": image_id})
        for source_annotation in image["objects"]:
            annotation = dict(source_annotation)
            annotation["category_id"] = category_ids[annotation.pop("category")]
            annotation["image_id"] = image_id
            annotation["id"] = len(annotations) + 1
            annotations.append(annotation)

    categories = [{"id": category_id, "name": name, "supercategory": ""} for name, category_id in category_ids.items()]
    document = {
        "info": {"description": "Predictions by segcore"},
        "licenses": [],
        "categories": categories,
        "images": image_records,
        "annotations": annotations,
    }
    path.write(output_signature.add_signature(json.dumps(document).encode()))


def _assign_category_ids(
    images: Sequence[AnnotatedImage], class_names: Sequence[str], existing_class_names: Sequence[str]
) -> dict[str, int]:
    """Number the model's classes from 1, followed by any other category in use. The background gets no ID."""
    used_names = {annotation["category"] for image in images for annotation in image["objects"]}
    category_names = list(class_names)
    for name in [*existing_class_names, IGNORE_NAME]:
        if name in used_names and name not in category_names:
            category_names.append(name)
    background_index = find_background_index(class_names)
    return {name: index + 1 for index, name in enumerate(category_names) if index != background_index}


def _read_existing_images(path: StoragePath) -> tuple[list[AnnotatedImage], list[str]]:
    """Return the images and category names in ``path``, if segcore wrote it. Deleted image files are omitted."""
    if not path.is_file() or not output_signature.has_valid_signature(path):
        return [], []
    document = path.read_json()
    names_by_id = {category["id"]: category["name"] for category in document["categories"]}
    annotations_by_image_id = defaultdict(list)
    for annotation in document["annotations"]:
        class_name = names_by_id[annotation["category_id"]]
        annotations_by_image_id[annotation["image_id"]].append(annotation | {"category": class_name})
    existing_files = {entry.path for entry in path.parent.walk()}
    images = [
        {"image": record, "objects": annotations_by_image_id[record["id"]]}
        for record in document["images"]
        if record["file_name"] in existing_files
    ]
    return images, list(names_by_id.values())
