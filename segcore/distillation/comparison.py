"""Compares the teacher and the student: their scores on the validation split, their sizes and their latencies."""

import logging
import math
import time
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import NamedTuple, TypedDict

import numpy as np
from pydantic import BaseModel

from segcore.config.schema import Config
from segcore.data.resolve import PreparedDataset
from segcore.distillation.model_runner import ModelRunner, move_to_device
from segcore.evaluation.bootstrap import Bootstrap
from segcore.evaluation.sample_selection import SampleSelection, make_sample_readers
from segcore.evaluation.scoring import GPU_CHUNK_SIZE, score_samples
from segcore.execution.executor import should_use_ray
from segcore.inference.segmenter import Segmenter
from segcore.inference.trained_model import TrainedModel
from segcore.metrics import count_overlaps
from segcore.render import terminal
from segcore.runtime.device import get_device_name
from segcore.storage import StoragePath

logger = logging.getLogger(__name__)

MAX_LATENCY_PASS_COUNT = 10
MAX_LATENCY_SECONDS = 1  # No further pass starts after this time.


class ModelSummary(TypedDict):
    """One side of the comparison. ``miou`` is on the validation split, and ``interval`` is its 95% interval."""

    run: str
    model: str
    miou: float | None
    interval: list[float] | None
    size_bytes: int  # This is the size of the weights in fp32, which is close to that of the ONNX export.
    latency_ms: float  # This is the time from an array to its labels, for one validation image.


class Comparison(TypedDict):
    """The two models. ``difference`` is the student's mIoU minus the teacher's, with its paired 95% ``interval``."""

    teacher: ModelSummary
    student: ModelSummary
    difference: float | None
    interval: list[float] | None
    latency_image_size: list[int]
    latency_hardware: str


class ValidationScores(BaseModel):
    """A model's results on the validation split, and the speed of the workers that computed them.

    Attributes:
        overlaps: The intersection and the union of each class in each image, shape ``[images, 2, C]``.
        seconds: The time of the scoring, summed over the workers.
        pixels_per_second: The speed of one worker.
        has_gpu: Whether the workers used GPUs.
    """

    overlaps: list[list[list[int]]]
    seconds: float
    pixels_per_second: float
    has_gpu: bool


class _ScoredBatch(NamedTuple):
    indices: tuple[int, ...]
    overlaps: list[list[list[int]]]
    pixel_count: int
    seconds: float
    has_gpu: bool


@dataclass(frozen=True)
class _BatchScorer:
    dataset: PreparedDataset
    source_path: StoragePath

    def __call__(self, segmenter: Segmenter, indices: tuple[int, ...]) -> _ScoredBatch:
        model = TrainedModel(segmenter, self.source_path, {})
        samples = [read() for read in make_sample_readers(model, self.dataset, _select_val_images(indices))]
        start_time = time.perf_counter()  # This excludes the reading, which may have to fetch a whole shard.
        scored_samples = score_samples(
            segmenter, [partial(samples.__getitem__, index) for index in range(len(samples))]
        )
        overlaps = [count_overlaps(scored.confusion_matrix.cpu().numpy()).tolist() for scored in scored_samples]
        seconds = time.perf_counter() - start_time
        pixel_count = sum(sample.mask.size for sample in samples)
        return _ScoredBatch(indices, overlaps, pixel_count, seconds, segmenter.device.type == "cuda")


def score_model(model: TrainedModel, dataset: PreparedDataset, runner: ModelRunner, label: str) -> ValidationScores:
    """Score ``model`` on the validation split of ``dataset``. ``label`` is the title of the progress bar."""
    image_count = dataset.manifest.get_split("val").images
    index_batches = list(batched(range(image_count), GPU_CHUNK_SIZE))
    batches = []
    with terminal.show_progress(label, image_count) as update_progress:
        for batch in runner.map(model.segmenter, _BatchScorer(dataset, model.source_path), index_batches):
            batches.append(batch)
            update_progress(min(len(batches) * GPU_CHUNK_SIZE, image_count))
    seconds = sum(batch.seconds for batch in batches)
    return ValidationScores(
        overlaps=[overlaps for batch in sorted(batches) for overlaps in batch.overlaps],
        seconds=seconds,
        pixels_per_second=sum(batch.pixel_count for batch in batches) / seconds,
        has_gpu=batches[0].has_gpu,
    )


def compare_models(
    teacher: TrainedModel,
    teacher_scores: ValidationScores,
    student: TrainedModel,
    dataset: PreparedDataset,
    runner: ModelRunner,
) -> Comparison:
    """Score the student with ``runner``, and time both models in this process with the defaults of ``predict``."""
    student_scores = score_model(student, dataset, runner, "Scoring the student")
    overlaps = [np.array(teacher_scores.overlaps), np.array(student_scores.overlaps)]
    bootstrap = Bootstrap(overlaps, dataset.manifest.get_groups("val"))

    # The process that submits a Ray job may have no GPU, even if the workers require one.
    device = "auto" if should_use_ray(runner.config, runner.on_ray) else runner.config.device
    summaries = []
    for index, model in enumerate((teacher, student)):
        (read_sample,) = make_sample_readers(model, dataset, _select_val_images((0,)))
        image = read_sample().image
        latency_seconds, hardware = _measure_latency(model.segmenter, image, Config(device=device))
        miou, interval = bootstrap.estimate_scores(index)[0]
        weights = model.segmenter.network.state_dict().values()
        summaries.append(
            ModelSummary(
                run=str(model.source_path),
                model=model.spec.model,
                miou=miou,
                interval=interval,
                size_bytes=sum(tensor.nbytes for tensor in weights),
                latency_ms=1000 * latency_seconds,
            )
        )
    difference, interval = bootstrap.estimate_differences(1, 0)[0]
    return Comparison(
        teacher=summaries[0],
        student=summaries[1],
        difference=difference,
        interval=interval,
        latency_image_size=list(image.shape[:2]),
        latency_hardware=hardware,
    )


def log_comparison(comparison: Comparison) -> None:
    rows = [
        [
            f"{role} ({summary['model']})",
            terminal.format_percent(summary["miou"]),
            terminal.format_interval(summary["interval"]),
            f"{summary['size_bytes'] / 1e6:,.1f} MB",
            f"{summary['latency_ms']:,.1f} ms",
        ]
        for role, summary in (("teacher", comparison["teacher"]), ("student", comparison["student"]))
    ]
    difference = terminal.format_percent(comparison["difference"])
    rows.append(["student minus teacher", difference, terminal.format_interval(comparison["interval"]), "", ""])
    terminal.log_table(terminal.build_table(["", "val mIoU", "95% interval", "size", "latency"], rows))
    height, width = comparison["latency_image_size"]
    logger.info(f"The latency is for one {height}×{width} image in PyTorch, on a {comparison['latency_hardware']}.")


def _select_val_images(indices: tuple[int, ...]) -> SampleSelection:
    return SampleSelection("val", {"val": np.array(indices)}, train_overlap_count=None, is_training_data=True)


def _measure_latency(segmenter: Segmenter, image: np.ndarray, config: Config) -> tuple[float, str]:
    """Return the shortest time of a few predictions after one warmup pass, and the name of the device."""
    with move_to_device(segmenter, config):
        segmenter.predict_labels([image]).cpu()
        deadline = time.perf_counter() + MAX_LATENCY_SECONDS
        min_seconds = math.inf
        for _ in range(MAX_LATENCY_PASS_COUNT):
            start_time = time.perf_counter()
            segmenter.predict_labels([image]).cpu()
            min_seconds = min(min_seconds, time.perf_counter() - start_time)
            if time.perf_counter() > deadline:
                break
        return min_seconds, get_device_name(segmenter.device)
