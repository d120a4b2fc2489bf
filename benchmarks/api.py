"""Time the Python API and checkpoint saving, each on a small and a large input. Imports are not timed.

python benchmarks/api.py
"""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import compare_measurements, create_temp_workspace, time_call, write_frames
from steps import create_endless_trainer

import segcore
from segcore.training.trainer import Trainer

ONE_STEP_SETTINGS = {"model": "quick-unet", "steps": 1, "crop": 64, "track": False, "score_train": False}


def print_timings(title: str, calls: Mapping[str, Callable[[], object]]) -> None:
    compare_measurements(
        f"{title}, seconds", {name: partial(time_call, call) for name, call in calls.items()}, show_ratios=False
    )


def measure_inference(directory: Path) -> None:
    datasets = {}
    for name, (height, width) in {"small": (360, 480), "large": (1024, 2048)}.items():
        segcore.prepare(write_frames(directory / f"raw-{name}", 2, 8, (height, width)), directory / name)
        datasets[f"8 frames of {height}×{width}"] = directory / name
    run = segcore.train(data=directory / "small", storage=directory / "runs", **ONE_STEP_SETTINGS)["run"]
    print_timings("evaluate", {name: partial(segcore.evaluate, run, data=data) for name, data in datasets.items()})

    model = segcore.load(run)
    rng = np.random.default_rng(0)
    calls = {}
    for height, width in ((360, 480), (4000, 6000)):
        image = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
        calls[f"{height}×{width}"] = partial(model.predict, image)
    print_timings("predict", calls)


def save_checkpoint(trainer: Trainer) -> None:
    trainer.checkpoint_manager.save()
    trainer.checkpoint_manager.wait()


def measure_checkpoints(directory: Path) -> None:
    for model in ("quick-unet", "dssc-unet-k4"):
        with create_endless_trainer({"model": model, "crop": 64}, directory / model, torch.device("cpu")) as trainer:
            with closing(trainer.loader.iter_batches(trainer.step)) as batches:
                trainer.train_step(next(batches))
            calls = {
                "a checkpoint, until it is on disk": partial(save_checkpoint, trainer),
                "load": partial(segcore.load, directory / model),
            }
            print_timings(model, calls)


def measure_report(directory: Path) -> None:
    data = directory / "tiny"
    segcore.prepare(write_frames(directory / "raw-tiny", 8, 4, (96, 128)), data)
    for seed_count in (2, 15):
        segcore.sweep(
            data=data,
            storage=directory / "runs",
            name="sweep",
            lr=[1e-3, 4e-3],
            seed=range(seed_count),
            **ONE_STEP_SETTINGS,
        )
        print_timings("report", {f"{2 * seed_count} trials": partial(segcore.report, directory / "runs/sweep")})


if __name__ == "__main__":
    with create_temp_workspace() as workspace:
        for measure in (measure_inference, measure_checkpoints, measure_report):
            measure(workspace)
