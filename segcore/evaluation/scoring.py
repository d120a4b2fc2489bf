"""The loop that predicts labeled samples and counts their confusion matrices, shared by validation and evaluation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from segcore.data.shards import Sample
from segcore.errors import ImageDecodeError, UserError
from segcore.inference.batching import batch_by_size
from segcore.inference.segmenter import DEFAULT_INFERENCE_OPTIONS, InferenceOptions, Segmenter
from segcore.inference.tiling import argmax_labels
from segcore.runtime.histogram import sum_by_bin
from segcore.runtime.threads import map_in_threads

MAX_RETAINED_PROBABILITY_COUNT = 100_000_000  # This limits C × H × W for one sample.
GPU_CHUNK_SIZE = 12
MIN_READER_THREAD_COUNT = 2
COUNTING_CHUNK_PIXELS = 1 << 22  # Counting converts each pixel to int64, so it is done in chunks to bound memory.


class ScoredSample(NamedTuple):
    """A sample with its prediction. The tensors are on the model's device."""

    sample: Sample
    labels: Tensor
    confusion_matrix: Tensor
    probabilities: Tensor | None = None


def compute_confusion_matrix(prediction: Tensor, ground_truth: Tensor, class_count: int) -> Tensor:
    """Return the pixel counts ``[C, C]`` by true class (rows) and predicted class (columns), without ignored pixels.

    Ignored pixels are counted in an extra row that is then dropped. Boolean indexing and ``torch.bincount`` would
    both synchronize with the GPU.
    """
    bin_count = (class_count + 1) * class_count
    counts = torch.zeros(1, bin_count, dtype=torch.int64, device=ground_truth.device)
    predicted_chunks = prediction.flatten().split(COUNTING_CHUNK_PIXELS)
    true_chunks = ground_truth.flatten().split(COUNTING_CHUNK_PIXELS)
    for predicted_labels, true_labels in zip(predicted_chunks, true_chunks, strict=True):
        rows = true_labels.long().clamp_(max=class_count)
        bins = rows.mul_(class_count).add_(predicted_labels)[None]
        counts += sum_by_bin(counts.new_ones(1).expand_as(bins), bins, bin_count)
    return counts.view(-1, class_count)[:-1]


def get_chunk_size(device: torch.device) -> int:
    """Return the number of consecutive samples that may share a batch.

    With mixed precision, the batch size can change a few labels. Batches never cross a chunk boundary, and workers
    process whole chunks, so the scores do not depend on the number of workers.
    """
    return 1 if device.type == "cpu" else GPU_CHUNK_SIZE


def score_samples(
    segmenter: Segmenter,
    readers: Iterable[Callable[[], Sample]],
    options: InferenceOptions = DEFAULT_INFERENCE_OPTIONS,
    keep_probabilities: bool = False,
    require_probabilities: bool = False,
) -> Iterator[ScoredSample]:
    """Read, predict and score samples, and yield them in order.

    Args:
        segmenter: The model, in eval mode.
        readers: Functions that each return one sample. They are called in background threads.
        options: The tile size and test-time augmentation.
        keep_probabilities: Whether to include the probabilities of samples within ``MAX_RETAINED_PROBABILITY_COUNT``.
        require_probabilities: Whether to include the probabilities of larger samples too.

    Raises:
        UserError: The required probabilities of a sample exceed the segmenter's limit.
    """
    chunk_size = get_chunk_size(segmenter.device)
    samples = map_in_threads(readers, max(chunk_size, MIN_READER_THREAD_COUNT))
    for chunk in batched(samples, chunk_size):
        for batch in batch_by_size(chunk, lambda sample: sample.mask.shape, segmenter.device):
            is_within_limit = len(segmenter.spec.classes) * batch[0].mask.size <= MAX_RETAINED_PROBABILITY_COUNT
            needs_probabilities = require_probabilities or (keep_probabilities and is_within_limit)
            yield from _score_batch(segmenter, batch, options, needs_probabilities)


def _score_batch(
    segmenter: Segmenter, samples: Sequence[Sample], options: InferenceOptions, keep_probabilities: bool
) -> Iterator[ScoredSample]:
    class_count = len(segmenter.spec.classes)
    images = [sample.image for sample in samples]
    if keep_probabilities:
        try:
            probabilities = segmenter.predict_probabilities(images, options)
        except ImageDecodeError as error:
            raise UserError(f"Cannot apply a threshold to {samples[0].name}: {error}.") from error
        labels = argmax_labels(probabilities)
    else:
        probabilities = None
        labels = segmenter.predict_labels(images, options)
    masks = torch.from_numpy(np.stack([sample.mask for sample in samples])).to(segmenter.device, non_blocking=True)
    for index, sample in enumerate(samples):
        matrix = compute_confusion_matrix(labels[index], masks[index], class_count)
        yield ScoredSample(sample, labels[index], matrix, None if probabilities is None else probabilities[index])
