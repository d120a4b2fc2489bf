"""Renders the best groups' predictions side by side, from the sample images that each finished trial stores."""

import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from segcore.labels import IGNORE_INDEX, ClassInfo
from segcore.render import visualization
from segcore.sweeps.groups import TrialGroup, TrialResult

MAX_COMPARED_GROUPS = 4
MAX_COMPARED_IMAGES = 3
SHEET_CELL_SIZE = 300
IMAGE_CAPTION = "Image"
ZOOM_FACTOR = 4
ZOOM_FRAME_COLOR = (255, 255, 0)
IMAGE_PIXELS_PER_FRAME_PIXEL = 400  # The frame gets one pixel thicker for this many pixels of the longer side.
SHARED_ERROR_WEIGHT = 0.2  # The weight of a pixel that every prediction gets wrong.
MAX_INVERSE_CLASS_FREQUENCY = 200


class ComparedImage(NamedTuple):
    """One validation image with its labels and the predictions, each as RGB ``uint8 [H, W, 3]`` by caption."""

    name: str
    full_views: dict[str, np.ndarray]
    zoomed_views: dict[str, np.ndarray]


class PredictionComparison(NamedTuple):
    classes: list[ClassInfo]
    images: list[ComparedImage]

    def render_sheet(self) -> bytes:
        """Return a JPEG with a row of full views and a row of zoomed views for each image."""
        rows = []
        for name, full_views, zoomed_views in self.images:
            rows.append([(name if caption == IMAGE_CAPTION else caption, view) for caption, view in full_views.items()])
            rows.append([("zoom" if caption == IMAGE_CAPTION else "", view) for caption, view in zoomed_views.items()])
        sheet = visualization.render_contact_sheet(rows, self.classes, side=SHEET_CELL_SIZE)
        return visualization.encode_pillow_jpeg(sheet)


def build_prediction_comparison(ranked_groups: Sequence[TrialGroup]) -> PredictionComparison | None:
    """Compare the best groups that have the leader's validation images. Return None if none has stored samples."""
    groups = [group for group in ranked_groups if group.finished_results][:MAX_COMPARED_GROUPS]
    reference = _select_median_trial(groups[0].finished_results)
    assert reference.info
    samples_by_caption = {}
    for group in groups:
        matching_results = [
            result
            for result in group.finished_results
            if result.fold == reference.fold and result.info and result.info.fingerprint == reference.info.fingerprint
        ]
        if not matching_results:
            continue
        result = _select_median_trial(matching_results)
        path = result.run.directory / "samples.npz"
        if path.is_file():
            samples_by_caption[f"{group.name}, seed {result.seed}"] = np.load(io.BytesIO(path.read()))
    if not samples_by_caption:
        return None

    classes = reference.info.classes
    image_count = sum(key.endswith("/image") for key in next(iter(samples_by_caption.values())))
    indices = range(min(image_count, MAX_COMPARED_IMAGES))
    return PredictionComparison(classes, [_render_views(samples_by_caption, index, classes) for index in indices])


def _select_median_trial(results: Sequence[TrialResult]) -> TrialResult:
    """Return the trial with the median mIoU, which is more representative than the best one."""
    sorted_results = sorted(results, key=lambda result: result.scores["miou"])
    return sorted_results[(len(sorted_results) - 1) // 2]


def _render_views(
    samples_by_caption: Mapping[str, Mapping[str, np.ndarray]], index: int, classes: list[ClassInfo]
) -> ComparedImage:
    reference_samples = next(iter(samples_by_caption.values()))
    target = reference_samples[f"{index}/truth"]
    predictions = {caption: samples[f"{index}/prediction"] for caption, samples in samples_by_caption.items()}
    views = {IMAGE_CAPTION: reference_samples[f"{index}/image"]}
    for caption, labels in {"Ground truth": target, **predictions}.items():
        views[caption] = visualization.render_labels(labels, classes)

    rows, columns = _find_disagreement_window(target, list(predictions.values()))
    corners = ((columns.start, rows.start), (columns.stop - 1, rows.stop - 1))
    thickness = 1 + max(target.shape) // IMAGE_PIXELS_PER_FRAME_PIXEL
    return ComparedImage(
        name=str(reference_samples[f"{index}/name"]),
        full_views={
            caption: cv2.rectangle(view.copy(), *corners, ZOOM_FRAME_COLOR, thickness)
            for caption, view in views.items()
        },
        zoomed_views={caption: view[rows, columns] for caption, view in views.items()},
    )


def _find_disagreement_window(target: np.ndarray, predictions: Sequence[np.ndarray]) -> tuple[slice, slice]:
    """Return the rows and columns of the window with the most errors that only some of the predictions make.

    Pixels are weighted by the inverse frequency of their class, so that large classes do not dominate small objects.
    """
    error_counts = np.sum([prediction != target for prediction in predictions], axis=0)
    weights = np.where(error_counts == len(predictions), SHARED_ERROR_WEIGHT, 1.0)
    weights[(error_counts == 0) | (target == IGNORE_INDEX)] = 0
    class_areas = np.maximum(np.bincount(target.ravel()), target.size / MAX_INVERSE_CLASS_FREQUENCY)
    integral = cv2.integral(weights / class_areas[target])

    height, width = (max(1, side // ZOOM_FACTOR) for side in target.shape)
    window_sums = (
        integral[height:, width:]
        - integral[:-height, width:]
        - integral[height:, :-width]
        + integral[:-height, :-width]
    )
    top, left = map(int, np.unravel_index(window_sums.argmax(), window_sums.shape))
    return slice(top, top + height), slice(left, left + width)
