"""Measure how long `segcore train` takes on CamVid to reach the val mIoU of a baseline with a fixed time budget.

python benchmarks/accuracy.py CAMVID_DIRECTORY [scratch] [pretrained] [paper] [quick]
"""

import json
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import peer
from common import create_temp_workspace, format_median_and_range, time_cli

import segcore

SEEDS = range(3)
STEP_GROWTH_FACTOR = 1.5  # segcore's step count grows by this factor until the median seed reaches the target.
LR_SEARCH_FRACTION = 0.1  # The fraction of its time budget that the baseline gets for each candidate learning rate.
DISABLE_KEEP_AREAS = "loss.keep_areas=0"  # This matches the loss of the smp baselines.


class Comparison(NamedTuple):
    baseline: peer.Baseline
    minutes: int
    learning_rates: tuple[float, ...]
    # Fractions of the time budget. A constant learning rate makes the mIoU noisy, so that baseline validates twice.
    validation_fractions: tuple[float, ...]
    segcore_arguments: tuple[str, ...]
    initial_step_count: int


COMPARISONS = {
    "scratch": Comparison(peer.SCRATCH, 10, (3e-4, 1e-3, 3e-3), (1,), ("camvid-quick", DISABLE_KEEP_AREAS), 300),
    "pretrained": Comparison(
        peer.PRETRAINED, 10, (1e-3, 3e-3, 1e-2), (1,), ("camvid-pretrained", DISABLE_KEEP_AREAS), 300
    ),
    "paper": Comparison(peer.PAPER, 20, (1e-3,), (0.9, 1), ("model=dssc-unet",), 60),
}


def train_segcore(directory: Path, arguments: tuple[str, ...], seed: int) -> tuple[float, float]:
    """Return the val mIoU and the seconds of the whole command, including startup, validation, figures and MLflow."""
    settings = f"data={directory}/shards", f"storage={directory}/runs", "validate_every=1000000"
    duration, output = time_cli("train", *arguments, *settings, f"seed={seed}", "--json")
    result = json.loads(output)
    print(
        f"  {' '.join(arguments)} seed={seed}: val mIoU {100 * result['miou']:.1f} in {duration:.0f} s, of which "
        f"{result['train_seconds']:.0f} s in the loop",
        flush=True,
    )
    return result["miou"], duration


def train_baseline(directory: Path, comparison: Comparison) -> float:
    """Select the baseline's learning rate, train it for the whole time budget, and return its val mIoU."""
    budget_seconds = 60 * comparison.minutes
    train = partial(comparison.baseline.train, directory / "shards")
    lr = comparison.learning_rates[0]
    if len(comparison.learning_rates) > 1:
        miou_by_lr = {
            candidate: train(candidate, LR_SEARCH_FRACTION * budget_seconds)[0]
            for candidate in comparison.learning_rates
        }
        summary = ", ".join(f"{100 * miou:.1f} at {candidate:g}" for candidate, miou in miou_by_lr.items())
        print(f"  Baseline learning rate search: {summary}")
        lr = max(miou_by_lr, key=miou_by_lr.__getitem__)
    miou, step_count = train(lr, budget_seconds, comparison.validation_fractions)
    print(f"  Baseline: val mIoU {100 * miou:.1f} after {budget_seconds} s, {step_count} steps at {lr:g}", flush=True)
    return miou


def measure_time_to_target(directory: Path, comparison: Comparison) -> None:
    budget_seconds = 60 * comparison.minutes
    target_miou = train_baseline(directory, comparison)
    step_count = comparison.initial_step_count
    while True:
        train_with_seed = partial(train_segcore, directory, (*comparison.segcore_arguments, f"steps={step_count}"))
        results = [train_with_seed(SEEDS[0])]
        first_miou, _ = results[0]
        if first_miou >= target_miou:
            results += map(train_with_seed, SEEDS[1:])
        mious, durations = zip(*results, strict=True)
        if statistics.median(mious) >= target_miou:
            speedup = budget_seconds / statistics.median(durations)
            print(f"  Reached in {format_median_and_range(durations)} s: {speedup:.1f} times sooner", flush=True)
            return
        if min(durations) > budget_seconds:
            print("  Not reached within the baseline's time budget", flush=True)
            return
        step_count = round(step_count * STEP_GROWTH_FACTOR)


def measure_quick_preset(directory: Path) -> None:
    results = [train_segcore(directory, ("camvid-quick",), seed) for seed in SEEDS]
    mious, durations = zip(*results, strict=True)
    percentages = [100 * miou for miou in mious]
    print(f"  Val mIoU {format_median_and_range(percentages)} in {format_median_and_range(durations)} s", flush=True)


if __name__ == "__main__":
    with create_temp_workspace() as workspace:
        segcore.prepare(sys.argv[1], workspace / "shards")
        for name in sys.argv[2:] or [*COMPARISONS, "quick"]:
            print(name, flush=True)
            if name == "quick":
                measure_quick_preset(workspace)
            else:
                measure_time_to_target(workspace, COMPARISONS[name])
