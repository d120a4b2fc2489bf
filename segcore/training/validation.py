"""Scores the network during a run. Each worker scores one shard of the split."""

from collections.abc import Iterator
from contextlib import closing
from itertools import batched, chain, islice

import torch
from torch import Tensor

from segcore.config.schema import Config
from segcore.evaluation.scoring import get_chunk_size, score_samples
from segcore.inference.segmenter import Segmenter
from segcore.runtime.device import create_autocast
from segcore.training.batchnorm_recalibration import has_batchnorm_after_dropout, recalibrate_batchnorm
from segcore.training.dataloader import BatchLoader
from segcore.training.distributed import ProcessGroup
from segcore.training.interruption import StopCondition

ConfusionMatrix = list[list[int]]


class Validator:
    """Computes confusion matrices. Every worker must call its methods, which return None if a stop interrupts them."""

    def __init__(
        self,
        config: Config,
        segmenter: Segmenter,
        loader: BatchLoader,
        group: ProcessGroup,
        stop_condition: StopCondition,
    ) -> None:
        self._config = config
        self._segmenter = segmenter
        self._loader = loader
        self._group = group
        self._stop_condition = stop_condition

    def validate(self, step: int) -> ConfusionMatrix | None:
        """Score the val split, after recalibrating BatchNorm if the network needs it."""
        should_recalibrate = (
            step > 0 and self._config.settle_statistics and has_batchnorm_after_dropout(self._segmenter.network)
        )
        if should_recalibrate and not self._recalibrate_batchnorm(step):
            return None
        return self.score_split("val")

    def score_split(self, split: str) -> ConfusionMatrix | None:
        """Return the confusion matrix of all of ``split``. If any worker is interrupted, all return None."""
        confusion_matrix = self.score_local_shard(split)
        (is_interrupted,) = self._group.all_reduce_any(confusion_matrix is None)
        if is_interrupted or confusion_matrix is None:
            return None
        return self._group.all_reduce_sum(confusion_matrix).tolist()

    def score_local_shard(self, split: str) -> Tensor | None:
        """Return the confusion matrix of this worker's shard of ``split``, without synchronizing with the GPU."""
        segmenter = self._segmenter
        samples = self._loader.dataset.get_split(split)
        # Without SyncBatchNorm, each worker has different running statistics.
        self._group.broadcast_from_rank_zero(segmenter.network.buffers())
        segmenter.eval()
        torch.backends.cudnn.benchmark = False  # Images may differ in size, and cuDNN would benchmark each size.

        class_count = len(segmenter.spec.classes)
        confusion_matrix = torch.zeros(class_count, class_count, dtype=torch.int64, device=segmenter.device)
        chunks = list(batched(samples.get_readers(), get_chunk_size(segmenter.device)))
        local_readers = chain.from_iterable(chunks[self._group.rank :: self._group.world_size])
        with self._stop_condition.capture_read_error():
            for scored_sample in score_samples(segmenter, local_readers):
                if self._stop_condition.is_requested():
                    return None
                confusion_matrix += scored_sample.confusion_matrix
            return confusion_matrix
        return None  # A read error was captured.

    def _recalibrate_batchnorm(self, step: int) -> bool:
        """Recompute BatchNorm's statistics on the batches before ``step``. Return False if a stop interrupts that."""

        def should_stop() -> bool:
            return self._group.all_reduce_any(self._stop_condition.is_requested())[0]

        with create_autocast(self._segmenter.device, self._segmenter.precision):
            return recalibrate_batchnorm(self._segmenter.network, self._iter_recalibration_inputs(step), should_stop)

    def _iter_recalibration_inputs(self, step: int) -> Iterator[Tensor]:
        batch_count = min(self._config.settle_batches, step)
        with (
            self._stop_condition.capture_read_error(),
            closing(self._loader.iter_batches(step - batch_count)) as batches,
        ):
            for batch in islice(batches, batch_count):
                for images in batch.images.tensor_split(self._config.accumulate):
                    yield self._segmenter.normalize(images)
            return
        # A read error was captured. The other workers are blocked in `should_stop`, which is called before each input
        # is used, so this placeholder makes this worker join that collective and stop them.
        yield torch.empty(0)
