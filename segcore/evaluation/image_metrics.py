"""Computes the scores of each evaluated image, and accumulates the confusion matrix over all of them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from segcore.data.shards import Sample
from segcore.evaluation.boundary_metrics import compute_hausdorff_95, count_boundary_overlap
from segcore.evaluation.dispute import compute_dispute_score
from segcore.evaluation.object_matching import ObjectCounts, count_objects
from segcore.evaluation.scoring import ScoredSample, compute_confusion_matrix, score_samples
from segcore.inference.batching import get_thread_count
from segcore.inference.segmenter import InferenceOptions, Segmenter
from segcore.inference.thresholding import LabelDecoder
from segcore.metrics import compute_iou, count_overlaps
from segcore.render import visualization
from segcore.render.terminal import show_progress
from segcore.runtime.threads import map_in_threads

THUMBNAIL_SIDE = 420
DETAIL_SIDE = 200
CPU_THREAD_COUNT = 2


class Thumbnails(NamedTuple):
    """An RGB image and its two label maps, downscaled to at most ``THUMBNAIL_SIDE`` pixels per side."""

    image: np.ndarray
    ground_truth: np.ndarray
    prediction: np.ndarray
    crop_caption: str = ""  # This gives the position, if the thumbnails show only a part of the image.


@dataclass
class ImageScores:
    """The pixel counts and scores of one image. The last three fields are set only in a detailed evaluation."""

    name: str
    overlaps: np.ndarray  # This holds each class's intersection and union, shape [2, C].
    true_areas: np.ndarray
    predicted_areas: np.ndarray
    object_counts: ObjectCounts = field(init=False)
    dispute: float = 0
    boundary_overlaps: np.ndarray | None = None
    hd95: np.ndarray | None = None

    @property
    def pixel_accuracy(self) -> float | None:
        labeled_pixel_count = self.true_areas.sum()
        return float(self.overlaps[0].sum() / labeled_pixel_count) if labeled_pixel_count else None

    def compute_primary_iou(self, positive_class: int | None) -> float:
        """Return the IoU of ``positive_class``, or the mIoU if it is None. An undefined score is NaN."""
        miou, *class_ious = compute_iou(self.overlaps)
        return miou if positive_class is None else class_ious[positive_class]


ThumbnailFactory = Callable[[], Thumbnails]
ScoringTask = Callable[[], tuple[ImageScores, ThumbnailFactory]]


class MetricAccumulator:
    """Scores the samples of ``readers``. Its attributes are complete once ``iter_image_scores`` is exhausted.

    Objects are counted for the classes ``object_class_indices``. By default, the labels are the argmax.

    Attributes:
        confusion_matrix: The sum of the images' confusion matrices, with an extra column for the pixels to which
            ``decoder`` assigns no class.
        size_counts: The number of images of each size, keyed by ``"<height>x<width>"``.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        readers: Sequence[Callable[[], Sample]],
        options: InferenceOptions,
        object_class_indices: Sequence[int],
        decoder: LabelDecoder | None = None,
    ) -> None:
        self._object_class_indices = object_class_indices
        self._decoder = decoder or LabelDecoder.from_spec(segmenter.spec)
        self._segmenter = segmenter
        self._readers = readers
        self._options = options
        class_count = len(segmenter.spec.classes)
        self.confusion_matrix = np.zeros((class_count, class_count + 1), np.int64)
        self.size_counts: Counter[str] = Counter()

    def iter_image_scores(self, detailed: bool) -> Iterator[tuple[ImageScores, ThumbnailFactory]]:
        """Yield the scores of each image in order. ``detailed`` adds the dispute score and the boundary metrics."""
        scored_samples = score_samples(
            self._segmenter,
            self._readers,
            self._options,
            keep_probabilities=detailed,
            require_probabilities=self._decoder.threshold is not None,
        )
        tasks = (self._create_scoring_task(scored, detailed) for scored in scored_samples)
        thread_count = get_thread_count(self._segmenter.device, CPU_THREAD_COUNT)
        with show_progress("Evaluating", len(self._readers)) as update_progress:
            for completed_count, result in enumerate(map_in_threads(tasks, thread_count), 1):
                yield result
                update_progress(completed_count)

    def _create_scoring_task(self, scored: ScoredSample, detailed: bool) -> ScoringTask:
        """Accumulate ``scored`` in the calling thread, and return the remaining work as a task for a worker thread."""
        sample = scored.sample
        argmax_matrix = scored.confusion_matrix.cpu().numpy()
        labels, matrix = self._decode_labels(scored, argmax_matrix)
        height, width = labels.shape
        self.confusion_matrix += matrix
        self.size_counts[f"{height}x{width}"] += 1
        scores = ImageScores(sample.name, count_overlaps(matrix), matrix.sum(axis=1), matrix.sum(axis=0)[:-1])
        unions = count_overlaps(argmax_matrix)[1]

        # On a CPU, the dispute score is computed here, because PyTorch would start a second thread pool in a worker
        # thread. On a GPU, the task computes it, and frees the probabilities by popping the sample.
        deferred_samples = []
        if detailed and scored.labels.is_cpu:
            scores.dispute = compute_dispute_score(scored, unions, labels)
        elif detailed:
            deferred_samples.append(scored)

        def finish_scores() -> tuple[ImageScores, ThumbnailFactory]:
            scores.object_counts = count_objects(sample.mask, labels, self._object_class_indices)
            if deferred_samples:
                scores.dispute = compute_dispute_score(deferred_samples.pop(), unions, labels)
            if detailed:
                scores.boundary_overlaps = count_boundary_overlap(sample.mask, labels, len(matrix))
                scores.hd95 = compute_hausdorff_95(sample.mask, labels, len(matrix))
            return scores, partial(_create_thumbnails, sample, labels)

        return finish_scores

    def _decode_labels(self, scored: ScoredSample, argmax_matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels that ``predict`` would write, and their confusion matrix ``[C, C + 1]``."""
        decoder = self._decoder
        if decoder.threshold is None and not decoder.min_area:
            return scored.labels.cpu().numpy(), np.pad(argmax_matrix, ((0, 0), (0, 1)))
        if decoder.threshold is None:
            pixel_labels = scored.labels.clone()
        else:
            assert scored.probabilities is not None
            pixel_labels = decoder(scored.probabilities)
        labels = decoder.postprocess(pixel_labels.cpu().numpy())
        class_count = len(argmax_matrix)
        columns = torch.from_numpy(labels).clamp(max=class_count)
        matrix = compute_confusion_matrix(columns, torch.tensor(scored.sample.mask), class_count + 1)
        return labels, matrix[:class_count].numpy()


def _create_thumbnails(sample: Sample, labels: np.ndarray) -> Thumbnails:
    is_downscaled = max(labels.shape) > THUMBNAIL_SIDE
    if is_downscaled and (window := visualization.find_detail_window(sample.mask, labels, DETAIL_SIDE)):
        rows, columns = window
        image = visualization.convert_to_rgb8(sample.image[window].copy())
        caption = f" (detail from x={columns.start}, y={rows.start})"
        return Thumbnails(image, sample.mask[window].copy(), labels[window].copy(), caption)
    resize = partial(visualization.resize_to_fit, side=THUMBNAIL_SIDE, allow_upscale=False)
    return Thumbnails(resize(visualization.convert_to_rgb8(sample.image)), resize(sample.mask), resize(labels))
