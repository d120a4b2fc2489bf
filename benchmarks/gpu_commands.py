"""Time whole commands on a GPU: training on CamVid, and `predict` against a plain batched loop."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from common import time_call, time_cli
from PIL import Image

import segcore
from segcore.models.pretrained import is_cached, is_downloadable
from segcore.planning.auto_config import DEFAULT_ENCODER, LARGE_ENCODER_WINDOW
from segcore.planning.hardware import LARGE_ENCODER
from segcore.runs.run import Run
from segcore.runtime.device import create_autocast
from segcore.storage import parse_storage_path

PLAIN_BATCH_SIZE = 16


def time_training(data: str, directory: Path, *settings: str) -> tuple[float, dict, float]:
    """Return the command's seconds from an empty cache, its JSON, and the GPU's mean utilization in percent.

    The utilization is from the first logged step to the last, so it includes validations and checkpoints.
    """
    os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
    query = ["nvidia-smi", "--id=0", "--query-gpu=timestamp,utilization.gpu", "--format=csv,noheader,nounits"]
    with subprocess.Popen([*query, "--loop-ms=100"], stdout=subprocess.PIPE, text=True) as monitor:
        try:
            duration, output = time_cli(
                "train", f"data={data}", f"storage={directory}", "track=false", *settings, "--json"
            )
        finally:
            monitor.terminate()
        samples = [line.split(", ") for line in monitor.communicate()[0].splitlines()]
    result = json.loads(output)
    times = [row["time"] for row in Run(parse_storage_path(result["run"])).read_state().history if "train_loss" in row]
    utilization = statistics.mean(
        float(percent)
        for timestamp, percent in samples
        if times[0] <= datetime.strptime(timestamp, "%Y/%m/%d %H:%M:%S.%f").timestamp() <= times[-1]
    )
    return duration, result, utilization


@torch.no_grad()
def predict_with_plain_loop(run: str, files: list[Path], output_directory: Path) -> None:
    """Read a batch with Pillow, run the network under autocast, and write each mask as a PNG file."""
    segmenter = segcore.load(run).segmenter
    output_directory.mkdir()
    for batch in batched(files, PLAIN_BATCH_SIZE):
        images = torch.from_numpy(np.stack([np.asarray(Image.open(file).convert("RGB")) for file in batch]))
        with create_autocast(segmenter.device, segmenter.precision):
            labels = segmenter(images).argmax(dim=1).byte().cpu().numpy()
        for file, mask in zip(batch, labels, strict=True):
            Image.fromarray(mask).save(output_directory / file.name, compress_level=1)


def compare_predict(run: str, data: Path, directory: Path) -> Iterator[list[str]]:
    """Yield table rows. Every variant loads the model, and each figure is the median of three."""
    inputs = [data / split for split in ("train", "val", "test")]
    files = [file for split in inputs for file in sorted(split.glob("*.png"))]
    variants = {
        "plain": lambda output_directory: predict_with_plain_loop(run, files, output_directory),
        "masks only": lambda output_directory: segcore.predict(run, inputs, output_directory, overlays=False),
        "with overlays": lambda output_directory: segcore.predict(run, inputs, output_directory),
    }
    timings: dict[str, list[float]] = {name: [] for name in variants}
    for index in range(3):
        for name, predict in variants.items():
            start = time.perf_counter()
            predict(directory / f"{name}-{index}")
            timings[name].append(time.perf_counter() - start)
    plain_seconds = statistics.median(timings.pop("plain"))
    for name, durations in timings.items():
        segcore_seconds = statistics.median(durations)
        result = f"{plain_seconds / segcore_seconds:.2f}× ({segcore_seconds:.1f} s against {plain_seconds:.1f})"
        yield [f"`predict` on {len(files)} files against a plain batched loop, {name}", result, "2×"]


def measure_commands(data: str, directory: Path) -> Iterator[list[str]]:
    """Yield table rows. ``data`` is CamVid's raw directory."""
    duration, small, utilization = time_training(data, directory / "small", f"model_args.encoder={DEFAULT_ENCODER}")
    result = f"Val {100 * small['miou']:.1f} in {duration:.0f} s, GPU {utilization:.0f}% busy"
    yield ["CamVid, the whole command with ViT-S", result, "80.5 in 30 s, 85%"]

    if is_cached(LARGE_ENCODER) or is_downloadable(LARGE_ENCODER):
        segcore.models.create("dino-unet", 2, encoder=LARGE_ENCODER)  # The download is not timed.
        duration, large, _ = time_training(data, directory / "large")
        result = f"Test {100 * segcore.evaluate(large['run'], split='test')['miou']:.1f} in {duration:.0f} s"
    else:
        arguments = f"encoder={LARGE_ENCODER}", f"window={LARGE_ENCODER_WINDOW}", "pretrained=false"
        duration, _, _ = time_training(data, directory / "large", *(f"model_args.{item}" for item in arguments))
        result = f"{duration:.0f} s, with random ViT-B weights"
    yield ["CamVid, no settings", result, "Test 77 in 60 s"]

    yield from compare_predict(small["run"], Path(data), directory)
    duration = time_call(lambda: segcore.evaluate(small["run"], split="test"))
    yield ["`evaluate` on the 233 test frames, from Python", f"{duration:.1f} s", ""]
