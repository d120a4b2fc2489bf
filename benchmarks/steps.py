"""Training steps for the benchmarks: segcore's trainer, and a plain PyTorch baseline."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from common import disable_winograd
from torch import Tensor, nn

from segcore import models
from segcore.models.dense_unet import NormReluConv
from segcore.models.layers import ConvBatchNorm
from segcore.planning.planner import Planner
from segcore.runs.lease import acquire_lease
from segcore.runs.run import HistoryRow
from segcore.runtime.device import create_autocast, select_precision
from segcore.storage import parse_storage_path
from segcore.training.trainer import Trainer

Step = Callable[[Tensor, Tensor], object]


class NoOpReporter:
    def report(self, row: HistoryRow) -> None:
        pass

    def should_stop(self) -> bool:
        return False


@contextmanager
def create_endless_trainer(settings: Mapping[str, Any], directory: Path, device: torch.device) -> Iterator[Trainer]:
    """Yield a trainer that uses one crop size, and never reaches a validation or a checkpoint."""
    overrides = {"steps": 10**6, "augment.small_crop_share": 0, "checkpoint_seconds": 10**6}
    job = Planner().plan_job({**settings, **overrides}, parse_storage_path(directory))
    with acquire_lease(job.run.directory) as lease:
        job.write_run_files()
        trainer = Trainer(job, lease, device, NoOpReporter())
        trainer.compiler.should_follow_schedule = False  # Otherwise a run this long would always be compiled.
        yield trainer


def use_pytorch_modules(network: nn.Module) -> nn.Module:
    """Replace segcore's optimized modules in ``network`` by the PyTorch modules that they subclass."""
    for module in network.modules():
        if isinstance(module, nn.Dropout):
            module.__class__ = nn.Dropout
        elif isinstance(module, ConvBatchNorm):
            module.__class__ = nn.Sequential
        elif isinstance(module, NormReluConv):
            module.lean = False
    return network


def create_baseline_step(name: str, device: torch.device, tuned: bool) -> Step:
    """Return a plain Adam step for the model ``name``. ``tuned`` adds channels-last, autocast and fused Adam."""
    memory_format = torch.channels_last if tuned else torch.contiguous_format
    precision = select_precision("auto", device) if tuned else "fp32"
    network = use_pytorch_modules(models.create(name, 19).to(device, memory_format=memory_format))
    optimizer = torch.optim.Adam(network.parameters(), fused=tuned)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def step(images: Tensor, masks: Tensor) -> None:
        inputs = (images.to(device, non_blocking=True).permute(0, 3, 1, 2) / 64 - 2).contiguous(
            memory_format=memory_format
        )
        with create_autocast(device, precision), disable_winograd():
            loss = nn.functional.cross_entropy(
                network(inputs), masks.to(device, non_blocking=True).long(), ignore_index=255
            )
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step
