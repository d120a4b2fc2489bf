"""Baselines: a tuned plain PyTorch training loop that uses segcore's loader and metrics."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import segmentation_models_pytorch as smp
import torch
from common import compute_val_miou, disable_winograd
from torch import nn

from segcore import models
from segcore.config.parsing import load_config
from segcore.data.dataset import Dataset
from segcore.data.resolve import resolve_dataset
from segcore.models.external import ModelAdapter
from segcore.planning.defaults import fill_defaults
from segcore.runtime.device import create_autocast, select_device, select_precision
from segcore.runtime.memory import disable_malloc_trimming
from segcore.training.dataloader import BatchLoader
from segcore.training.distributed import ProcessGroup
from segcore.training.losses import CrossEntropyDiceLoss
from segcore.training.schedule import Schedule

IMAGENET_MEAN_AND_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The schedule has this many virtual steps, which follow the elapsed time, so that it ends with the time budget.
SCHEDULE_STEP_COUNT = 10**6


@dataclass(frozen=True)
class Baseline:
    create_network: Callable[[int], nn.Module]
    preset: str  # With ``settings``, this defines the crops, the augmentation, the loss and the schedule's shape.
    settings: Mapping[str, Any]
    pretrained: bool = False
    encoder_lr_factor: float = 1  # The encoder's learning rate is multiplied by this factor.

    def train(
        self,
        shards: Path,
        lr: float,
        seconds: float,
        validation_fractions: tuple[float, ...] = (1,),
        seed: int = 0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> tuple[float, int]:
        """Train for ``seconds`` of ``clock``, excluding validation. Return the best val mIoU and the step count.

        Validation runs at each of ``validation_fractions``, which are fractions of ``seconds``.
        """
        disable_malloc_trimming()
        data, manifest = resolve_dataset(str(shards))
        overrides = {"seed": seed, "steps": SCHEDULE_STEP_COUNT, "schedule.warmup_steps": SCHEDULE_STEP_COUNT // 20}
        config = fill_defaults(load_config(self.preset, {**self.settings, **overrides}), manifest)
        device = select_device("auto")
        dataset = Dataset(data, manifest)
        train_split = manifest.get_split("train")
        precision = select_precision("auto", device)
        schedule = Schedule(config, train_split.images)
        mean, std = 255 * torch.tensor(
            IMAGENET_MEAN_AND_STD if self.pretrained else (manifest.mean, manifest.std), device=device
        )
        torch.manual_seed(seed)
        torch.backends.cudnn.benchmark = True
        network = self.create_network(len(manifest.classes)).to(device, memory_format=torch.channels_last)
        parameters = dict(network.named_parameters())
        groups = [
            {
                "params": [parameters[name] for name in parameters if "encoder." in name],
                "factor": self.encoder_lr_factor,
            },
            {"params": [parameters[name] for name in parameters if "encoder." not in name], "factor": 1},
        ]
        optimizer = torch.optim.AdamW(groups, lr, weight_decay=config.optimizer.weight_decay, fused=True)
        scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        criterion = CrossEntropyDiceLoss(config.loss, train_split, device)

        def compute_logits(images: torch.Tensor) -> torch.Tensor:
            with create_autocast(device, precision), disable_winograd():
                return network(((images.to(device, non_blocking=True) - mean) / std).permute(0, 3, 1, 2)).float()

        best_miou = 0.0
        step_count = 0
        elapsed = 0.0
        loader = BatchLoader(dataset, schedule, (mean / 255).tolist(), ProcessGroup(), device)
        with closing(loader.iter_batches(0)) as batches:
            for fraction in validation_fractions:
                start = clock() - elapsed
                while (elapsed := clock() - start) < fraction * seconds:
                    for group in optimizer.param_groups:
                        group["lr"] = (
                            lr * group["factor"] * schedule.get_lr_factor(int(SCHEDULE_STEP_COUNT * elapsed / seconds))
                        )
                    images, masks, _ = next(batches)
                    labels = masks.to(device, non_blocking=True).long()
                    loss = criterion(compute_logits(images), labels, criterion.compute_normalizers(labels))
                    optimizer.zero_grad()
                    scaler.scale(loss).backward()
                    scaler.step(optimizer)
                    scaler.update()
                    step_count += 1
                network.eval()
                miou = compute_val_miou(dataset, lambda image: compute_logits(torch.tensor(image[None])).argmax(1))
                best_miou = max(best_miou, miou)
                network.train()
        return best_miou, step_count


def create_smp_unet(encoder: str, weights: bool | None, class_count: int) -> nn.Module:
    # ModelAdapter pads whole frames to a size that the network accepts.
    return ModelAdapter(smp.Unet(encoder, encoder_weights=weights, classes=class_count))


PLAIN_LOSS = {"loss.dice": 0, "loss.keep_areas": 0}  # Enlarging rare classes raises a short run's mIoU.
SCRATCH = Baseline(partial(create_smp_unet, "resnet18", None), "camvid-quick", PLAIN_LOSS)
PRETRAINED = Baseline(
    partial(create_smp_unet, "tu-resnet18.a1_in1k", True), "camvid-quick", PLAIN_LOSS, pretrained=True
)
PAPER = Baseline(partial(models.create, "dssc-unet"), "dssc-paper", {"crop": 224, "resize": None})
