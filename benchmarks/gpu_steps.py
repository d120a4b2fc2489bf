"""Measure milliseconds per step on a GPU: segcore's whole loop against plain PyTorch steps, eager and compiled."""

import math
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from steps import create_endless_trainer, use_pytorch_modules
from torch import Tensor
from torch.nn import functional as F

from segcore.runtime.device import create_autocast, select_device
from segcore.training.compilation import should_compile
from segcore.training.optimizers import OptimizerContainer

DINO_SETTINGS = {
    "model": "dino-unet",
    "model_args.encoder": "vit_small_patch14_dinov2.lvd142m",
    "batch_size": 8,
    "crop": 336,
}
QUICK_UNET_SETTINGS = {
    "model": "quick-unet",
    "model_args.width": 48,
    "model_args.fine": True,
    "batch_size": 8,
    "crop": "320x448",
}
# Each case has its settings, and the target speedup of segcore's loop over the plain step.
CASES: dict[str, tuple[dict[str, Any], float]] = {
    "dino-unet": (DINO_SETTINGS, 2),
    "quick-unet": (QUICK_UNET_SETTINGS, 2),
    "dssc-unet": ({"model": "dssc-unet", "batch_size": 8, "crop": 512}, 1),
    "sensenet-78": ({"model": "sensenet-78", "batch_size": 2, "crop": 224, "optimizer.name": "rmsprop"}, 4),
    "fc-densenet-103": ({"model": "fc-densenet-103", "batch_size": 3, "crop": 224, "optimizer.name": "rmsprop"}, 3),
}
RUN_STEP_COUNT = 4000
TIMING_SECONDS = 0.6

Step = Callable[[], object]


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def time_step(step: Step, seconds: float = TIMING_SECONDS) -> float:
    """Return the mean milliseconds of the calls that are started within ``seconds``."""
    synchronize()
    start = time.perf_counter()
    count = 0
    while not count or time.perf_counter() - start < seconds:
        step()
        count += 1
    synchronize()
    return 1000 * (time.perf_counter() - start) / count


@contextmanager
def create_segcore_step(settings: Mapping[str, Any]) -> Iterator[tuple[Step, torch.nn.Module]]:
    """Yield one iteration of the whole loop, with its loader and its logging every ten steps, and the network."""
    with (
        TemporaryDirectory() as directory,
        create_endless_trainer(settings, Path(directory), select_device("auto")) as trainer,
    ):
        trainer.encode_frames()
        with closing(trainer.loader.iter_batches(0)) as batches:

            def step() -> None:
                trainer.train_step(next(batches))
                if trainer.step % 10 == 0:
                    trainer.history.reduce_unlogged_loss()
                trainer.run_step_hooks()

            yield step, trainer.segmenter.network


def create_plain_step(settings: Mapping[str, Any], compiled: bool) -> Step:
    """Return a step on one pinned batch, with its upload, under autocast and channels-last.

    The eager step has cross-entropy and fused AdamW, or RMSprop. The compiled one has segcore's loss and optimizers.
    """
    device = select_device("auto")
    settings = {**settings, "cuda_graph": False}
    if settings["model"] == "dino-unet":
        settings = settings | {"features": "crops"}
    with TemporaryDirectory() as directory, create_endless_trainer(settings, Path(directory), device) as trainer:
        images, masks, _ = trainer.loader.build_batch(0)
    segmenter = trainer.segmenter
    criterion = trainer.criterion
    network = use_pytorch_modules(segmenter.network)
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    torch.backends.cudnn.benchmark = True

    def compute_loss(images: Tensor, labels: Tensor) -> Tensor:
        with create_autocast(device, segmenter.precision):
            logits = network(segmenter.normalize(images))
            if not compiled:
                return F.cross_entropy(logits, labels, ignore_index=255)
        return criterion(logits, labels, criterion.compute_normalizers(labels))

    if compiled:
        optimizer = OptimizerContainer(network, trainer.config, device, "bf16")
    elif trainer.config.optimizer.name == "rmsprop":
        optimizer = torch.optim.RMSprop(parameters, 1e-3, foreach=True)
    else:
        optimizer = torch.optim.AdamW(parameters, fused=True)
    loss_function = torch.compile(compute_loss, mode="reduce-overhead") if compiled else compute_loss

    def step() -> None:
        if compiled:
            torch.compiler.cudagraph_mark_step_begin()
        loss_function(images.to(device, non_blocking=True), masks.to(device, non_blocking=True).long()).backward()
        optimizer.step()
        if not compiled:
            optimizer.zero_grad()

    return step


def warm_up(step: Step) -> float:
    """Return the seconds that the first five steps take."""
    return sum(time_step(step, 0) for _ in range(5)) / 1000


def compare_eager(data: str) -> Iterator[list[str]]:
    """Yield table rows. The variants alternate, and each figure is the median of three."""
    cases = CASES | {"dino-unet, features=crops": (DINO_SETTINGS | {"features": "crops"}, 2)}
    for name, (settings, target) in cases.items():
        settings = settings | {"data": data, "compile": False}
        plain_step = create_plain_step(settings, compiled=False)
        with create_segcore_step(settings) as (segcore_step, _):
            steps = segcore_step, plain_step
            for step in steps:
                warm_up(step)
            timings = [[time_step(step) for step in steps] for _ in range(3)]
        segcore_ms, plain_ms = map(statistics.median, zip(*timings, strict=True))
        result = f"{plain_ms / segcore_ms:.2f}× ({segcore_ms:.1f} ms against {plain_ms:.1f})"
        yield [f"Whole loop against the plain step: {name}", result, f"{target}×"]


def _serve_timings(variant: str, settings: dict[str, Any], pipe: Connection) -> None:
    """Warm up one variant and send the seconds that this took. Then time it whenever the parent asks."""
    os.setsid()  # The parent ends the compiler's subprocesses with this one.
    with TemporaryDirectory() as cache, ExitStack() as stack:
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "3"}
        if variant == "baseline":
            step = create_plain_step(settings, compiled=True)
        else:
            step, _ = stack.enter_context(create_segcore_step(settings | {"compile": True}))
        pipe.send(warm_up(step))
        while pipe.recv():
            pipe.send(statistics.median(time_step(step) for _ in range(3)))


def compare_compiled(data: str, timeout: float) -> Iterator[list[str]]:
    """Yield table rows. All variants compile at once, with empty caches, and are then timed one at a time."""
    context = multiprocessing.get_context("spawn")
    deadline = time.monotonic() + timeout
    servers = {}
    for name, (settings, _) in CASES.items():
        for variant in ("baseline", "segcore"):
            pipe, child_pipe = context.Pipe()
            process = context.Process(target=_serve_timings, args=(variant, settings | {"data": data}, child_pipe))
            process.start()
            child_pipe.close()
            servers[name, variant] = process, pipe
    compile_seconds = {}
    step_milliseconds = {}
    try:
        for key, (process, pipe) in servers.items():
            if pipe.poll(max(deadline - time.monotonic(), 0)):
                compile_seconds[key] = pipe.recv()
            else:
                os.killpg(process.pid, signal.SIGKILL)
        for key in compile_seconds:
            servers[key][1].send(True)
            step_milliseconds[key] = servers[key][1].recv()
    finally:
        for process, _ in servers.values():
            if process.is_alive():
                os.killpg(process.pid, signal.SIGKILL)

    for name, (settings, _) in CASES.items():
        with create_segcore_step(settings | {"data": data, "compile": False}) as (step, network):
            seconds = warm_up(step)
            uncompiled_ms = time_step(step)
        baseline_ms = step_milliseconds.get((name, "baseline"), math.nan)
        segcore_ms = step_milliseconds.get((name, "segcore"), math.nan)
        details = f"{segcore_ms:.1f} ms against {baseline_ms:.1f}; {uncompiled_ms:.1f} without `compile`"
        result = f"{baseline_ms / segcore_ms:.2f}× ({details})"
        yield [f"Whole loop, `compile=true`, against `reduce-overhead`: {name}", result, "1×"]

        seconds += RUN_STEP_COUNT * uncompiled_ms / 1000
        if should_compile(network, seconds):
            seconds = compile_seconds.get((name, "segcore"), math.nan) + RUN_STEP_COUNT * segcore_ms / 1000
        if (name, "baseline") in compile_seconds:
            baseline_seconds = compile_seconds[name, "baseline"] + RUN_STEP_COUNT * baseline_ms / 1000
            result = f"{baseline_seconds / seconds:.2f}× ({seconds:.0f} s against {baseline_seconds:.0f})"
        else:
            result = f"{seconds:.0f} s; the baseline had not compiled after {timeout:.0f} s"
        yield [f"{RUN_STEP_COUNT:,} steps with compiling, against the same: {name}", result, "2×"]
