"""Boundary IoU (Cheng et al., 2021) and the 95th-percentile Hausdorff distance (HD95).

The functions take ``uint8`` label maps ``[H, W]``. Pixels that the ground truth ignores belong to no class.
"""

import math

import cv2
import numpy as np
from scipy.spatial import KDTree

from segcore.labels import IGNORE_INDEX, count_pixel_values

BOUNDARY_WIDTH_FRACTION = 0.02  # The boundary region extends inward by this fraction of the image diagonal.


def count_boundary_overlap(ground_truth: np.ndarray, prediction: np.ndarray, class_count: int) -> np.ndarray:
    """Return the intersection and union of each class's true and predicted boundary regions, shape ``[2, C]``."""
    boundary_width = max(round(BOUNDARY_WIDTH_FRACTION * math.hypot(*ground_truth.shape)), 1)
    kernel = np.ones((2 * boundary_width + 1, 2 * boundary_width + 1), np.uint8)
    true_boundaries = _extract_boundary_labels(ground_truth, kernel)
    predicted_boundaries = _extract_boundary_labels(_apply_ignore_mask(prediction, ground_truth), kernel)
    shared_boundaries = np.where(true_boundaries == predicted_boundaries, true_boundaries, np.uint8(IGNORE_INDEX))
    intersections = count_pixel_values(shared_boundaries)
    unions = count_pixel_values(true_boundaries) + count_pixel_values(predicted_boundaries) - intersections
    return np.stack([intersections, unions])[:, :class_count]


def compute_hausdorff_95(ground_truth: np.ndarray, prediction: np.ndarray, class_count: int) -> np.ndarray:
    """Return the HD95 of each class in pixels, or NaN for a class that is missing from either label map.

    It is the larger of the two directed 95th-percentile distances between the true and predicted contours.
    """
    true_labels, true_points = _find_contour_points(ground_truth)
    predicted_labels, predicted_points = _find_contour_points(_apply_ignore_mask(prediction, ground_truth))
    distances = np.full(class_count, np.nan)
    for label in np.intersect1d(true_labels, predicted_labels):
        true_contour = true_points[true_labels == label]
        predicted_contour = predicted_points[predicted_labels == label]
        distances[label] = max(
            _compute_directed_distance(predicted_contour, true_contour),
            _compute_directed_distance(true_contour, predicted_contour),
        )
    return distances


def _compute_directed_distance(source_points: np.ndarray, target_points: np.ndarray) -> float:
    """Return the 95th percentile of the distances from each source point to its nearest target point."""
    distances, _ = KDTree(target_points, balanced_tree=False).query(source_points)
    return float(np.percentile(distances, 95))


def _find_contour_points(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels ``[N]`` and coordinates ``[N, 2]`` of the pixels with a 4-neighbor outside their class."""
    contours = _extract_boundary_labels(labels, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
    rows, columns = np.nonzero(contours != IGNORE_INDEX)
    return contours[rows, columns], np.column_stack([rows, columns])


def _extract_boundary_labels(labels: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Return ``labels`` where ``kernel`` covers another class or the image border, and ``IGNORE_INDEX`` elsewhere."""
    minimum = cv2.erode(labels, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=IGNORE_INDEX)
    maximum = cv2.dilate(labels, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=IGNORE_INDEX)
    return np.where(minimum != maximum, labels, np.uint8(IGNORE_INDEX))


def _apply_ignore_mask(prediction: np.ndarray, ground_truth: np.ndarray) -> np.ndarray:
    return np.where(ground_truth == IGNORE_INDEX, np.uint8(IGNORE_INDEX), prediction)
