"""The steps of ``predict`` that cover a whole video: they run before and after its frames are predicted."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, takewhile

import numpy as np

from segcore.inference import overlay_video
from segcore.inference.output_paths import PredictOptions
from segcore.inference.prediction_writer import PredictionResult, PredictionWriter
from segcore.inference.predictor import compute_input_hash
from segcore.inference.result_types import VideoResult
from segcore.inference.video_segments import VideoSegment
from segcore.labels import ClassInfo
from segcore.render.terminal import show_progress
from segcore.runtime.threads import map_in_threads
from segcore.storage import StoragePath, output_signature

MASK_READER_THREAD_COUNT = 4


class VideoJob:
    """Collects the results of one video's frames, in any order, and then writes its overlay.

    The overlay is rendered from the stored masks, so it needs no model and is the same after a resume or on Ray.
    """

    def __init__(self, segment: VideoSegment, output_directory: StoragePath, options: PredictOptions) -> None:
        self.segment = segment
        self.mask_directory = output_directory / segment.item.stem
        self._output_directory = output_directory
        self._options = options
        self._overlay_path = output_directory / segment.item.auxiliary_names["overlay"]
        self._should_write_overlay = "overlay" in segment.item.get_output_names(options)
        self._up_to_date_count = 0
        self._predicted_labels: set[int] = set()

    def check_overlay_conflict(self) -> None:
        """Raise ``UserError`` if the overlay would replace a file that segcore did not write."""
        path = self._overlay_path
        if self._should_write_overlay and path.is_file() and overlay_video.read_video_input_hash(path) is None:
            raise output_signature.make_overwrite_error(path)

    def add_frame_result(self, result: PredictionResult) -> None:
        self._up_to_date_count += result.is_up_to_date
        self._predicted_labels.update(np.flatnonzero(result.areas).tolist())

    def finish(self, classes: Sequence[ClassInfo], prediction_key: str) -> VideoResult:
        """Update the overlay and delete stale outputs, once every frame has been written."""
        writer = PredictionWriter(self._output_directory, classes, self._options)
        self._delete_extra_frames(writer)
        input_hash = compute_input_hash(prediction_key, self.segment.checksum)
        path = self._overlay_path
        existing_hash = overlay_video.read_video_input_hash(path) if path.is_file() else None
        if self._should_write_overlay and existing_hash != input_hash:
            if not self._options.overwrite:
                self.check_overlay_conflict()
            legend_classes = [classes[label] for label in sorted(self._predicted_labels)]
            video = self.segment.video
            frames = overlay_video.iter_overlay_frames(video, self._iter_label_maps(writer), classes, legend_classes)
            overlay_video.write_video(path, frames, video, input_hash)
        elif not self._should_write_overlay and existing_hash is not None:
            path.delete()
        return {
            "frames": self.segment.video.frame_count,
            "kept": self._up_to_date_count,
            "overlay": str(path) if self._should_write_overlay else None,
        }

    def _iter_label_maps(self, writer: PredictionWriter) -> Iterator[np.ndarray]:
        tasks = (partial(writer.read_labels, item) for item in self.segment.iter_frame_items())
        with show_progress(f"Encoding {self._overlay_path.name}", self.segment.video.frame_count) as update_progress:
            for completed_count, labels in enumerate(map_in_threads(tasks, MASK_READER_THREAD_COUNT), 1):
                yield labels
                update_progress(completed_count)

    def _delete_extra_frames(self, writer: PredictionWriter) -> None:
        """Delete the outputs past the last frame, which remain if a longer video had the same name."""
        items = map(self.segment.item.get_frame_item, count(self.segment.video.frame_count))
        for item in reversed(list(takewhile(writer.has_mask, items))):
            writer.delete_outputs(item)
