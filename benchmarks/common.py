"""Shared benchmark helpers: generated frames, a baseline data set, timers and result formatting."""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import torch
from PIL import Image, ImageEnhance

from segcore.data.dataset import Dataset
from segcore.data.io.images import encode_png
from segcore.data.prepare.formats import cityscapes, demo
from segcore.evaluation.scoring import compute_confusion_matrix
from segcore.metrics import compute_metrics
from segcore.models.ops import winograd
from segcore.runtime.environment import count_available_cpus

CITYSCAPES_SIZE = (1024, 2048)
# The Cityscapes label ID of each class of the demo scenes.
DEMO_LABEL_IDS = np.array([23, 11, 7, 8, 21, 26, 24], np.uint8)
# This script runs the command line, and prints its peak memory in kB.
PEAK_MEMORY_SCRIPT = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
import segcore.__main__
"""


@contextmanager
def create_temp_workspace() -> Iterator[Path]:
    """Yield a temporary directory that also contains segcore's cache, so that every benchmark starts cold."""
    with tempfile.TemporaryDirectory() as directory:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        os.environ.setdefault("HF_HOME", str(cache / "huggingface"))  # Downloads must not be timed.
        os.environ["XDG_CACHE_HOME"] = f"{directory}/cache"
        print(f"{count_available_cpus()} cores, {platform.machine()}, PyTorch {torch.__version__}")
        yield Path(directory)


def write_frames(
    root: Path, train_count: int, val_count: int, size: tuple[int, int] = CITYSCAPES_SIZE, distinct_count: int = 32
) -> Path:
    """Write street scenes in the Cityscapes layout, with enough noise that each PNG is about as large as a real one.

    Training frames after the first ``distinct_count`` are hard links to earlier ones. Returns ``root``.
    """
    rng = np.random.default_rng(0)
    written_paths: list[tuple[Path, Path]] = []
    for index in range(train_count + val_count):
        split = "train" if index < train_count else "val"
        frame = f"{split}/town/town_{index:06}"
        image_path = root / f"leftImg8bit/{frame}{cityscapes.IMAGE_SUFFIX}"
        mask_path = root / f"gtFine/{frame}{cityscapes.MASK_SUFFIX}"
        paths = image_path, mask_path
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        if distinct_count <= index < train_count:
            for path, original in zip(paths, written_paths[index % distinct_count], strict=True):
                path.hardlink_to(original)
            continue
        image, labels = demo.generate_scene(rng)
        image = cv2.resize(image, size[::-1], interpolation=cv2.INTER_CUBIC) + rng.normal(0, 0.7, (*size, 1))
        Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(image_path)
        label_ids = DEMO_LABEL_IDS[labels]
        mask_path.write_bytes(encode_png(cv2.resize(label_ids, size[::-1], interpolation=cv2.INTER_NEAREST)))
        written_paths.append(paths)
    return root


TRAIN_IDS = np.full(256, 255, np.uint8)
TRAIN_IDS[[row.value for row in cityscapes.TABLE.rows[:19]]] = range(19)


class BaselineDataset(torch.utils.data.Dataset):
    """A typical, efficient data set: it opens both PNGs with Pillow, resizes only the crop, flips and jitters it."""

    def __init__(self, root: Path, crop: int) -> None:
        self.images = sorted(root.glob("leftImg8bit/train/*/*.png"))
        self.masks = sorted(root.glob("gtFine/train/*/*.png"))
        self.crop = crop

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng()
        size = (self.crop, self.crop)
        image: Image.Image = Image.open(self.images[index])
        mask: Image.Image = Image.open(self.masks[index])
        side = min(self.crop / rng.uniform(0.75, 1.5), *image.size)
        left, top = (rng.uniform(0, length - side) for length in image.size)
        box = (left, top, left + side, top + side)
        image = image.resize(size, Image.Resampling.BILINEAR, box)
        mask = mask.resize(size, Image.Resampling.NEAREST, box)
        if rng.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            mask = mask.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Color):
            image = enhancer(image).enhance(rng.uniform(0.75, 1.25))
        return np.array(image), TRAIN_IDS[np.asarray(mask)]


@torch.no_grad()
def compute_val_miou(data: Dataset, predict_labels: Callable[[np.ndarray], torch.Tensor]) -> float:
    """Return the val mIoU of a baseline's ``predict_labels``, computed as for segcore's runs."""
    matrices = []
    for read_sample in data.get_split("val").get_readers():
        _, image, mask = read_sample()
        labels = predict_labels(image).cpu()
        matrices.append(compute_confusion_matrix(labels, torch.tensor(mask), len(data.manifest.classes)))
    return compute_metrics(data.manifest.names, sum(matrices).tolist())["miou"]


def disable_winograd() -> AbstractContextManager[object]:
    """Return a context in which segcore's networks use PyTorch's convolutions, as a baseline would."""
    return patch.object(winograd, "should_use_winograd", lambda *_: False)


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_cli(*arguments: object, program: Sequence[object] = ("-m", "segcore")) -> tuple[float, str]:
    """Run a segcore command in a subprocess, and return its duration in seconds and its stdout."""
    start = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, (*program, *arguments))], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return time.perf_counter() - start, process.stdout


def print_time_and_memory(title: str, *arguments: object) -> None:
    """Print a command's seconds and its peak memory."""
    duration, output = time_cli(*arguments, program=("-c", PEAK_MEMORY_SCRIPT))
    peak_gigabytes = int(output.split()[-1]) * 1024 / 1e9
    print(f"{title}: {duration:.1f} s, {peak_gigabytes:.2f} GB", flush=True)


def format_median_and_range(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare_measurements(
    title: str, measurements: Mapping[str, Callable[[], float]], repeat_count: int = 3, show_ratios: bool = True
) -> None:
    """Print each measurement's median, range and ratio to the first. They alternate, so drift affects all equally."""
    values: dict[str, list[float]] = {name: [] for name in measurements}
    for _ in range(repeat_count):
        for name, measure in measurements.items():
            values[name].append(measure())
    medians = {name: statistics.median(samples) for name, samples in values.items()}
    first_median = next(iter(medians.values()))
    print(title)
    for name, samples in values.items():
        ratio = f"  first / this = {first_median / medians[name]:.2f}" if show_ratios else ""
        print(f"  {name:44} {format_median_and_range(samples)}{ratio}", flush=True)


def compare_commands(title: str, commands: Mapping[str, Callable[[], tuple[float, str]]]) -> None:
    """Print the durations of ``commands``, each of which calls ``time_cli``."""
    compare_measurements(
        title, {name: lambda call=call: call()[0] for name, call in commands.items()}, show_ratios=False
    )
