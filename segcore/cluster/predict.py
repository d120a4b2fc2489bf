"""Distributed prediction on Ray Data.

Each worker holds a copy of the model, and reads and writes the files directly, so only paths and results pass through
Ray. Writing an output is idempotent, so Ray can safely repeat the tasks of a lost worker.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched, chain

from segcore.cluster.autoscaling import request_placements
from segcore.cluster.model_pool import map_on_actors
from segcore.config.schema import Config
from segcore.inference.output_paths import PredictionItem, PredictOptions
from segcore.inference.predictor import PredictionResult, Predictor
from segcore.inference.segmenter import Segmenter
from segcore.inference.video_segments import VideoSegment
from segcore.storage import StoragePath

logger = logging.getLogger(__name__)

MAX_IMAGES_PER_TASK = 256
MIN_TASKS_PER_WORKER = 16  # With many small tasks, the workers finish at about the same time.

Chunk = Sequence[PredictionItem | VideoSegment]


@contextmanager
def predict_on_ray(
    segmenter: Segmenter,
    output_directory: StoragePath,
    options: PredictOptions,
    prediction_key: str,
    items: Sequence[PredictionItem | VideoSegment],
    worker_config: Config,
    worker_count: int,
) -> Iterator[Iterator[PredictionResult]]:
    """Yield an iterator that predicts ``items`` on Ray. The first four arguments are those of ``Predictor``.

    Args:
        worker_config: The ``device``, ``cpus``, ``gpus``, ``precision`` and ``max_failures`` of each worker.
        worker_count: The number of workers. It is reduced to the capacity of the cluster.

    Raises:
        Failure: A worker failed more than ``max_failures`` times.
    """
    with request_placements([worker_config] * worker_count) as placements:
        placement = placements[0]
        actor_count = max(min(worker_count, placement.slots), 1)
        logger.info(f"On Ray: {actor_count} × {placement}")
        chunks = _split_into_chunks(items, actor_count)
        predict_chunk = partial(_predict_chunk, output_directory, options, prediction_key)
        results = map_on_actors(segmenter, predict_chunk, chunks, worker_config, placement, (actor_count, actor_count))
        yield chain.from_iterable(results)


def _predict_chunk(
    output_directory: StoragePath, options: PredictOptions, prediction_key: str, segmenter: Segmenter, chunk: Chunk
) -> list[PredictionResult]:
    return list(Predictor(segmenter, output_directory, options, prediction_key)(chunk))


def _split_into_chunks(items: Sequence[PredictionItem | VideoSegment], actor_count: int) -> list[Chunk]:
    """Return the items of each task: several images, or one segment of a video."""
    task_count = actor_count * MIN_TASKS_PER_WORKER
    images = [item for item in items if isinstance(item, PredictionItem)]
    chunk_size = min(max(math.ceil(len(images) / task_count), 1), MAX_IMAGES_PER_TASK)
    chunks: list[Chunk] = list(batched(images, chunk_size))
    for item in items:
        if isinstance(item, VideoSegment):
            # Without seeking, each task decodes the video from its start.
            segments = item.split(actor_count if item.video.keyframe_timestamps is None else task_count)
            chunks += [[segment] for segment in segments]
    return chunks
