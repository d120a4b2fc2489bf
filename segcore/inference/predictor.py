"""Predicts image files and video frames on one device, overlapping reading, inference and writing."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import cast

import cv2
import numpy as np

from segcore.data.io.images import DecodedImage, decode_image, read_pixel_count
from segcore.errors import ImageDecodeError
from segcore.inference.batching import get_thread_count, predict_labels_in_batches
from segcore.inference.confidence import ConfidenceAccumulator
from segcore.inference.output_paths import PredictionItem, PredictOptions
from segcore.inference.prediction_writer import PendingImage, PredictionResult, PredictionWriter
from segcore.inference.segmenter import Segmenter
from segcore.inference.thresholding import LabelDecoder
from segcore.inference.tiff_predictor import TiffPredictor
from segcore.inference.video_segments import VideoSegment
from segcore.runs.checkpoint_format import hash_tensors
from segcore.runtime.threads import map_in_threads
from segcore.storage import StoragePath

CPU_THREAD_COUNT = 4  # Reading and writing each use this many threads.
MAX_PREFETCH_PIXELS = 16_000_000  # To bound memory, a larger image is decoded only just before inference.
INPUT_HASH_LENGTH = 16

WriteTask = Callable[[], PredictionResult]


def compute_prediction_key(segmenter: Segmenter, options: PredictOptions, precision: str) -> str:
    """Return a string that identifies everything that affects the outputs, except for the input image."""
    spec_json = segmenter.spec.model_dump_json(exclude={"config", "step", "format"})
    option_values = (
        options.inference_options.tile,
        options.inference_options.flip,
        [float(scale) for scale in options.inference_options.scales],
        options.threshold,
        options.label_ids,
    )
    key = f"{hash_tensors(segmenter.network.state_dict())} {spec_json} {option_values} {precision}"
    # A min_area that removes nothing is omitted, so that the outputs of earlier releases stay up to date.
    return f"{key} {options.min_area}" if options.min_area > 1 else key


def compute_input_hash(prediction_key: str, checksum: str) -> str:
    """Return the hash that marks an output as up to date for the input with ``checksum``."""
    return hashlib.sha256(f"{prediction_key} {checksum}".encode()).hexdigest()[:INPUT_HASH_LENGTH]


class Predictor:
    """Writes the outputs of each image, unless they already exist for the same ``prediction_key`` and input.

    An image moves through the pipeline as a ``PendingImage``. It becomes a ``PredictionResult`` as soon as it has
    been written, has failed or is found to be up to date, and later stages pass it through.

    Raises:
        UserError: ``options`` are invalid for the model of ``segmenter``.
    """

    def __init__(
        self, segmenter: Segmenter, output_directory: StoragePath, options: PredictOptions, prediction_key: str
    ) -> None:
        self.prediction_key = prediction_key
        self._segmenter = segmenter
        self._options = options
        self._label_decoder = LabelDecoder.from_spec(segmenter.spec, options.threshold, options.min_area)
        segmenter.check_inference_options(options.inference_options)
        self._writer = PredictionWriter(output_directory, segmenter.spec.classes, options)
        self._tiff_predictor = TiffPredictor(
            segmenter, options.inference_options, self._label_decoder, self._writer.source_values, options.probabilities
        )

    def __call__(self, items: Iterable[PredictionItem | VideoSegment]) -> Iterator[PredictionResult]:
        """Yield a result for each image and each frame. An image or a segment that fails does not stop the others."""
        thread_count = get_thread_count(self._segmenter.device, CPU_THREAD_COUNT)
        return map_in_threads(self._iter_write_tasks(self._iter_loaded_items(items, thread_count)), thread_count)

    def _iter_loaded_items(
        self, items: Iterable[PredictionItem | VideoSegment], thread_count: int
    ) -> Iterator[PendingImage | PredictionResult]:
        for item_type, group in groupby(items, key=type):
            if item_type is VideoSegment:
                for segment in cast(Iterator[VideoSegment], group):
                    yield from self._iter_loaded_frames(segment, thread_count)
            else:
                images = cast(Iterator[PredictionItem], group)
                yield from map_in_threads((partial(self._load_item, item) for item in images), thread_count)

    def _iter_loaded_frames(
        self, segment: VideoSegment, thread_count: int
    ) -> Iterator[PendingImage | PredictionResult]:
        """Decode the frames that are not up to date, in order. A decoding error is the segment's last result."""

        def check_frame(item: PredictionItem) -> PendingImage | PredictionResult:
            input_hash = compute_input_hash(self.prediction_key, f"{segment.checksum} {item.frame_index}")
            pending = PendingImage(item, input_hash)
            return self._writer.check_existing_outputs(pending) or pending

        checked_frames = map_in_threads(
            (partial(check_frame, item) for item in segment.iter_frame_items()), thread_count
        )
        requested_indices: deque[int] = deque()  # The decoder takes one index from this queue for each frame.
        frames = segment.video.read_frames(iter(requested_indices.popleft, None))
        try:
            for frame_index, loaded in zip(segment.frame_indices, checked_frames, strict=True):
                if isinstance(loaded, PendingImage):
                    requested_indices.append(frame_index)
                    loaded.frame = next(frames)
                    self._set_image(loaded, DecodedImage(loaded.frame.pixels))
                yield loaded
        except ImageDecodeError as error:
            yield PredictionResult(str(segment.item.source_path), error_message=str(error))

    def _load_item(self, item: PredictionItem) -> PendingImage | PredictionResult:
        """Read and hash the input, check its existing outputs, and decode it if it is small enough to prefetch."""
        try:
            if item.needs_tiff_output and self._options.format not in ("png", "geojson"):
                raise ImageDecodeError(
                    f"--format {self._options.format} does not support georeferenced, multi-page or oversized TIFFs"
                )
            pending = self._read_input(item)
            if result := self._writer.check_existing_outputs(pending):
                return result
            if item.needs_tiff_output or read_pixel_count(pending.content) > MAX_PREFETCH_PIXELS:
                return pending
        except ImageDecodeError as error:
            return self._writer.handle_failure(item, error)
        return self._decode_image(pending)

    def _read_input(self, item: PredictionItem) -> PendingImage:
        if item.needs_tiff_output:  # TiffPredictor reads such a file by windows.
            content = b""
            checksum = item.file.compute_checksum()
        else:
            content = item.file.read()
            checksum = hashlib.sha256(content).hexdigest()
        return PendingImage(item, compute_input_hash(self.prediction_key, checksum), content)

    def _decode_image(self, pending: PendingImage) -> PendingImage | PredictionResult:
        try:
            self._set_image(pending, decode_image(pending.content, self._segmenter.spec.scaler.band_count))
        except ImageDecodeError as error:
            return self._writer.handle_failure(pending.item, error)
        return pending

    def _set_image(self, pending: PendingImage, image: DecodedImage) -> None:
        pending.image = image._replace(pixels=self._segmenter.spec.adapt_image(image))

    def _create_observer(self, pending: PendingImage | PredictionResult) -> ConfidenceAccumulator:
        """Give a batched image an accumulator for probabilities at the network's resolution, and return it."""
        assert isinstance(pending, PendingImage)
        assert pending.image
        nodata_mask = pending.image.nodata_mask
        if nodata_mask is not None:
            height, width = self._segmenter.spec.resize_spec.get_output_size(nodata_mask.shape)
            resized = cv2.resize(nodata_mask.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
            pending.accumulator = ConfidenceAccumulator(resized.view(bool))
        return pending.accumulator

    def _write_prediction(
        self, pending: PendingImage, labels: np.ndarray, probabilities: np.ndarray | None = None
    ) -> PredictionResult:
        assert pending.image
        labels = self._label_decoder.postprocess(labels, pending.image.nodata_mask)
        return self._writer.write_prediction(pending, labels, probabilities)

    def _iter_write_tasks(self, loaded_items: Iterable[PendingImage | PredictionResult]) -> Iterator[WriteTask]:
        """Run the network in the calling thread, and yield a task that finishes each image in a worker thread."""
        batch_inputs = map(self._prepare_batch_input, loaded_items)
        options = self._options.inference_options
        for loaded, labels in predict_labels_in_batches(self._segmenter, batch_inputs, options, self._create_observer):
            if isinstance(loaded, PredictionResult):
                yield _make_completed_task(loaded)
            elif labels is None:
                yield self._predict_unbatched(loaded)
            else:
                yield partial(self._write_prediction, loaded, labels)

    def _prepare_batch_input(
        self, loaded: PendingImage | PredictionResult
    ) -> tuple[PendingImage | PredictionResult, np.ndarray | None]:
        """Return ``loaded`` with its pixels if it can be batched, which requires that only its argmax is needed."""
        if isinstance(loaded, PendingImage) and loaded.image is None and not loaded.item.needs_tiff_output:
            loaded = self._decode_image(loaded)
        needs_probabilities = self._options.probabilities or self._options.threshold is not None
        if isinstance(loaded, PredictionResult) or loaded.image is None or needs_probabilities:
            return loaded, None
        return loaded, loaded.image.pixels

    def _predict_unbatched(self, pending: PendingImage) -> WriteTask:
        try:
            if pending.image is None:
                prediction = self._tiff_predictor(pending.item.file, pending.accumulator)
                return partial(self._writer.write_files, pending, prediction.files, prediction.image, prediction.labels)
            probabilities = self._segmenter.predict_image_probabilities(
                pending.image.pixels, self._options.inference_options
            )
        except ImageDecodeError as error:
            return _make_completed_task(self._writer.handle_failure(pending.item, error))
        pending.accumulator.update(probabilities, pending.image.nodata_mask)
        labels = self._label_decoder(probabilities).cpu().numpy()
        stored_probabilities = probabilities.half().cpu().numpy() if self._options.probabilities else None
        return partial(self._write_prediction, pending, labels, stored_probabilities)


def _make_completed_task(result: PredictionResult) -> WriteTask:
    return lambda: result
