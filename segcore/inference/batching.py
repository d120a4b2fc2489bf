"""Groups consecutive images of the same size into batches."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, groupby

import numpy as np
import torch

from segcore.inference.segmenter import MAX_UNTILED_INFERENCE_PIXELS, InferenceOptions, Segmenter
from segcore.inference.tiling import ScoreObserver
from segcore.runtime.environment import count_available_cpus

# A CPU is fastest while a batch's activations fit in its cache. On a GPU, a batch is limited to the memory that the
# largest untiled image needs.
CPU_BATCH_PIXELS = 200_000
MAX_BATCH_SIZE = 64
MAX_GPU_THREAD_COUNT = 12


def get_thread_count(device: torch.device, cpu_thread_count: int) -> int:
    """Return the number of threads that decode or post-process images while the model runs on ``device``."""
    if device.type == "cpu":
        return cpu_thread_count
    return max(min(count_available_cpus(), MAX_GPU_THREAD_COUNT), cpu_thread_count)


def batch_by_size[T](
    items: Iterable[T], get_size: Callable[[T], tuple[int, ...] | None], device: torch.device
) -> Iterator[tuple[T, ...]]:
    """Yield batches of consecutive ``items`` of equal size. An item whose size is None forms a batch of one."""
    max_batch_pixels = CPU_BATCH_PIXELS if device.type == "cpu" else MAX_UNTILED_INFERENCE_PIXELS
    for size, group in groupby(items, key=get_size):
        batch_size = max(max_batch_pixels // math.prod(size), 1) if size else 1
        yield from batched(group, min(batch_size, MAX_BATCH_SIZE))


def predict_labels_in_batches[Key](
    segmenter: Segmenter,
    items: Iterable[tuple[Key, np.ndarray | None]],
    options: InferenceOptions,
    get_observer: Callable[[Key], ScoreObserver] | None = None,
) -> Iterator[tuple[Key, np.ndarray | None]]:
    """Yield ``(key, labels)`` for each ``(key, image)``, in order. If ``image`` is None, so is ``labels``.

    ``get_observer`` returns the function that receives the probabilities of a key's image.
    """

    def get_image_size(item: tuple[Key, np.ndarray | None]) -> tuple[int, ...] | None:
        _, image = item
        return None if image is None else image.shape[:2]

    for batch in batch_by_size(items, get_image_size, segmenter.device):
        keys = [key for key, _ in batch]
        images = [image for _, image in batch if image is not None]
        if images:
            observers = [get_observer(key) for key in keys] if get_observer else []
            labels = segmenter.predict_labels(images, options, observers).cpu().numpy()
            yield from zip(keys, labels, strict=True)
        else:
            yield from batch
