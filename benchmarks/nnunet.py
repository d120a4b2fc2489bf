"""Train nnU-Net's 2-D configuration with its schedule scaled to a time budget, and evaluate it as segcore does.

python benchmarks/nnunet.py SHARDS [--minutes 10]

It needs `pip install nnunetv2`, which pins an older timm, so use a separate environment. Only its steps are timed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from common import compute_val_miou, create_temp_workspace
from PIL import Image

from segcore.data.dataset import Dataset
from segcore.data.resolve import resolve_dataset
from segcore.runtime.device import select_device
from segcore.runtime.memory import disable_malloc_trimming

DATASET_NAME = "Dataset001_Race"
PLANNING_SCRIPT = """
from nnunetv2.experiment_planning.plan_and_preprocess_entrypoints import plan_and_preprocess_entry
plan_and_preprocess_entry()
"""


def write_nnunet_dataset(data: Dataset, directory: Path) -> None:
    """Write the training split in nnU-Net's raw format. The masks must have no ignored pixels."""
    train = data.get_split("train")
    for name in ("imagesTr", "labelsTr"):
        (directory / name).mkdir(parents=True)
    for index in range(len(train)):
        _, image, mask = train[index]
        Image.fromarray(image).save(directory / f"imagesTr/case{index}_0000.png")
        Image.fromarray(mask).save(directory / f"labelsTr/case{index}.png")
    labels = {f"class{index}" if index else "background": index for index in range(len(data.manifest.classes))}
    metadata = {"channel_names": dict(enumerate("RGB")), "labels": labels, "numTraining": len(train)}
    (directory / "dataset.json").write_text(json.dumps(metadata | {"file_ending": ".png"}))


def train_and_evaluate(data: Dataset, seconds: float) -> tuple[float, int]:
    """Train for ``seconds``, and return the val mIoU and the step count."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.run.run_training import get_trainer_from_args

    disable_malloc_trimming()
    torch.manual_seed(0)
    device = select_device("auto")
    trainer = get_trainer_from_args(DATASET_NAME, "2d", "all", device=device)
    trainer.on_train_start()
    trainer.network.train()  # Channels-last is not used, because it more than doubles the step time on a CPU.
    step_count = 0
    elapsed = 0.0
    while elapsed < seconds:
        batch = next(trainer.dataloader_train)
        start = time.perf_counter()
        trainer.lr_scheduler.step(trainer.num_epochs * elapsed / seconds)
        trainer.train_step(batch)
        step_count += 1
        elapsed += time.perf_counter() - start

    trainer.set_deep_supervision_enabled(False)
    predictor = nnUNetPredictor(use_mirroring=False, device=device, allow_tqdm=False)
    plans = trainer.plans_manager, trainer.configuration_manager
    weights = [trainer.network.state_dict()]
    predictor.manual_initialization(trainer.network, *plans, weights, trainer.dataset_json, "nnUNetTrainer", None)

    def predict_labels(image: np.ndarray) -> torch.Tensor:
        volume = image.transpose(2, 0, 1)[:, None].astype(np.float32)
        return torch.tensor(predictor.predict_single_npy_array(volume, {"spacing": (999, 1, 1)}))

    return compute_val_miou(data, predict_labels), step_count


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("shards")
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    with create_temp_workspace() as directory:
        os.environ |= {f"nnUNet_{name}": str(directory / name) for name in ("raw", "preprocessed", "results")}
        data = Dataset(*resolve_dataset(options.shards))
        write_nnunet_dataset(data, directory / "raw" / DATASET_NAME)
        subprocess.run(
            [sys.executable, "-c", PLANNING_SCRIPT, "-d", "1", "-c", "2d", "-np", "2", "-npfp", "2"], check=True
        )
        os.environ |= {"nnUNet_n_proc_DA": "0"}  # Its loader then takes no core while a step is timed.
        miou, step_count = train_and_evaluate(data, 60 * options.minutes)
    print(f"nnU-Net, {options.minutes:g} minutes, {step_count} steps: val mIoU {100 * miou:.2f}")


if __name__ == "__main__":
    main()
