"""Measure how long `segcore train data=...` takes to reach the best pretrained baseline's mIoU, on five data sets.

python benchmarks/race.py SOURCES [--minutes 10] [--seeds 3] [--sets camvid ...] [--keep DIRECTORY] [--peers-only]

Each baseline first trains for a tenth of the time budget. The better of the two that train their encoder then trains
for the whole budget. Only a baseline's training is timed, whereas segcore's whole command is, with a cold feature
cache. --keep stores the shards and the baselines' results for the next invocation.
"""

import argparse
import json
import os
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import peer
import sets
import torch
from common import compute_val_miou, create_temp_workspace, format_median_and_range, time_cli
from torch import nn
from torch.nn import functional as F

from segcore.config.sections import LossSettings
from segcore.data.dataset import Dataset
from segcore.data.resolve import resolve_dataset
from segcore.models.pretrained import load_pretrained_encoder, select_attention_implementation
from segcore.runtime.device import create_autocast, select_device, select_precision
from segcore.runtime.environment import count_available_cpus
from segcore.training.losses import CrossEntropyDiceLoss

DINO_ENCODER = "vit_small_patch14_dinov2.lvd142m"
PATCH_SIZE = 14
# A baseline's short run uses its first learning rate. The best baseline then has one full run for each of its rates.
LEARNING_RATES = {"unet": (3e-3, 1e-3), "frozen": (1e-3,), "fine-tuned": (2e-3,)}
SHORT_RUN_FRACTION = 0.1
PRESETS = ("camvid-quick", "camvid-pretrained")  # Each preset trains for as long as a baseline's short run.
ON_CPU = not torch.cuda.is_available()
LOSS_SETTINGS = {"loss.class_weights": "inverse-fourth-root", "loss.keep_areas": 0}


def get_time() -> float:
    """Return the time in seconds. On a CPU, a baseline runs on one thread and is credited with perfect scaling."""
    return time.process_time() / count_available_cpus() if ON_CPU else time.perf_counter()


class DinoLinearSegmenter(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.encoder = load_pretrained_encoder(DINO_ENCODER)
        self.head = nn.Conv2d(4 * self.encoder.embed_dim, class_count, 1)

    def extract_features(self, images: torch.Tensor) -> torch.Tensor:
        """Return the concatenated outputs of the last four blocks, as in DINOv2's linear evaluation."""
        images = F.interpolate(
            images, [max(round(side / PATCH_SIZE), 1) * PATCH_SIZE for side in images.shape[2:]], mode="bilinear"
        )
        select_attention_implementation(self.encoder, images.device)
        return torch.cat(self.encoder.forward_intermediates(images, 4, norm=True, intermediates_only=True), dim=1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return F.interpolate(self.head(self.extract_features(images)), images.shape[2:], mode="bilinear")


def train_frozen_baseline(shards: Path, lr: float, seconds: float) -> float:
    """Train only the linear head, and return the val mIoU.

    The features are computed once, for as many frames as fit into two thirds of ``seconds``.
    """
    torch.manual_seed(0)
    data = Dataset(*resolve_dataset(str(shards)))
    device = select_device("auto")
    train = data.get_split("train")
    network = DinoLinearSegmenter(len(data.manifest.classes)).to(device)
    autocast = partial(create_autocast, device, select_precision("auto", device))
    mean, std = 255 * torch.tensor(peer.IMAGENET_MEAN_AND_STD, device=device)
    criterion = CrossEntropyDiceLoss(
        LossSettings(class_weights="inverse-fourth-root", keep_areas=0), data.manifest.get_split("train"), device
    )
    optimizer = torch.optim.AdamW(network.head.parameters(), weight_decay=0.05)

    def normalize_image(image: object) -> torch.Tensor:
        return ((torch.tensor(image, device=device)[None] - mean) / std).permute(0, 3, 1, 2)

    start = get_time()
    frames: list[tuple[torch.Tensor, torch.Tensor]] = []
    while len(frames) < len(train) and get_time() - start < seconds * 2 / 3:
        _, image, mask = train[len(frames)]
        with torch.no_grad(), autocast():
            features = network.extract_features(normalize_image(image)).float()
            frames.append((features, torch.tensor(mask[::2, ::2], device=device)[None]))
    training_start = get_time()
    end = start + seconds
    while (now := get_time()) < end:
        optimizer.param_groups[0]["lr"] = lr * (end - now) / (end - training_start)
        for index in torch.randint(len(frames), (4,)):
            features, labels = frames[index]
            labels = labels.long()
            logits = F.interpolate(network.head(features).contiguous(), labels.shape[1:], mode="bilinear")
            criterion(logits, labels, criterion.compute_normalizers(labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
    with autocast():
        return compute_val_miou(data, lambda image: network(normalize_image(image)).argmax(1))


def train_baseline(name: str, shards: Path, lr: float, seconds: float) -> float:
    """Train the baseline ``name`` for ``seconds``, and return its val mIoU."""
    if ON_CPU:
        torch.set_num_threads(1)
    if name == "frozen":
        return train_frozen_baseline(shards, lr, seconds)
    is_upright = "camvid" in shards.name
    settings = LOSS_SETTINGS | {
        "augment.flip_vertical": not is_upright,
        "augment.turn": not is_upright,
        "augment.scale_max": 1.3,
    }
    if name == "unet":
        create_network = partial(peer.create_smp_unet, "tu-resnet18.a1_in1k", True)
        settings |= {"crop": 224 if is_upright else 128}
        baseline = peer.Baseline(create_network, "camvid-quick", settings, pretrained=True)
    else:
        settings |= {"crop": 224, "batch_size": 2}
        baseline = peer.Baseline(DinoLinearSegmenter, "camvid-quick", settings, pretrained=True, encoder_lr_factor=0.01)
    miou, _ = baseline.train(shards, lr, seconds, clock=get_time)
    return miou


def find_best_baseline(shards: Path, minutes: float) -> dict[str, Any]:
    """Return the best baseline's ``name`` and ``miou``, and the mIoUs of the short runs under the key ``heats``.

    The result is cached in a JSON file next to ``shards``.
    """
    cache_path = shards.with_name(f"{shards.name}-{minutes:g}.json")
    if not cache_path.exists():
        short_seconds = SHORT_RUN_FRACTION * 60 * minutes
        short_mious = {
            name: train_baseline(name, shards, rates[0], short_seconds) for name, rates in LEARNING_RATES.items()
        }
        print(f"{shards.name}: short runs: {short_mious}", flush=True)
        # The frozen baseline is excluded, because a linear head gains little from more time.
        selected_name = max(("unet", "fine-tuned"), key=short_mious.__getitem__)
        full_miou = max(train_baseline(selected_name, shards, lr, 60 * minutes) for lr in LEARNING_RATES[selected_name])
        candidates = [(miou, name) for name, miou in short_mious.items()]
        best_miou, best_name = max((full_miou, selected_name), *candidates)
        result = {"heats": short_mious, "final": {selected_name: full_miou}, "name": best_name, "miou": best_miou}
        cache_path.write_text(json.dumps(result))
    return json.loads(cache_path.read_text())


def train_segcore(shards: Path, storage: Path, minutes: float, seed: int, *preset: str) -> tuple[float, float]:
    """Train with a cold feature cache. Return the final val mIoU in percent, and the command's seconds."""
    shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "segcore/features"), ignore_errors=True)
    settings = f"data={shards}", f"storage={storage}", f"minutes={minutes}", f"seed={seed}"
    duration, output = time_cli("train", *preset, *settings, "--json")
    return 100 * json.loads(output)["final_miou"], duration


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("sources", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sets", nargs="+", default=sets.DATASET_NAMES)
    parser.add_argument(
        "--shares",
        nargs="+",
        type=float,
        default=[0.1, 1 / 3, 1],
        help="segcore's time budgets, as fractions of --minutes",
    )
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--peers-only", action="store_true")
    options = parser.parse_args()
    with create_temp_workspace() as directory:
        shard_directories = [
            sets.prepare_dataset(name, options.sources, options.keep or directory) for name in options.sets
        ]
        with ProcessPoolExecutor(count_available_cpus() if ON_CPU else 1, get_context("spawn")) as pool:
            best_baselines = list(pool.map(partial(find_best_baseline, minutes=options.minutes), shard_directories))
        for shards, best in zip(shard_directories, best_baselines, strict=True):
            print(f"{shards.name}: {best['name']}, {options.minutes:g} minutes: val mIoU {100 * best['miou']:.2f}")
            print(
                "  Short baseline runs:", ", ".join(f"{name} {100 * miou:.2f}" for name, miou in best["heats"].items())
            )
            if options.peers_only:
                continue
            for preset in PRESETS:
                miou, duration = train_segcore(
                    shards, directory / "runs", SHORT_RUN_FRACTION * options.minutes, 0, preset
                )
                print(f"  {preset}: val mIoU {miou:.2f} in {duration:.0f} s", flush=True)
            for fraction in options.shares:
                runs = [
                    train_segcore(shards, directory / "runs", fraction * options.minutes, seed)
                    for seed in range(options.seeds)
                ]
                mious, durations = zip(*runs, strict=True)
                print(
                    f"  segcore: val mIoU {format_median_and_range(mious)} in {format_median_and_range(durations)} s",
                    flush=True,
                )
                if statistics.median(mious) >= 100 * best["miou"]:
                    break


if __name__ == "__main__":
    main()
