"""Matches the true and predicted objects of one image. An object is an 8-connected component of one class."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from segcore.labels import IGNORE_INDEX

MIN_MATCH_IOU = 0.25  # At the usual 0.5, an offset of one pixel makes a small or thin object a false negative.
SIZE_BIN_MIN_AREAS = (1, 10, 100, 1_000, 10_000)  # The smallest area of each size bin, in pixels.


class ObjectCounts(NamedTuple):
    """The object counts of one image, for each of ``C`` classes."""

    true_by_size: np.ndarray  # The shape is [C, size bins].
    matched_by_size: np.ndarray  # A match is counted in the size bin of its true object.
    predicted: np.ndarray  # The shape is [C].
    is_labeled: bool  # This is False if the ground truth ignores every pixel.


class _PixelRuns(NamedTuple):
    """Horizontal runs of pixels, in raster order."""

    rows: np.ndarray
    columns: np.ndarray
    lengths: np.ndarray


def count_objects(ground_truth: np.ndarray, prediction: np.ndarray, class_indices: Sequence[int]) -> ObjectCounts:
    """Count the true, predicted and matched objects of each of ``class_indices``, in two ``uint8`` label maps.

    Pixels that ``ground_truth`` ignores belong to no object. Pairs are matched one to one, in descending order of
    IoU, down to ``MIN_MATCH_IOU``.
    """
    is_ignored = ground_truth == IGNORE_INDEX
    prediction = np.where(is_ignored, np.uint8(IGNORE_INDEX), prediction)
    # Areas and intersections are summed over runs, which are far fewer than pixels.
    runs = _find_pixel_runs(ground_truth, prediction)
    true_labels = ground_truth[runs.rows, runs.columns]
    predicted_labels = prediction[runs.rows, runs.columns]

    bin_count = len(SIZE_BIN_MIN_AREAS)
    true_by_size = np.zeros((len(class_indices), bin_count), np.int64)
    matched_by_size = np.zeros_like(true_by_size)
    predicted_counts = np.zeros(len(class_indices), np.int64)
    present_labels = set(np.union1d(true_labels, predicted_labels).tolist())
    for row, label in enumerate(class_indices):
        if label not in present_labels:
            continue
        is_selected = (true_labels == label) | (predicted_labels == label)
        class_runs = _PixelRuns(*(values[is_selected] for values in runs))
        true_ids, true_areas = _find_components(ground_truth, label, class_runs)
        predicted_ids, predicted_areas = _find_components(prediction, label, class_runs)
        matched_ids = _match_components(true_ids, predicted_ids, class_runs.lengths, true_areas, predicted_areas)
        size_bins = np.searchsorted(SIZE_BIN_MIN_AREAS, true_areas, side="right") - 1
        true_by_size[row] = np.bincount(size_bins[1:], minlength=bin_count)
        matched_by_size[row] = np.bincount(size_bins[matched_ids], minlength=bin_count)
        predicted_counts[row] = len(predicted_areas) - 1
    return ObjectCounts(true_by_size, matched_by_size, predicted_counts, not is_ignored.all())


def _find_pixel_runs(ground_truth: np.ndarray, prediction: np.ndarray) -> _PixelRuns:
    """Split each row wherever either label map changes."""
    is_start = np.ones(ground_truth.shape, bool)
    is_start[:, 1:] = (ground_truth[:, 1:] != ground_truth[:, :-1]) | (prediction[:, 1:] != prediction[:, :-1])
    starts = np.flatnonzero(is_start)
    rows, columns = np.divmod(starts, ground_truth.shape[1])
    return _PixelRuns(rows, columns, np.diff(starts, append=ground_truth.size))


def _find_components(labels: np.ndarray, label: int, runs: _PixelRuns) -> tuple[np.ndarray, np.ndarray]:
    """Return the component ID of each run and the area of each ID. The ID 0 stands for the other classes.

    ``runs`` must cover all pixels of ``label``. Only their bounding box is processed.
    """
    if not (labels[runs.rows, runs.columns] == label).any():
        return np.zeros(len(runs.rows), np.int64), np.zeros(1)
    top = runs.rows[0]
    left = runs.columns.min()
    window = labels[top : runs.rows[-1] + 1, left : (runs.columns + runs.lengths).max()]
    _, components = cv2.connectedComponents((window == label).view(np.uint8), connectivity=8)
    component_ids = components[runs.rows - top, runs.columns - left].astype(np.int64)
    return component_ids, np.bincount(component_ids, runs.lengths)


def _match_components(
    true_ids: np.ndarray,
    predicted_ids: np.ndarray,
    run_lengths: np.ndarray,
    true_areas: np.ndarray,
    predicted_areas: np.ndarray,
) -> list[int]:
    """Return the IDs of the matched true components. Pairs of equal IoU are ordered by their first shared pixel."""
    is_shared = (true_ids > 0) & (predicted_ids > 0)
    if not is_shared.any():
        return []
    run_keys = true_ids[is_shared] * len(predicted_areas) + predicted_ids[is_shared]
    pair_keys, first_run_indices, pair_indices = np.unique(run_keys, return_index=True, return_inverse=True)
    pair_true_ids, pair_predicted_ids = np.divmod(pair_keys, len(predicted_areas))
    intersections = np.bincount(pair_indices, run_lengths[is_shared])
    ious = intersections / (true_areas[pair_true_ids] + predicted_areas[pair_predicted_ids] - intersections)
    order = np.lexsort((first_run_indices, -ious))
    order = order[ious[order] >= MIN_MATCH_IOU]

    matched_true_ids = set()
    matched_predicted_ids = set()
    for true_id, predicted_id in zip(pair_true_ids[order].tolist(), pair_predicted_ids[order].tolist(), strict=True):
        if true_id not in matched_true_ids and predicted_id not in matched_predicted_ids:
            matched_true_ids.add(true_id)
            matched_predicted_ids.add(predicted_id)
    return list(matched_true_ids)
