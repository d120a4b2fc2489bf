"""Measures a job's ``TimingProfile`` on its workers, by taking a few training steps that are then discarded."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import repeat
from typing import NamedTuple

import torch

from segcore.data.shards import Sample
from segcore.errors import Interrupted
from segcore.evaluation.scoring import get_chunk_size, score_samples
from segcore.inference.segmenter import Segmenter, needs_tiles
from segcore.planning.cost_model import TimingProfile
from segcore.planning.defaults import PLACEHOLDER_STEPS
from segcore.runs import checkpoint_format
from segcore.runs.lease import Lease
from segcore.runs.run import HistoryRow
from segcore.training.batchnorm_recalibration import has_batchnorm_after_dropout
from segcore.training.dataloader import Batch
from segcore.training.feature_cache import FeatureCache
from segcore.training.history import Reporter
from segcore.training.job import Job
from segcore.training.trainer import Trainer, run_with_compile_fallback

# Steps are timed for a fraction of `minutes`, up to a limit. A run without `minutes` gets only a quick measurement.
PROFILING_TIME_FRACTION = 0.04
MAX_PROFILING_SECONDS = 30
QUICK_PROFILING_SECONDS = 0.2
WARMUP_STEP_COUNT = 2  # These steps follow the first, and include the capture of a CUDA graph.
FULL_CROP_STEP = PLACEHOLDER_STEPS - 10**4  # At this step of the placeholder schedule, crops have their full size.

# The fraction of `minutes` that is assumed to go to steps. It is low, so that a run compiles if its profiling did.
COMPILED_TRAINING_TIME_FRACTION = 0.8
CACHED_COMPILE_FRACTION = 0.25  # With a warm compiler cache, compilation takes this fraction of its first time.

CACHE_CHECK_IMAGE_COUNT = 8
CACHE_READ_REPEAT_COUNT = 3
MIN_SCORED_IMAGE_COUNT = 3
SLOW_SCORING_SECONDS = 0.3  # If one image takes this long on a CPU, no further images are timed.
FORWARD_PASSES_PER_STEP = 3  # A training step costs about as much as three forward passes.
CPU_CHECKPOINT_COST_FACTOR = 3  # Writing and hashing two files costs this multiple of serializing the model once.

INTERRUPTED_MESSAGE = "Stopped before the first step. Run the same command to start again."


@dataclass
class TimingReporter:
    """A ``Reporter`` that collects the result of ``profile_job`` and discards the metrics of the profiled steps."""

    should_stop: Callable[[], bool]
    rows: list[HistoryRow] = field(default_factory=list)

    def report(self, row: HistoryRow) -> None:
        if "profiling_seconds" in row:
            self.rows.append(row)

    @property
    def timing_profile(self) -> TimingProfile:
        return TimingProfile(**self.rows[-1])


def profile_job(job: Job, lease: Lease, device: torch.device, reporter: Reporter) -> None:
    """Time ``job`` on this worker. Rank 0 reports the ``TimingProfile`` as a row. Only encoder features are stored.

    Raises:
        Interrupted: If a stop is requested during profiling.
    """
    run_with_compile_fallback(job, partial(_profile_job, lease=lease, device=device, reporter=reporter))


def _profile_job(job: Job, lease: Lease, device: torch.device, reporter: Reporter) -> None:
    start_time = time.monotonic()
    unbounded_job = job.with_steps(PLACEHOLDER_STEPS, PLACEHOLDER_STEPS)
    trainer = Trainer(unbounded_job, lease, device, TimingReporter(reporter.should_stop))
    trainer.compiler.should_follow_schedule = False  # In an unbounded run, compiling would always be worthwhile.
    try:
        startup_seconds = _measure_startup_seconds(job, trainer, start_time)
        training = _time_training(job, trainer)
        scoring_seconds_per_pixel = _measure_scoring_seconds_per_pixel(trainer) / trainer.group.world_size
        checkpoint_save_seconds = _measure_checkpoint_seconds(job, trainer)
    finally:
        trainer.thread_controller.restore()
    if trainer.group.all_reduce_any(trainer.stop_condition.is_requested())[0]:
        raise Interrupted(INTERRUPTED_MESSAGE)

    validation_seconds = scoring_seconds_per_pixel * job.count_pixels("val")
    if job.config.settle_statistics and has_batchnorm_after_dropout(trainer.segmenter.network):
        validation_seconds += job.config.settle_batches * training.step_seconds / FORWARD_PASSES_PER_STEP
    profile = TimingProfile(
        profiling_seconds=time.monotonic() - start_time,
        startup_seconds=startup_seconds + training.startup_seconds,
        process_warmup_seconds=training.process_warmup_seconds,
        step_seconds=training.step_seconds,
        validation_seconds=validation_seconds,
        train_scoring_seconds=scoring_seconds_per_pixel * job.count_pixels("train"),
        checkpoint_save_seconds=checkpoint_save_seconds,
    )
    if trainer.group.is_rank_zero:
        reporter.report(asdict(profile))


def _time_call(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.monotonic()
    function(*arguments)
    return time.monotonic() - start_time


def _measure_startup_seconds(job: Job, trainer: Trainer, start_time: float) -> float:
    """Return the time that the run will need to build its trainer, which began at ``start_time``, and its features."""
    setup_seconds = time.monotonic() - start_time
    cache = trainer.features if isinstance(trainer.features, FeatureCache) else None
    if cache is not None and not job.config.minutes:
        return setup_seconds + sum(_estimate_encoding_seconds(job, trainer, cache, split) for split in cache.splits)

    # Encoding takes too much of a time budget to rely on an estimate, so it is done now.
    if not trainer.encode_frames():
        raise Interrupted(INTERRUPTED_MESSAGE)
    if cache is None:  # The run computes features in GPU memory again.
        return time.monotonic() - start_time
    if "val" in cache.splits:
        largest_shape = job.manifest.get_split("val").shapes[-1]
        if needs_tiles(job.spec.resize_spec.get_output_size(largest_shape)):
            trainer.validator.score_split("val")  # This caches the features of the validation tiles.
    return setup_seconds + _estimate_cache_check_seconds(job, trainer, cache)


def _estimate_encoding_seconds(job: Job, trainer: Trainer, cache: FeatureCache, split: str) -> float:
    """Extrapolate from the encoding time of one image and the fraction of sampled images that are not cached."""
    samples = trainer.loader.dataset.get_split(split)
    indices = samples.sample_indices(CACHE_CHECK_IMAGE_COUNT)
    images = [cache.preprocess(samples[index].image, split) for index in indices]
    uncached_images = [image for image in images if cache.is_missing(image)]
    if not uncached_images:
        return 0
    image = uncached_images[0]
    seconds_per_pixel = _time_call(cache, image) / image[0, 0].numel()
    return seconds_per_pixel * job.count_pixels(split) * len(uncached_images) / len(images)


def _estimate_cache_check_seconds(job: Job, trainer: Trainer, cache: FeatureCache) -> float:
    """Return the time that the run will need to find and verify all its cached features."""
    image = cache.preprocess(trainer.loader.dataset.get_split("train")[0].image, "train")
    if cache.is_missing(image):
        return 0
    read_seconds = min(_time_call(cache, image) for _ in range(CACHE_READ_REPEAT_COUNT))
    return read_seconds / image[0, 0].numel() * sum(map(job.count_pixels, cache.splits))


@dataclass
class _TrainingTiming:
    """The contribution of the training steps to the ``TimingProfile`` fields of the same names."""

    startup_seconds: float = 0
    process_warmup_seconds: float = 0
    step_seconds: float = 0


class _StageTiming(NamedTuple):
    """The times of the steps at one crop size. Extra times are in addition to ``step_seconds``."""

    first_step_extra_seconds: float  # This is spent on kernel selection and compilation.
    capture_extra_seconds: float  # This is spent in the following warmup steps.
    step_seconds: float


def _time_training(job: Job, trainer: Trainer) -> _TrainingTiming:
    """Time the small-crop and full-crop stages of the schedule, and weight each by its fraction of the steps."""
    budget_seconds = 60 * (job.config.minutes or 0)
    profiling_seconds = min(PROFILING_TIME_FRACTION * budget_seconds, MAX_PROFILING_SECONDS)
    small_crop_fraction = job.config.augment.small_crop_share
    timing = _TrainingTiming()
    for first_step, fraction in ((0, small_crop_fraction), (FULL_CROP_STEP, 1 - small_crop_fraction)):
        if not fraction:
            continue
        trainer.compiler.reset()
        stage = _time_stage(trainer, first_step, fraction * profiling_seconds)
        timing.process_warmup_seconds += stage.first_step_extra_seconds
        stage_training_seconds = COMPILED_TRAINING_TIME_FRACTION * fraction * budget_seconds
        if trainer.device.type == "cuda" and trainer.compiler.enable_if_beneficial(stage_training_seconds):
            trainer.runner.release_graph()
            stage = _time_stage(trainer, first_step, fraction * profiling_seconds)
        if trainer.compiler.is_enabled:
            timing.startup_seconds += CACHED_COMPILE_FRACTION * stage.first_step_extra_seconds
        timing.startup_seconds += stage.capture_extra_seconds
        timing.step_seconds += fraction * stage.step_seconds
    trainer.runner.release_graph()
    return timing


def _time_stage(trainer: Trainer, first_step: int, profiling_seconds: float) -> _StageTiming:
    """Time the steps from ``first_step`` on for ``profiling_seconds``. A value of 0 requests a quick measurement."""
    if not profiling_seconds:
        # One batch is repeated, because the loader would prefetch images whose features are not yet cached.
        repeated_batch = repeat(trainer.loader.build_batch(first_step))
        first_step_seconds = _time_steps(trainer, repeated_batch, min_steps=1)
        step_seconds = _time_steps(trainer, repeated_batch, min_steps=2, min_seconds=QUICK_PROFILING_SECONDS)
        return _StageTiming(max(first_step_seconds - step_seconds, 0), 0, step_seconds)
    with closing(trainer.loader.iter_batches(first_step)) as batches:
        first_step_seconds = _time_steps(trainer, batches, min_steps=1)
        warmup_step_seconds = _time_steps(trainer, batches, min_steps=WARMUP_STEP_COUNT)
        step_seconds = _time_steps(trainer, batches, min_steps=3, min_seconds=profiling_seconds)
    return _StageTiming(
        first_step_extra_seconds=max(first_step_seconds - step_seconds, 0),
        capture_extra_seconds=WARMUP_STEP_COUNT * max(warmup_step_seconds - step_seconds, 0),
        step_seconds=step_seconds,
    )


def _time_steps(trainer: Trainer, batches: Iterator[Batch], min_steps: int, min_seconds: float = 0) -> float:
    """Train for at least ``min_steps`` and ``min_seconds``, and return the mean time of a step."""
    start_time = time.monotonic()

    def should_stop() -> bool:
        is_done = time.monotonic() - start_time >= min_seconds or trainer.stop_condition.is_requested()
        return trainer.group.all_reduce_any(is_done)[0]

    step_count = 0
    while step_count < min_steps or not should_stop():
        trainer.train_step(next(batches))
        step_count += 1
    trainer.history.reduce_unlogged_loss()  # This synchronizes with the GPU.
    return (time.monotonic() - start_time) / step_count


def _measure_scoring_seconds_per_pixel(trainer: Trainer) -> float:
    """Return one worker's validation time per input pixel, after a warmup pass has cached any encoder features."""
    segmenter = trainer.segmenter.eval()
    val = trainer.loader.dataset.get_split("val")
    sample_count = max(MIN_SCORED_IMAGE_COUNT, get_chunk_size(trainer.device))
    samples = [val[index] for index in val.sample_indices(sample_count)]
    if trainer.device.type != "cuda" and _time_call(_score, segmenter, samples[:1]) >= SLOW_SCORING_SECONDS:
        samples = samples[:1]
    if len(samples) > 1:
        _score(segmenter, samples)
    resize_spec = segmenter.spec.resize_spec
    pixel_count = sum(math.prod(resize_spec.get_output_size(sample.mask.shape)) for sample in samples)
    return _time_call(_score, segmenter, samples) / pixel_count


def _score(segmenter: Segmenter, samples: Sequence[Sample]) -> None:
    readers = [lambda sample=sample: sample for sample in samples]
    for scored_sample in score_samples(segmenter, readers):
        scored_sample.confusion_matrix.tolist()  # This synchronizes with the GPU.


def _measure_checkpoint_seconds(job: Job, trainer: Trainer) -> float:
    state = trainer.segmenter.network.state_dict(prefix="model.")
    serialization_seconds = _time_call(checkpoint_format.serialize_checkpoint, job.spec, state)
    if trainer.device.type == "cuda":  # The files are hashed and written while the GPU continues to train.
        return serialization_seconds
    return CPU_CHECKPOINT_COST_FACTOR * serialization_seconds
