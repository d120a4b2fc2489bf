"""Compare the CPU training loop with a plain and a tuned bare step, and two Ray workers with one.

python benchmarks/loop.py [MODEL ...] [workers]
"""

import json
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from common import compare_measurements, create_temp_workspace, time_cli
from steps import create_baseline_step, create_endless_trainer

MODELS = ["dssc-unet", "unet", "sensenet-78", "fc-densenet-67"]
VARIANT_TITLES = {"segcore": "segcore, the whole loop", "tuned": "tuned bare step", "plain": "plain fp32 bare step"}
BATCH_SIZE = 4
CROP_SIZE = 224
TIMING_SECONDS = 3
WARMUP_ROUND_COUNT = 2
CPU = torch.device("cpu")


def read_memory_gigabytes(field: str) -> float:
    """Return this process's current (``field="VmRSS"``) or peak (``field="VmHWM"``) resident memory."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def serve_measurements(variant: str, model: str, directory: Path, pipe: Connection) -> None:
    """Send the images per second for each True that ``pipe`` receives, and the peak memory increase after False.

    Each variant runs in a separate process, which isolates its peak memory and segcore's allocator settings.
    """
    with ExitStack() as stack:
        step: Callable[[], object]
        if variant == "segcore":
            settings = {"data": "demo", "model": model, "crop": CROP_SIZE, "batch_size": BATCH_SIZE}
            trainer = stack.enter_context(create_endless_trainer(settings, directory / model, CPU))
            batches = stack.enter_context(closing(trainer.loader.iter_batches(trainer.step)))

            def step() -> None:
                trainer.train_step(next(batches))
                trainer.run_step_hooks()

        else:
            images = torch.randint(256, (BATCH_SIZE, CROP_SIZE, CROP_SIZE, 3)).byte()
            masks = torch.randint(7, (BATCH_SIZE, CROP_SIZE, CROP_SIZE))
            step = partial(create_baseline_step(model, CPU, tuned=variant == "tuned"), images, masks)
        initial_gigabytes = read_memory_gigabytes("VmRSS")
        while pipe.recv():
            start = time.perf_counter()
            step_count = 0
            while time.perf_counter() - start < TIMING_SECONDS:
                step()
                step_count += 1
            pipe.send(step_count * BATCH_SIZE / (time.perf_counter() - start))
        pipe.send(read_memory_gigabytes("VmHWM") - initial_gigabytes)


def request_measurement(pipe: Connection, should_continue: bool = True) -> float:
    pipe.send(should_continue)
    return pipe.recv()


def measure_training_loop(model: str, directory: Path) -> None:
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for variant, title in VARIANT_TITLES.items():
        pipes[title], child_pipe = context.Pipe()
        context.Process(target=serve_measurements, args=(variant, model, directory, child_pipe), daemon=True).start()
        child_pipe.close()
    for _ in range(WARMUP_ROUND_COUNT):
        for pipe in pipes.values():
            request_measurement(pipe)
    measurements = {title: partial(request_measurement, pipe) for title, pipe in pipes.items()}
    compare_measurements(f"{model}: images per second", measurements)
    peak_gigabytes = [request_measurement(pipe, should_continue=False) for pipe in pipes.values()]
    print("  Peak memory of training:", ", ".join(f"{peak:.2f} GB" for peak in peak_gigabytes), flush=True)


def measure_worker_scaling(directory: Path) -> None:
    def measure_throughput(worker_count: int) -> float:
        settings = "model=dssc-unet-small crop=128 batch_size=16 augment.small_crop_share=0 steps=15 validate_every=15"
        run_settings = "data=demo", "device=cpu", "track=false", f"storage={directory}/runs", "cpus=1"
        _, output = time_cli("train", "--ray", *settings.split(), *run_settings, f"workers={worker_count}", "--json")
        return json.loads(output)["images_per_second"]

    measurements = {"two": partial(measure_throughput, 2), "one": partial(measure_throughput, 1)}
    compare_measurements("One-core Ray workers: images per second", measurements)


if __name__ == "__main__":
    with create_temp_workspace() as workspace:
        for name in sys.argv[1:] or [*MODELS, "workers"]:
            if name == "workers":
                measure_worker_scaling(workspace)
            else:
                measure_training_loop(name, workspace)
