"""Time the object scores and the options for detection, through the commands and through Python.

python benchmarks/objects.py
"""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from unittest.mock import patch

import cv2
from common import create_temp_workspace, time_call, time_cli
from generated_parts import MATERIALS, write_parts

import segcore
from segcore.evaluation import evaluator, image_metrics

# Each input has its counts of good and defective val images, and their side in pixels.
INPUTS = (((270, 30), 128), ((2, 2), 1536))
TRAIN_COUNTS = (20, 20)
CASES: list[tuple[str, dict[str, float]]] = [
    ("evaluate", {}),
    ("evaluate", {"threshold": 0.5, "min_area": 4}),
    ("evaluate", {"max_false_alarm_rate": 0.02}),
    ("predict", {}),
    ("predict", {"threshold": 0.5, "min_area": 4}),
]


def write_dataset(root: Path, val_counts: tuple[int, int], side: int) -> Path:
    """Write generated parts, and enlarge the val images to ``side`` pixels by reflection, which adds defects."""
    write_parts(root, MATERIALS["metal"], {"train": TRAIN_COUNTS, "val": val_counts})
    for path in root.glob("val/*/*"):
        pixels = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        padding = side - len(pixels)
        cv2.imwrite(str(path), cv2.copyMakeBorder(pixels, 0, padding, 0, padding, cv2.BORDER_REFLECT))
    return root


def measure_object_overhead(evaluate: Callable[[], object]) -> float:
    """Return the seconds that ``evaluate`` spends on objects, as a percentage of its other seconds."""
    durations = []

    def add_timer(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_with_timer(*arguments: Any) -> Any:
            start_time = time.perf_counter()
            result = function(*arguments)
            durations.append(time.perf_counter() - start_time)
            return result

        return call_with_timer

    with (
        patch.object(image_metrics, "count_objects", add_timer(image_metrics.count_objects)),
        patch.object(evaluator, "summarize_objects", add_timer(evaluator.summarize_objects)),
    ):
        total_seconds = time_call(evaluate)
    return 100 * sum(durations) / (total_seconds - sum(durations))


def measure_options(run: str, root: Path, title: str) -> None:
    shards = root.with_suffix(".shards")
    segcore.prepare(root, shards)
    images = root / "val/images"

    def time_command(command: str, options: dict[str, float]) -> float:
        inputs = ["--data", shards] if command == "evaluate" else [images]
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        return time_cli(command, run, *inputs, "--out", mkdtemp(dir=root.parent), *flags)[0]

    def time_function(command: str, options: dict[str, float]) -> float:
        output_directory = mkdtemp(dir=root.parent)
        if command == "evaluate":
            return time_call(partial(segcore.evaluate, run, data=shards, out=output_directory, **options))
        return time_call(partial(segcore.predict, run, images, output_directory, **options))

    print(f"{title}, in seconds through the command and through Python")
    for command, options in CASES:
        name = " ".join([command, *options])
        print(f"  {name:32} {time_command(command, options):5.1f} {time_function(command, options):5.1f}", flush=True)
    overhead = measure_object_overhead(partial(segcore.evaluate, run, data=shards))
    print(f"  The object scores add {overhead:.1f}% to evaluate without output files.", flush=True)


def main(directory: Path) -> None:
    logging.getLogger("segcore").setLevel(logging.ERROR)
    roots = [write_dataset(directory / f"parts-{side}", counts, side) for counts, side in INPUTS]
    settings = {"model": "mobile-unet", "steps": 150, "validate_every": 150, "track": False}
    run = segcore.train(data=roots[0], storage=directory / "runs", **settings)["run"]
    for root, (counts, side) in zip(roots, INPUTS, strict=True):
        measure_options(run, root, f"{sum(counts)} images of {side}×{side}")


if __name__ == "__main__":
    with create_temp_workspace() as workspace:
        main(workspace)
