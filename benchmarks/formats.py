"""Time `prepare` on the same labels in each input format, and `predict` in each output format.

python benchmarks/formats.py [reading] [writing]
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from xml.etree import ElementTree

import cv2
import numpy as np
from common import compare_commands, create_temp_workspace, time_cli, write_frames
from PIL import Image

import segcore

# Each input has an image count, an image size (height, width), and an object count per image.
INPUTS = {"many small": (2000, (256, 256), 5), "few large": (20, (3000, 4000), 200)}
CLASS_NAMES = ("apple", "pear", "plum")
VERTEX_COUNT = 24
Shapes = list[tuple[int, np.ndarray]]  # Each shape is a class index and a polygon's (x, y) vertices.
Size = tuple[int, int]


def write_masks(root: Path, labels: dict[str, Shapes], size: Size) -> None:
    (root / "masks").mkdir()
    for name, shapes in labels.items():
        mask = np.zeros(size, np.uint8)
        for index, points in shapes:
            cv2.fillPoly(mask, [points.astype(np.int32)], 1 + index)
        Image.fromarray(mask).save(root / f"masks/{name}.png")


def write_labelme(root: Path, labels: dict[str, Shapes], size: Size) -> None:
    for name, shapes in labels.items():
        records = [
            {"label": CLASS_NAMES[index], "shape_type": "polygon", "points": points.tolist()}
            for index, points in shapes
        ]
        document = {"shapes": records, "imagePath": f"{name}.jpg", "imageHeight": size[0], "imageWidth": size[1]}
        (root / f"images/{name}.json").write_text(json.dumps(document))


def write_coco(root: Path, labels: dict[str, Shapes], size: Size) -> None:
    document = {
        "images": [
            {"id": int(name), "file_name": f"{name}.jpg", "height": size[0], "width": size[1]} for name in labels
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES)],
        "annotations": [
            {"image_id": int(name), "category_id": index, "segmentation": [points.ravel().tolist()]}
            for name, shapes in labels.items()
            for index, points in shapes
        ],
    }
    (root / "annotations.json").write_text(json.dumps(document))


def write_yolo(root: Path, labels: dict[str, Shapes], size: Size) -> None:
    (root / "data.yaml").write_text(f"names: {list(CLASS_NAMES)}")
    (root / "labels").mkdir()
    for name, shapes in labels.items():
        lines = (" ".join(map(str, [index, *(points / size[::-1]).round(6).ravel()])) for index, points in shapes)
        (root / f"labels/{name}.txt").write_text("\n".join(lines))


def write_cvat(root: Path, labels: dict[str, Shapes], size: Size) -> None:
    document = ElementTree.Element("annotations")
    for name, shapes in labels.items():
        image = ElementTree.SubElement(document, "image", name=f"{name}.jpg", height=str(size[0]), width=str(size[1]))
        for index, points in shapes:
            ElementTree.SubElement(
                image, "polygon", label=CLASS_NAMES[index], points=";".join(f"{x},{y}" for x, y in points)
            )
    ElementTree.ElementTree(document).write(root / "annotations.xml")


def write_label_studio(root: Path, labels: dict[str, Shapes], size: Size) -> None:
    tasks = []
    for name, shapes in labels.items():
        results = [
            {
                "type": "polygonlabels",
                "original_height": size[0],
                "original_width": size[1],
                "value": {"points": (100 * points / size[::-1]).tolist(), "polygonlabels": [CLASS_NAMES[index]]},
            }
            for index, points in shapes
        ]
        tasks.append({"data": {"image": f"{name}.jpg"}, "annotations": [{"result": results}]})
    (root / "project.json").write_text(json.dumps(tasks))


def write_via(root: Path, labels: dict[str, Shapes], size: Size) -> None:
    document = {}
    for name, shapes in labels.items():
        regions = []
        for index, points in shapes:
            x_values, y_values = points.T.tolist()
            shape = {"name": "polygon", "all_points_x": x_values, "all_points_y": y_values}
            regions.append({"shape_attributes": shape, "region_attributes": {"class": CLASS_NAMES[index]}})
        document[f"{name}.jpg"] = {"filename": f"{name}.jpg", "regions": regions}
    (root / "via_region_data.json").write_text(json.dumps(document))


def write_geojson(root: Path, labels: dict[str, Shapes], size: Size) -> None:
    for name, shapes in labels.items():
        features = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [[*points.tolist(), points[0].tolist()]]},
                "properties": {"classification": {"name": CLASS_NAMES[index]}},
            }
            for index, points in shapes
        ]
        (root / f"images/{name}.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))


WRITERS = {
    "masks": write_masks,
    "labelme": write_labelme,
    "coco": write_coco,
    "yolo": write_yolo,
    "cvat": write_cvat,
    "label studio": write_label_studio,
    "via": write_via,
    "geojson": write_geojson,
}


def write_images(directory: Path, count: int, size: Size, object_count: int) -> dict[str, Shapes]:
    """Write ``count`` random JPEG files, and return random polygons for each, keyed by the file's stem."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    angles = np.linspace(0, 2 * np.pi, VERTEX_COUNT, endpoint=False)
    polygon = np.column_stack([np.cos(angles), np.sin(angles)]) * min(size) / (4 * object_count**0.5)
    labels = {}
    for image_index in range(count):
        noise = rng.integers(0, 256, (size[0] // 8, size[1] // 8, 3), np.uint8)
        Image.fromarray(cv2.resize(noise, size[::-1])).save(directory / f"{image_index}.jpg")
        centers = rng.uniform(0.12, 0.88, (object_count, 2)) * size[::-1]
        labels[str(image_index)] = [
            (index % len(CLASS_NAMES), (polygon + center).round(2)) for index, center in enumerate(centers)
        ]
    return labels


def measure_reading(directory: Path) -> None:
    for title, (count, size, object_count) in INPUTS.items():
        labels = write_images(directory / title / "images", count, size, object_count)
        commands = {}
        for format_name, write_labels in WRITERS.items():
            root = directory / title / format_name
            shutil.copytree(directory / title / "images", root / "images")
            write_labels(root, labels, size)
            commands[format_name] = lambda root=root: time_cli("prepare", root, mkdtemp(dir=directory))
        compare_commands(
            f"Seconds to prepare {count:,} images of {size[0]}×{size[1]} with {object_count} objects each", commands
        )


def measure_writing(directory: Path) -> None:
    def time_predict(images: Path, *options: str) -> tuple[float, str]:
        return time_cli("predict", run, images, "--out", mkdtemp(dir=directory), *options)

    run = segcore.train(data="demo", model="quick-unet", steps=150, storage=directory / "runs", track=False)["run"]
    options = {
        "masks": ["--no-overlays"],
        "masks and overlays": [],
        "masks and probabilities": ["--no-overlays", "--probabilities"],
        "labelme": ["--no-overlays", "--format", "labelme"],
        "coco": ["--no-overlays", "--format", "coco"],
        "geojson": ["--no-overlays", "--format", "geojson"],
    }
    for count, size in ((300, (256, 256)), (3, (3000, 4000))):
        images = write_frames(directory / f"frames-{count}", count, 0, size) / "leftImg8bit"
        commands = {name: partial(time_predict, images, *arguments) for name, arguments in options.items()}
        compare_commands(f"Seconds to predict {count} images of {size[0]}×{size[1]}", commands)


if __name__ == "__main__":
    parts = {"reading": measure_reading, "writing": measure_writing}
    for name in sys.argv[1:] or parts:
        with create_temp_workspace() as workspace:
            parts[name](workspace)
