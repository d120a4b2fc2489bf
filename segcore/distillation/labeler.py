"""Pseudo-labels one chunk of images, and writes it as a shard. This runs in the local process or on a Ray worker."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from segcore.data.io.images import DecodedImage
from segcore.data.manifest import Split
from segcore.data.prepare.inputs import ImageInput, NamedAnnotation
from segcore.data.prepare.masks.encoding import MaskEncoding
from segcore.data.prepare.masks.painting import RasterizedLabels
from segcore.data.prepare.receipts import SplitRows
from segcore.data.prepare.shard_writer import ShardTask
from segcore.data.prepare.source import SamplePair
from segcore.distillation.image_filter import ImageFilter
from segcore.distillation.sources import Chunk, UnlabeledImage
from segcore.errors import ImageDecodeError
from segcore.inference.batching import batch_by_size
from segcore.inference.segmenter import MAX_PROBABILITY_COUNT, InferenceOptions, Segmenter
from segcore.inference.tiling import argmax_labels
from segcore.labels import IGNORE_INDEX
from segcore.runtime.threads import map_in_threads
from segcore.storage import StoragePath


class ChunkReceipt(BaseModel):
    """The result of one chunk. It is stored after the chunk's shard, so that labeling can resume.

    Attributes:
        split: The shard and its pixel counts, or None if every image was left out.
        excluded_counts: The number of images that ``ImageFilter`` has rejected, by reason.
        problems: One message for each image that is unreadable, or that does not match the teacher's input.
    """

    split: Split | None
    excluded_counts: dict[str, int]
    problems: list[str]


def get_receipt_name(chunk_index: int) -> str:
    return f"pseudo-{chunk_index:06}.json"


def compute_pseudo_labels(probabilities: Tensor, min_confidence: float) -> Tensor:
    """Map probabilities ``[C, H, W]`` to ``uint8`` labels, with ``IGNORE_INDEX`` for low-confidence pixels.

    The threshold of a class is at most its median confidence in the image. A fixed threshold would erase thin and rare
    classes, which a model predicts with less confidence.
    """
    labels = argmax_labels(probabilities)
    confidence = probabilities.amax(dim=0)
    thresholds = torch.zeros(len(probabilities), device=probabilities.device)
    for label in labels.unique().tolist():
        thresholds[label] = confidence[labels == label].median().clamp(max=min_confidence)
    return labels.masked_fill(confidence < thresholds[labels.long()], IGNORE_INDEX)


@dataclass(frozen=True)
class ChunkLabeler:
    """Labels chunks into the dataset in ``directory``.

    Attributes:
        directory: The directory of the student's dataset.
        image_filter: The filter for the labeled dataset's images.
        inference_options: The views over which the teacher's probabilities are averaged.
        min_confidence: The argument of ``compute_pseudo_labels``.
        resize: The size to which the labeled dataset's training images were resized when it was prepared.
    """

    directory: StoragePath
    image_filter: ImageFilter
    inference_options: InferenceOptions
    min_confidence: float
    resize: tuple[int, int] | None

    def __call__(self, teacher: Segmenter, indexed_chunk: tuple[int, Chunk]) -> int:
        """Write the chunk's shard and receipt, and return the number of its images."""
        chunk_index, chunk = indexed_chunk
        problems: list[str] = []
        excluded_counts: Counter[str] = Counter()
        images = list(chunk.load(teacher.spec.scaler.band_count, problems))
        accepted_images = []
        screening_tasks = (partial(self._screen_image, teacher, image, problems) for image in images)
        for result in map_in_threads(screening_tasks):
            if isinstance(result, str):
                excluded_counts[result] += 1
            elif result:
                accepted_images.append(result)

        pairs = []
        for batch in batch_by_size(accepted_images, lambda item: item.image.pixels.shape[:2], teacher.device):
            inputs = [teacher.spec.scaler(item.image.fill_nodata()) for item in batch]
            probabilities = teacher.predict_probabilities(inputs, self.inference_options)
            for item, image_probabilities in zip(batch, probabilities, strict=True):
                labels = compute_pseudo_labels(image_probabilities, self.min_confidence).cpu().numpy()
                pairs.append(SamplePair(_LoadedImage(item), _PredictedLabels(labels), "train"))

        encoding = MaskEncoding(classes=tuple(teacher.spec.classes))
        write_shard = ShardTask(pairs, encoding, self.resize, 0, self.directory, f"pseudo-{chunk_index:06}", None, {})
        parts = write_shard().parts
        split = _summarize_rows(parts[0], len(encoding.classes)) if parts else None
        receipt = ChunkReceipt(split=split, excluded_counts=excluded_counts, problems=sorted(problems))
        (self.directory / "receipts" / get_receipt_name(chunk_index)).write(receipt.model_dump_json().encode())
        return len(chunk)

    def _screen_image(
        self, teacher: Segmenter, item: UnlabeledImage, problems: list[str]
    ) -> UnlabeledImage | str | None:
        """Return the image in the teacher's band order, or its exclusion reason, or None after adding a problem."""
        spec = teacher.spec
        image = item.image
        try:
            height, width, _ = image.pixels.shape
            if len(spec.classes) * height * width > MAX_PROBABILITY_COUNT:
                raise ImageDecodeError(f"{height}×{width} is too large for {len(spec.classes)} classes")
            spec.adapt_image(image)  # This raises if the image is unlike the teacher's training images.
        except ImageDecodeError as error:
            problems.append(f"{item.name}: {error}")
            return None
        if spec.input_record.find_band_order(image.input_record):
            pixels = spec.input_record.adapt_pixels(image.pixels, image.input_record)
            item = UnlabeledImage(item.name, image._replace(pixels=pixels))
        if item.image.nodata_mask is not None and item.image.nodata_mask.all():
            return "no_data"
        return self.image_filter.find_exclusion_reason(item.image.fill_nodata()) or item


@dataclass(frozen=True)
class _LoadedImage(ImageInput):
    item: UnlabeledImage

    def __str__(self) -> str:
        return self.item.name

    def load(self, bands: int | None) -> tuple[DecodedImage, bytes]:
        return self.item.image, self.item.content


@dataclass(frozen=True)
class _PredictedLabels(NamedAnnotation):
    labels: np.ndarray

    def rasterize(self, size: tuple[int, int], labels: Mapping[str, int]) -> RasterizedLabels:
        return RasterizedLabels(self.labels, {})


def _summarize_rows(part: SplitRows, class_count: int) -> Split:
    assert part.shard
    counts = np.array([[row.pixel_counts.get(label, 0) for label in range(class_count)] for row in part.rows])
    return Split(
        shards=[part.shard],
        pixels=counts.sum(axis=0).tolist(),
        pixels_where_present=(counts.sum(axis=1) @ (counts > 0)).tolist(),
        ignored=sum(row.pixel_counts.get(IGNORE_INDEX, 0) for row in part.rows),
        sizes=Counter(f"{row.size[0]}x{row.size[1]}" for row in part.rows),
    )
