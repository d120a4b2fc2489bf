"""Time the commands on CamVid, compare `predict` with a plain loop, and check that the inference modes agree.

python benchmarks/commands.py CAMVID_DIRECTORY
"""

import sys
import time
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnxruntime
import torch
from common import compare_commands, compare_measurements, create_temp_workspace, time_call, time_cli
from PIL import Image

import segcore
from segcore.inference.loading import read_weights
from segcore.labels import build_palette
from segcore.runtime.environment import count_available_cpus

# This script runs `segcore train`, and exits at the end of the first step.
FIRST_STEP_SCRIPT = """
import os, segcore.execution.progress
segcore.execution.progress.ProgressReporter.report = lambda *_: os._exit(0)
import segcore.__main__
"""


def predict_with_plain_loop(run: str, images: Path, output_directory: Path) -> None:
    spec, weights = read_weights(run)
    network = segcore.models.create(spec.model, len(spec.classes), **spec.model_args).eval()
    network.load_state_dict(weights)
    mean = torch.tensor(spec.mean).view(3, 1, 1)
    std = torch.tensor(spec.std).view(3, 1, 1)
    for path in sorted(images.iterdir()):
        pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1).contiguous()
        with torch.no_grad():
            logits = network(((pixels / 255 - mean) / std)[None])[0]
        mask = Image.fromarray(logits.argmax(0).byte().numpy())
        mask.putpalette(build_palette(spec.classes).tobytes())
        mask.save(output_directory / path.name)


def measure_trial_overhead(directory: Path) -> float:
    """Return a sweep's core-seconds per trial outside the training loop, including startup, MLflow and the report."""
    trial_count = 12 * count_available_cpus()
    start = time.perf_counter()
    settings = {"data": "demo", "model": "dssc-unet-small", "steps": 10, "validate_every": 10, "score_train": False}
    (group,) = segcore.sweep(seed=range(trial_count), storage=directory / "runs", **settings)["groups"]
    return (time.perf_counter() - start) * count_available_cpus() / trial_count - group["train_seconds"]


def print_label_agreement(run: str, images: Path, onnx_path: Path) -> None:
    frames = [np.array(Image.open(path)) for path in sorted(images.iterdir())[::9]]
    fp32_model = segcore.load(run, precision="fp32")
    auto_model = segcore.load(run, precision="auto")
    session = onnxruntime.InferenceSession(onnx_path)
    mosaic = np.vstack([np.hstack(frames[row::4]) for row in range(4)])
    expected = fp32_model.predict(frames)
    pairs = {
        "ONNX and fp32": (session.run(["labels"], {"image": np.stack(frames)})[0], expected),
        f"{auto_model.segmenter.precision} and fp32": (auto_model.predict(frames), expected),
        "tiles of 1024 and the whole of a mosaic": (fp32_model.predict(mosaic, tile=1024), fp32_model.predict(mosaic)),
    }
    for name, pair in pairs.items():
        print(f"Equal labels, {name}: {np.equal(*pair).mean():.2%}")


def main(camvid: Path, directory: Path) -> None:
    shards = directory / "shards"
    images = camvid / "val"
    segcore.prepare(camvid, shards)
    settings = {"data": shards, "storage": directory / "runs", "model": "dssc-unet-small", "crop": 96, "batch_size": 4}
    run, other_run = (segcore.train(steps=200, validate_every=200, seed=seed, **settings)["run"] for seed in (0, 1))
    time_first_step = partial(
        time_cli,
        "train",
        f"data={shards}",
        "model=dssc-unet-small",
        f"storage={directory}/runs",
        program=("-c", FIRST_STEP_SCRIPT),
    )
    commands = {
        "--help": partial(time_cli, "--help"),
        "prepare (701 images)": lambda: time_cli("prepare", camvid, mkdtemp(dir=directory)),
        "inspect": partial(time_cli, "inspect", shards),
        "train, to the end of its first step": time_first_step,
        "evaluate (101 images)": partial(time_cli, "evaluate", run, "--data", shards, "--out", directory / "scores"),
        "predict (101 images, with overlays)": lambda: time_cli(
            "predict", run, images, "--out", mkdtemp(dir=directory)
        ),
        "compare (2 runs, 101 images)": partial(time_cli, "compare", run, other_run),
        "runs": partial(time_cli, "runs", directory / "runs"),
        "export": partial(time_cli, "export", run, "--out", directory / "model.onnx"),
    }
    compare_commands("Seconds, start-up included", commands)
    measurements = {
        "plain PyTorch loop": lambda: time_call(partial(predict_with_plain_loop, run, images, directory)),
        "segcore.predict": lambda: time_call(
            partial(segcore.predict, run, images, mkdtemp(dir=directory), overlays=False)
        ),
    }
    compare_measurements("Seconds for 101 files in and 101 masks out", measurements)
    print_label_agreement(run, images, directory / "model.onnx")
    print(f"A one-device trial costs {measure_trial_overhead(directory):.1f} s of a core beyond its loop")


if __name__ == "__main__":
    with create_temp_workspace() as workspace:
        main(Path(sys.argv[1]), workspace)
