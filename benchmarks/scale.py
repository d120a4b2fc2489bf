"""Measure time and peak memory on inputs that are too large for the tests.

python benchmarks/scale.py [coco] [scene] [photo] [files] [workers] [runs]
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import rasterio
from common import create_temp_workspace, print_time_and_memory, time_cli
from PIL import Image

import segcore

TINY_RUN_SETTINGS = {"model": "quick-unet", "model_args": {"width": 8}, "crop": 64, "steps": 20, "track": False}
GEOTIFF_PROFILE = {"driver": "GTiff", "crs": "EPSG:32633", "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 4e6)}


def write_random_images(directory: Path, count: int, side: int) -> None:
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for index in range(count):
        Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).save(directory / f"{index}.jpg")


def measure_coco(directory: Path) -> None:
    """Prepare as many images and annotations as COCO's train split has. The images are small, to save time."""
    count = 118_000
    rng = np.random.default_rng(0)
    write_random_images(directory / "coco/train", count, 32)
    images = [{"id": index, "file_name": f"{index}.jpg", "height": 32, "width": 32} for index in range(count)]
    angles = np.linspace(0, 6.2, 30)
    unit_circle = np.column_stack([np.cos(angles), np.sin(angles)])
    outlines = [json.dumps((unit_circle * radius + 16).round(3).ravel().tolist()) for radius in rng.uniform(2, 15, 99)]
    with (directory / "coco/instances_train.json").open("w") as file:
        categories = [{"id": index, "name": f"thing {index}"} for index in range(80)]
        file.write(json.dumps({"images": images, "categories": categories})[:-1] + ', "annotations": [')
        for index in range(860_000):
            ids = f'"image_id": {index % count}, "category_id": {index % 80}'
            file.write(f'{"," if index else ""}{{"segmentation": [{outlines[index % 99]}], {ids}}}')
        file.write("]}")
    megabytes = (directory / "coco/instances_train.json").stat().st_size / 1e6
    print_time_and_memory(
        f"prepare, {count:,} images and {megabytes:.0f} MB of JSON", "prepare", directory / "coco", directory / "shards"
    )


def measure_large_geotiff(directory: Path, side: int = 30_000) -> None:
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, (4, side // 100), np.uint8).repeat(100, 0).repeat(100, 1)
    pixels = (1000 + 2000 * labels.astype(int) + rng.integers(0, 2, (4, *labels.shape))).astype(np.uint16)
    (directory / "tiles").mkdir()
    for index in range(4):
        for name, bands in ((f"{index}.tif", pixels), (f"{index}_mask.tif", labels[None])):
            with rasterio.open(
                directory / "tiles" / name,
                "w",
                width=400,
                height=400,
                count=len(bands),
                dtype=bands.dtype,
                **GEOTIFF_PROFILE,
            ) as raster:
                raster.write(bands[:, :, 400 * index : 400 * index + 400])
    with rasterio.open(
        directory / "scene.tif", "w", width=side, height=side, count=4, dtype="uint16", bigtiff="yes", **GEOTIFF_PROFILE
    ) as raster:
        for top in range(0, side, 400):
            raster.write(pixels, window=((top, top + 400), (0, side)))
    run = segcore.train(data=directory / "tiles", storage=directory / "runs", **TINY_RUN_SETTINGS)["run"]
    print_time_and_memory(
        f"predict, 4 bands of {side:,}×{side:,}", "predict", run, directory / "scene.tif", "--out", directory / "map"
    )


def measure_large_jpeg(directory: Path, side: int = 10_000) -> None:
    """Predict one large JPEG, which is decoded at once, unlike a GeoTIFF."""
    run = segcore.train(data="demo", storage=directory / "runs", **TINY_RUN_SETTINGS)["run"]
    write_random_images(directory / "in", 1, side)
    print_time_and_memory(
        f"predict, a JPEG of {side:,}×{side:,}", "predict", run, directory / "in", "--out", directory / "out"
    )


def measure_many_files(directory: Path) -> None:
    run = segcore.train(data="demo", storage=directory / "runs", **TINY_RUN_SETTINGS)["run"]
    for count in (5_000, 50_000):
        write_random_images(directory / f"in-{count}", count, 32)
        arguments = "predict", run, directory / f"in-{count}", "--out", directory / f"out-{count}", "--no-overlays"
        print_time_and_memory(f"predict, {count:,} files", *arguments)
    print_time_and_memory("predict, the same files again", *arguments)


def measure_worker_scaling(directory: Path, count: int = 600) -> None:
    """Measure the throughput from the first written mask to the last, which excludes Ray's startup."""
    run = segcore.train(data="demo", storage=directory / "runs", model="dssc-unet-small", steps=20, track=False)["run"]
    write_random_images(directory / "in", count, 416)
    for worker_count in (1, 2):
        output_directory = directory / f"out-{worker_count}"
        options = "--out", output_directory, "--no-overlays", "--workers", worker_count, "--cpus", 1
        duration, _ = time_cli("predict", run, directory / "in", *options)
        write_times = [path.stat().st_mtime for path in output_directory.glob("*.png")]
        throughput = (count - worker_count) / (max(write_times) - min(write_times))
        summary = f"{throughput:.1f} images per second, {duration:.1f} s in total"
        print(f"predict, {worker_count} one-core Ray workers: {summary}", flush=True)


def measure_many_runs(directory: Path) -> None:
    run = segcore.train(data="demo", storage=directory / "one", **TINY_RUN_SETTINGS)["run"]
    for index in range(1000):
        shutil.copytree(run, directory / f"many/{index}", copy_function=os.link)
    print_time_and_memory("runs, 1,000 of them", "runs", directory / "many")


if __name__ == "__main__":
    parts = {
        "coco": measure_coco,
        "scene": measure_large_geotiff,
        "photo": measure_large_jpeg,
        "files": measure_many_files,
        "workers": measure_worker_scaling,
        "runs": measure_many_runs,
    }
    for name in sys.argv[1:] or parts:
        with create_temp_workspace() as workspace:
            parts[name](workspace)
