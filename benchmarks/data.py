"""Compare the loader with a typical Dataset and `prepare` with its codecs alone, and measure how `prepare` scales.

python benchmarks/data.py
"""

import shutil
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from common import (
    BaselineDataset,
    compare_measurements,
    create_temp_workspace,
    print_time_and_memory,
    time_call,
    write_frames,
)

import segcore
from segcore.config.sections import AugmentSettings
from segcore.data import sampler
from segcore.data.augmentation import Augmenter
from segcore.data.dataset import Dataset
from segcore.runtime.threads import map_in_threads
from segcore.storage import parse_storage_path

FRAME_COUNT = 128
CROP_SIZE = 512
RESIZED_SIZE = (512, 1024)


def measure_loader(source: Path, shards: Path) -> None:
    manifest = segcore.prepare(source, shards)
    samples = Dataset(parse_storage_path(shards), manifest).get_split("train")
    baseline = BaselineDataset(source, CROP_SIZE)
    augment = Augmenter(AugmentSettings(), (0, 0, 0))

    def load_with_segcore(count: int) -> None:
        for position in range(count):
            image = np.empty((CROP_SIZE, CROP_SIZE, 3), np.uint8)
            mask = np.empty((CROP_SIZE, CROP_SIZE), np.uint8)
            sample = samples[sampler.get_sample_index(0, position, FRAME_COUNT)]
            augment(sample, sampler.create_augmentation_rng(0, position), image, mask)

    fill_seconds = time_call(partial(load_with_segcore, FRAME_COUNT))
    print(f"Filling the cache, once per node: {FRAME_COUNT / fill_seconds:.0f} frames per second per core")
    measurements = {
        "segcore, from the cache": lambda: 2000 / time_call(partial(load_with_segcore, 2000)),
        "Pillow, from the PNGs": lambda: 40 / time_call(lambda: [baseline[index] for index in range(40)]),
    }
    compare_measurements(
        f"Augmented {CROP_SIZE}×{CROP_SIZE} pairs per second, on one core", measurements, repeat_count=5
    )


def transcode_file(path: Path) -> None:
    """Decode ``path``. If it is a training file, also resize and encode it, as ``prepare`` does."""
    pixels = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
    interpolation = cv2.INTER_AREA if pixels.ndim == 3 else cv2.INTER_NEAREST
    if "train" in path.parts:
        cv2.imencode(".png", cv2.resize(pixels, RESIZED_SIZE[::-1], interpolation=interpolation))


def measure_prepare(source: Path, shards: Path) -> None:
    def run_prepare() -> None:
        segcore.prepare(source, shards, resize=RESIZED_SIZE, overwrite=True)

    def run_codecs() -> None:
        list(map_in_threads(partial(transcode_file, path) for path in source.rglob("*.png")))

    measurements = {
        "segcore prepare --resize": partial(time_call, run_prepare),
        "OpenCV: decode, resize, encode, no writing": partial(time_call, run_codecs),
    }
    compare_measurements(f"Seconds for {FRAME_COUNT} frames, on every core", measurements)


def measure_prepare_scaling(directory: Path) -> None:
    for pair_count in (3_500, 35_000):
        source = write_frames(directory / "many", pair_count - 8, 8, (256, 256))
        print_time_and_memory(f"prepare, {pair_count:,} pairs of 256×256", "prepare", source, directory / "many-shards")
        shutil.rmtree(source)
        shutil.rmtree(directory / "many-shards")


if __name__ == "__main__":
    cv2.setNumThreads(1)
    with create_temp_workspace() as directory:
        frames = write_frames(directory / "raw", FRAME_COUNT, 2)
        print(f"A frame's PNG is {next(frames.glob('leftImg8bit/*/*/*')).stat().st_size / 1e6:.1f} MB")
        measure_loader(frames, directory / "shards")
        measure_prepare(frames, directory / "resized")
        measure_prepare_scaling(directory)
