"""The steps of one ``predict`` call that are the same whether the images are predicted locally or on Ray."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from segcore.errors import ImageDecodeError
from segcore.inference.area_table import AreaTable, check_area_table_overwrite
from segcore.inference.coco_export import write_coco
from segcore.inference.output_paths import (
    PredictionItem,
    PredictOptions,
    check_inputs_not_overwritten,
    check_output_conflicts,
    plan_outputs,
)
from segcore.inference.prediction_writer import PredictionResult
from segcore.inference.predictor import Predictor, compute_prediction_key
from segcore.inference.result_types import PredictResult, VideoResult
from segcore.inference.segmenter import Segmenter
from segcore.inference.video_job import VideoJob
from segcore.inference.video_segments import VideoSegment
from segcore.labels import ClassInfo
from segcore.render.terminal import show_progress
from segcore.storage import StoragePath, StoragePathLike, output_signature, parse_storage_path, remove_temporary_files
from segcore.storage.csv_encoding import encode_csv

logger = logging.getLogger(__name__)

FAILURES_FILENAME = "failed.csv"
COCO_FILENAME = "annotations.json"
STALE_FILE_SECONDS = 60
# On Ray, only this many images are checked for conflicts in advance. The workers check each image again.
PRECHECKED_ITEM_COUNT = 500
MAX_LOGGED_FAILURES = 100


class PredictionJob:
    """Lists the inputs and checks their output paths on construction, before any model is loaded.

    Attributes:
        items: The images to predict, followed by one segment for each readable video.

    Raises:
        UserError: An input has no images or videos, or an output would overwrite a file that must be preserved.
    """

    def __init__(
        self,
        inputs: StoragePathLike | Sequence[StoragePathLike],
        output_directory: StoragePathLike,
        options: PredictOptions,
        is_distributed: bool,
    ) -> None:
        if isinstance(inputs, str | os.PathLike | StoragePath):
            inputs = [inputs]
        self.output_directory = parse_storage_path(output_directory)
        self._options = options
        self._failures: dict[str, str] = {}
        input_items = plan_outputs([parse_storage_path(path) for path in inputs], self.output_directory, options)
        self._image_items = [item for item in input_items if not item.is_whole_video]
        self._video_jobs = self._open_videos([item for item in input_items if item.is_whole_video])
        self.items: list[PredictionItem | VideoSegment] = [*self._image_items]
        self.items += [job.segment for job in self._video_jobs.values()]
        if self._video_jobs:
            check_inputs_not_overwritten(input_items, self._iter_frame_items(), self.output_directory, options)
        if not options.overwrite:
            self._check_conflicts(is_distributed)

    def create_predictor(self, segmenter: Segmenter, precision: str) -> Predictor:
        """Delete the temporary files of interrupted calls, and return a predictor for this job's options."""
        remove_temporary_files(self.output_directory, min_age_seconds=STALE_FILE_SECONDS)
        prediction_key = compute_prediction_key(segmenter, self._options, precision)
        return Predictor(segmenter, self.output_directory, self._options, prediction_key)

    def collect_results(
        self, results: Iterable[PredictionResult], classes: Sequence[ClassInfo], prediction_key: str
    ) -> PredictResult:
        """Consume ``results``, write the files that cover all images, and return the result of ``segcore.predict``."""
        class_names = [class_info.name for class_info in classes]
        area_table = AreaTable(self.output_directory, class_names, has_videos=bool(self._video_jobs))
        mask_paths = {}
        coco_images = []
        up_to_date_count = 0
        frame_count = sum(job.segment.video.frame_count for job in self._video_jobs.values())
        with show_progress("Predicting", len(self._image_items) + frame_count) as update_progress:
            for completed_count, result in enumerate(results, 1):
                update_progress(completed_count)
                if result.error_message:
                    self._add_failure(result.image_path, result.error_message)
                    continue
                seconds = None
                if result.frame_index is None:
                    mask_paths[result.image_path] = result.mask_path
                    up_to_date_count += result.is_up_to_date
                else:
                    video_job = self._video_jobs[result.image_path]
                    video_job.add_frame_result(result)
                    seconds = video_job.segment.video.get_seconds(result.frame_index)
                area_table.add_row(result, seconds)
                if result.coco:
                    coco_images.append(result.coco)

        area_table.write()
        if self._options.format == "coco":
            write_coco(self.output_directory / COCO_FILENAME, coco_images, class_names)
        videos = self._finish_videos(classes, prediction_key)
        for path, video in videos.items():
            mask_paths[path] = str(self._video_jobs[path].mask_directory)
            up_to_date_count += video["kept"] == video["frames"]
        self._write_failures(self._failures)
        sorted_paths = dict(sorted(mask_paths.items()))
        return {"masks": sorted_paths, "failed": self._failures, "kept": up_to_date_count, "videos": videos}

    def _open_videos(self, items: Sequence[PredictionItem]) -> dict[str, VideoJob]:
        video_jobs = {}
        with show_progress("Indexing videos", len(items), enabled=bool(items)) as update_progress:
            for completed_count, item in enumerate(items, 1):
                path = str(item.source_path)
                try:
                    video_jobs[path] = VideoJob(VideoSegment.from_item(item), self.output_directory, self._options)
                except ImageDecodeError as error:
                    self._add_failure(path, str(error))
                update_progress(completed_count)
        return video_jobs

    def _finish_videos(self, classes: Sequence[ClassInfo], prediction_key: str) -> dict[str, VideoResult]:
        videos = {}
        for path, video_job in self._video_jobs.items():
            if path not in self._failures:
                try:
                    videos[path] = video_job.finish(classes, prediction_key)
                except ImageDecodeError as error:
                    self._add_failure(path, str(error))
        return videos

    def _iter_frame_items(self) -> Iterator[PredictionItem]:
        for video_job in self._video_jobs.values():
            yield from video_job.segment.iter_frame_items()

    def _add_failure(self, path: str, message: str) -> None:
        """Record the first error of the input ``path``. Several frames of one video can fail."""
        if path not in self._failures:
            self._failures[path] = message
            if len(self._failures) <= MAX_LOGGED_FAILURES:
                logger.warning(f"Skipped {path}: {message}")

    def _check_conflicts(self, is_distributed: bool) -> None:
        directory = self.output_directory
        items = chain(self._image_items, self._iter_frame_items())
        check_output_conflicts(
            directory, islice(items, PRECHECKED_ITEM_COUNT if is_distributed else None), self._options
        )
        for video_job in self._video_jobs.values():
            video_job.check_overlay_conflict()
        check_area_table_overwrite(directory)
        output_signature.check_csv_overwrite(directory / FAILURES_FILENAME, ["image", "reason"])
        if self._options.format == "coco":
            output_signature.check_image_overwrite(directory / COCO_FILENAME)

    def _write_failures(self, failures: dict[str, str]) -> None:
        path = self.output_directory / FAILURES_FILENAME
        if failures:
            path.write(encode_csv([("image", "reason"), *sorted(failures.items())]))
        else:
            path.delete()
