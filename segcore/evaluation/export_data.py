"""The labeled data of an export: val images that score the ONNX file, and training images that calibrate int8."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from segcore.data.shards import Sample
from segcore.data.subsampling import sample_evenly
from segcore.errors import UserError
from segcore.evaluation.sample_selection import SampleSelection, make_sample_readers, select_samples
from segcore.evaluation.scoring import compute_confusion_matrix
from segcore.inference.onnx_session import OnnxSession
from segcore.inference.segmenter import DEFAULT_TILE_SIZE, needs_tiles
from segcore.inference.tiling import stitch_tile_labels
from segcore.inference.trained_model import TrainedModel
from segcore.metrics import compute_metrics
from segcore.runs import provenance
from segcore.storage import StoragePathLike

CALIBRATION_IMAGE_COUNT = 16


class ExportData:
    """Scores ONNX models on the images that ``segcore.evaluate`` would select for ``model``, ``data`` and ``classes``.

    Attributes:
        image_count: The number of images that are scored.
        notes: The caveats that a reader needs in order to interpret the scores.

    Raises:
        UserError: The data cannot be found, or does not match the model.
    """

    def __init__(self, model: TrainedModel, data: StoragePathLike | None, classes: str | None) -> None:
        self._model = model
        self._dataset, selection, has_data_changed = select_samples(model, data, classes, split=None)
        self._readers = make_sample_readers(model, self._dataset, selection)
        self.image_count = len(selection)
        if not self.image_count:
            raise UserError(f"The {selection.name} split of {self._dataset.path} has no images.")
        self.notes = selection.find_faults(self._dataset)
        if leakage_warning := provenance.format_leakage_warning(selection.train_overlap_count, self.image_count):
            self.notes.append(leakage_warning)
        if has_data_changed:
            self.notes.append(
                "The data has changed since this run was trained on it. The mIoU is for the current data."
            )

    def read_latency_image(self) -> np.ndarray:
        """Return the first scored image, unscaled."""
        return self._read_untiled_image(self._readers[0])

    def read_calibration_images(self) -> list[np.ndarray]:
        """Return up to ``CALIBRATION_IMAGE_COUNT`` evenly spaced images of the train split, unscaled."""
        train_image_count = self._dataset.manifest.get_split("train").images
        indices = np.array(sample_evenly(range(train_image_count), CALIBRATION_IMAGE_COUNT))
        selection = SampleSelection("train", {"train": indices}, train_overlap_count=None, is_training_data=True)
        return [self._read_untiled_image(read) for read in make_sample_readers(self._model, self._dataset, selection)]

    def compute_miou(self, session: OnnxSession) -> float | None:
        """Return the mIoU of the labels that ``session`` predicts, or None if no pixel is labeled."""
        class_count = len(self._model.classes)
        matrix = torch.zeros(class_count, class_count, dtype=torch.int64)
        for read_sample in self._readers:
            sample = read_sample()
            labels = self._predict_labels(session, self._unscale_image(sample.image))
            matrix += compute_confusion_matrix(labels, torch.tensor(sample.mask), class_count)
        miou: float | None = compute_metrics(self._model.classes, matrix.tolist())["miou"]
        return miou

    def _predict_labels(self, session: OnnxSession, image: np.ndarray) -> Tensor:
        tile_size = self._select_tile_size(image)
        if not tile_size:
            return torch.from_numpy(session.compute_output("labels", image[None])[0])
        height, width = image.shape[:2]
        return stitch_tile_labels(partial(_score_tile, session, image), height, width, tile_size, torch.device("cpu"))

    def _select_tile_size(self, image: np.ndarray) -> int | None:
        """Return the tile size in image pixels if ``predict`` would tile ``image``, and otherwise None."""
        resize_spec = self._model.spec.resize_spec
        if resize_spec.resize or not needs_tiles(resize_spec.get_output_size(image.shape)):
            return None
        return DEFAULT_TILE_SIZE * resize_spec.shrink

    def _read_untiled_image(self, read_sample: Callable[[], Sample]) -> np.ndarray:
        """Return a sample's unscaled image, or its central tile if the image needs tiles."""
        image = read_sample().image
        if tile_size := self._select_tile_size(image):
            top, left = (max(side - tile_size, 0) // 2 for side in image.shape[:2])
            image = image[top : top + tile_size, left : left + tile_size].copy()
        return self._unscale_image(image)

    def _unscale_image(self, image: np.ndarray) -> np.ndarray:
        """Invert ``rescale_bands``: the dataset returns scaled images, but the ONNX graph scales its input itself."""
        bands = self._model.spec.bands
        if not bands:
            return image
        low, high = bands.bounds
        return np.asarray(low + image * ((high - low) / 255), np.float32)


def _score_tile(session: OnnxSession, image: np.ndarray, rows: slice, columns: slice) -> Tensor:
    return torch.from_numpy(session.compute_output("logits", image[None, rows, columns])[0]).softmax(dim=0)
