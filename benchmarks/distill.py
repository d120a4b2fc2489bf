"""Compare a teacher, its distilled student, and the student's network trained on the true labels alone.

python benchmarks/distill.py SOURCES DEST NAME [--steps N] [--teacher-steps N] [--views N] [--runs RUN...] [--test]

SOURCES is as for sets.py. A few training images of the dataset NAME keep their labels, and the others become the
unlabeled images. Running the same command again resumes it. Times are the process's CPU time.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sets import prepare_dataset

import segcore
from segcore.data.dataset import Dataset
from segcore.data.resolve import resolve_dataset
from segcore.data.subsampling import sample_evenly

LABELED_IMAGE_COUNTS = {"camvid": 20, "aerial": 5, "nuclei": 10, "membrane": 3}
RUN_NAMES = ("student", "labels-alone", "self-training")
LATENCY_PASS_COUNT = 3


def write_splits(name: str, sources: Path, directory: Path) -> None:
    """Write ``labeled/`` and ``unlabeled/``. The labeled images are evenly spaced by name, or by brightness."""
    dataset = Dataset(*resolve_dataset(prepare_dataset(name, sources, directory / "shards")))
    for split in dataset.manifest.splits:
        samples = [read() for read in dataset.get_split(split).get_readers()]
        samples.sort(key=lambda sample: sample.image.mean() if name == "nuclei" else sample.name)
        labeled_count = LABELED_IMAGE_COUNTS[name] if split == "train" else len(samples)
        labeled_indices = np.linspace(0, len(samples) - 1, labeled_count).astype(int)
        for index, sample in enumerate(samples):
            outputs = {"unlabeled": sample.image}
            if index in labeled_indices:
                outputs = {f"labeled/{split}/images": sample.image, f"labeled/{split}/masks": sample.mask}
            for relative_path, pixels in outputs.items():
                (directory / relative_path).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(directory / relative_path / f"{index:03}.png", compress_level=1)
    rows = [f"{class_name},{label}," for label, class_name in enumerate(dataset.manifest.names)]
    (directory / "labeled/classes.csv").write_text("\n".join(["name,value,ignore", *rows, "void,255,yes"]))


def measure_latency_ms(run: str, data: str) -> float:
    """Return the lowest CPU time in which ``run`` predicts one validation image in fp32."""
    model = segcore.load(run, device="cpu", precision="fp32")
    image = Dataset(*resolve_dataset(data)).get_split("val")[0].image
    durations = []
    for _ in range(LATENCY_PASS_COUNT):
        start_time = time.process_time()
        model.predict(image)
        durations.append(time.process_time() - start_time)
    return 1000 * min(durations)


def report_run(train: Callable[[], Any], data: str, should_score_test: bool) -> str:
    """Call ``train``, print the run's scores and times, and return its directory."""
    start_time = time.process_time()
    result = train()
    line = f"{result['run']}: val mIoU {100 * result['miou']:.1f} after {result['steps']} steps"
    line += f", {time.process_time() - start_time:.0f} CPU seconds"
    line += f", latency {measure_latency_ms(result['run'], data):.0f} ms"
    if should_score_test:
        line += f", test mIoU {100 * segcore.evaluate(result['run'], split='test', precision='fp32')['miou']:.1f}"
    print(line, flush=True)
    return result["run"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path)
    parser.add_argument("destination", type=Path)
    parser.add_argument("name", choices=LABELED_IMAGE_COUNTS)
    parser.add_argument("--steps", type=int, help="The steps of mobile-unet. The default is the automatic plan's.")
    parser.add_argument("--teacher-steps", type=int, help="The same for dino-unet.")
    parser.add_argument("--zoom", type=float, help="The zoom of dino-unet. The default is the automatic plan's.")
    parser.add_argument("--unlabeled", type=int, help="The number of unlabeled images to use. The default is all.")
    parser.add_argument("--views", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", nargs="*", choices=RUN_NAMES, default=RUN_NAMES)
    parser.add_argument("--test", action="store_true", help="Also score those runs on the test split.")
    arguments = parser.parse_args()

    directory = arguments.destination / arguments.name
    if not (directory / "labeled/classes.csv").exists():
        write_splits(arguments.name, arguments.sources, directory)
    data = str(directory / "labeled")
    settings = {"storage": directory / f"seed-{arguments.seed}", "seed": arguments.seed, "track": False}
    mobile_settings = {"model": "mobile-unet", "steps": arguments.steps, "validate_every": arguments.steps}
    dino_settings = {"model": "auto", "steps": arguments.teacher_steps, "validate_every": arguments.teacher_steps}
    if arguments.zoom:
        dino_settings["model_args"] = {"zoom": arguments.zoom}

    def select_explicit(model_settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {key: value for key, value in model_settings.items() if value is not None}

    train = partial(segcore.train, data=data)
    teacher = report_run(partial(train, name="teacher", **select_explicit(dino_settings)), data, False)
    images = sorted((directory / "unlabeled").iterdir())
    images = sample_evenly(images, arguments.unlabeled or len(images))
    train_student = partial(segcore.distill, teacher, images, views=arguments.views)
    runs: dict[str, Callable[..., Any]] = {
        "student": partial(train_student, **select_explicit(mobile_settings)),
        "labels-alone": partial(train, **select_explicit(mobile_settings)),
        "self-training": partial(train_student, **select_explicit(dino_settings)),
    }
    for run_name in arguments.runs:
        report_run(partial(runs[run_name], name=run_name), data, arguments.test)


if __name__ == "__main__":
    main()
