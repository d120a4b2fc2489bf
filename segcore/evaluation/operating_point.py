"""Selects the ``threshold`` and ``min_area`` that detect the most images within a limit on the false alarm rate.

An image is positive if its labels have an object of any class, and has an alarm if its prediction has one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from torch import Tensor

from segcore.data.resolve import PreparedDataset
from segcore.errors import UserError, format_count
from segcore.evaluation.object_metrics import estimate_detection_rates
from segcore.evaluation.result_types import CurvePoint, DetectionRates, OperatingPoint
from segcore.evaluation.sample_selection import SampleSelection, make_sample_readers
from segcore.evaluation.scoring import score_samples
from segcore.inference.segmenter import InferenceOptions
from segcore.inference.thresholding import LabelDecoder
from segcore.inference.trained_model import TrainedModel
from segcore.labels import IGNORE_INDEX, count_pixel_values
from segcore.render.terminal import show_progress

THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 0.9999)
MIN_AREAS = (0, *(factor * 2**exponent for exponent in range(20) for factor in (2, 3)))
DEFAULT_THRESHOLD = 0.5  # With two classes, this equals the argmax.


class ImageAlarms(NamedTuple):
    """The statistics of a set of images from which their alarms follow, at any ``min_area``."""

    is_positive: np.ndarray
    is_negative: np.ndarray  # An image whose pixels are all ignored is neither positive nor negative.
    largest_areas: np.ndarray  # The area of the largest predicted object, shape [images, thresholds].

    def find_alarms(self, threshold_index: int, min_area: int) -> np.ndarray:
        return self.largest_areas[:, threshold_index] >= max(min_area, 1)


@dataclass(frozen=True)
class OperatingPointSearch:
    """Searches a grid. A ``threshold`` or ``min_area`` that is not None is held fixed."""

    model: TrainedModel
    options: InferenceOptions
    max_false_alarm_rate: float
    threshold: float | None = None
    min_area: int | None = None

    def __post_init__(self) -> None:
        rate = self.max_false_alarm_rate
        if not 0 <= rate < 1:
            raise UserError(
                f"max_false_alarm_rate={rate:g} is out of range: it must be a fraction of at least 0 and below 1, "
                "such as 0.02 for 2%."
            )
        if LabelDecoder.from_spec(self.model.spec).background_label == IGNORE_INDEX:
            raise UserError(
                f"max_false_alarm_rate={rate:g} needs a model with two classes or with a class named background, "
                f"but this model has {len(self.model.classes)} classes and no background."
            )

    def select_point(self, dataset: PreparedDataset, selection: SampleSelection) -> OperatingPoint:
        """Return the best point on ``selection``, from one pass over its images. Its ``test`` entry is None."""
        thresholds = THRESHOLDS if self.threshold is None else [self.threshold]
        min_areas = MIN_AREAS if self.min_area is None else [self.min_area]
        alarms = self._measure_alarms(dataset, selection, thresholds, "Selecting the operating point")
        if not alarms.is_positive.any() or not alarms.is_negative.any():
            raise UserError(
                f"max_false_alarm_rate={self.max_false_alarm_rate:g} needs images with and without objects, but the "
                f"split {selection.name} has {alarms.is_positive.sum():,} with objects "
                f"and {alarms.is_negative.sum():,} without."
            )
        curve = compute_detection_curve(alarms, thresholds, min_areas)
        feasible_points = [point for point in curve if point["false_alarm_rate"] <= self.max_false_alarm_rate]
        if not feasible_points:
            raise UserError(
                f"max_false_alarm_rate={self.max_false_alarm_rate:g} cannot be met: the lowest rate on the split "
                f"{selection.name} is {curve[0]['false_alarm_rate']:.3g}. "
                "Raise the limit, or omit threshold and min_area."
            )
        threshold = feasible_points[-1]["threshold"]
        min_area = feasible_points[-1]["min_area"]
        has_alarm = alarms.find_alarms(thresholds.index(threshold), min_area)
        groups = selection.get_groups(dataset)
        return {
            "threshold": threshold,
            "min_area": min_area,
            "max_false_alarm_rate": self.max_false_alarm_rate,
            "selected_on": selection.name,
            "val": estimate_detection_rates(alarms.is_positive, alarms.is_negative, has_alarm, groups),
            "test": None,
            "curve": curve,
            "predict_options": _format_predict_options(threshold, min_area, self.options),
        }

    def score_point(
        self, point: OperatingPoint, dataset: PreparedDataset, selection: SampleSelection
    ) -> DetectionRates:
        """Return the rates that ``point`` has on other images."""
        alarms = self._measure_alarms(dataset, selection, [point["threshold"]], f"Scoring {selection.name}")
        has_alarm = alarms.find_alarms(0, point["min_area"])
        groups = selection.get_groups(dataset)
        return estimate_detection_rates(alarms.is_positive, alarms.is_negative, has_alarm, groups)

    def _measure_alarms(
        self, dataset: PreparedDataset, selection: SampleSelection, thresholds: Sequence[float], progress_label: str
    ) -> ImageAlarms:
        decoder = LabelDecoder.from_spec(self.model.spec)
        readers = make_sample_readers(self.model, dataset, selection)
        rows = []
        with show_progress(progress_label, len(readers)) as update_progress:
            for scored in score_samples(self.model.segmenter, readers, self.options, require_probabilities=True):
                assert scored.probabilities is not None
                mask = scored.sample.mask
                is_labeled = mask != IGNORE_INDEX
                is_positive = (is_labeled & (mask != decoder.background_label)).any()
                largest_areas = measure_largest_areas(scored.probabilities, is_labeled, decoder, thresholds)
                rows.append((is_positive, is_labeled.any() and not is_positive, largest_areas))
                update_progress(len(rows))
        return ImageAlarms(*map(np.array, zip(*rows, strict=True)))


def measure_largest_areas(
    probabilities: Tensor, is_labeled: np.ndarray, decoder: LabelDecoder, thresholds: Sequence[float]
) -> np.ndarray:
    """Return, for each of the ascending ``thresholds``, the area of the largest object that has a labeled pixel."""
    largest_areas = np.zeros(len(thresholds), np.int64)
    for index, threshold in enumerate(thresholds):
        labels = replace(decoder, threshold=threshold)(probabilities).cpu().numpy()
        for label in np.flatnonzero(count_pixel_values(labels)):
            if label not in (decoder.background_label, IGNORE_INDEX):
                largest_areas[index] = max(largest_areas[index], _measure_largest_area(labels == label, is_labeled))
        if not largest_areas[index]:  # Objects only shrink as the threshold rises.
            break
    return largest_areas


def _measure_largest_area(class_mask: np.ndarray, is_labeled: np.ndarray) -> int:
    _, components = cv2.connectedComponents(class_mask.view(np.uint8), connectivity=8)
    component_ids = components[class_mask]
    areas = np.bincount(component_ids)
    return int(areas[component_ids[is_labeled[class_mask]]].max(initial=0))


def compute_detection_curve(
    alarms: ImageAlarms, thresholds: Sequence[float], min_areas: Sequence[int]
) -> list[CurvePoint]:
    """Return the Pareto-optimal points of the grid, in ascending order of both rates.

    Of points with equal rates, the one that is the fewest grid steps from the defaults of ``predict`` is kept.
    """
    default_index = np.argmin(np.abs(np.array(thresholds) - DEFAULT_THRESHOLD))
    candidates = []
    for threshold_index, threshold in enumerate(thresholds):
        for area_index, min_area in enumerate(min_areas):
            has_alarm = alarms.find_alarms(threshold_index, min_area)
            point = CurvePoint(
                threshold=threshold,
                min_area=min_area,
                detection_rate=float(has_alarm[alarms.is_positive].mean()),
                false_alarm_rate=float(has_alarm[alarms.is_negative].mean()),
            )
            step_count = abs(threshold_index - default_index) + area_index
            candidates.append(((point["false_alarm_rate"], -point["detection_rate"], step_count), point))
    curve: list[CurvePoint] = []
    for _, point in sorted(candidates, key=lambda candidate: candidate[0]):
        if not curve or point["detection_rate"] > curve[-1]["detection_rate"]:
            curve.append(point)
    return curve


def collect_operating_point_notes(point: OperatingPoint) -> list[str]:
    """Return the caveats that a reader needs in order to interpret the rates of ``point``."""
    split = point["selected_on"]
    advice = "Report the test rates." if point["test"] else "For an unbiased estimate, add a test split."
    notes = [
        f"The scores on {split} are optimistic, because the operating point was selected on those images. {advice}"
    ]
    interval = point["val"]["false_alarm_rate_interval"]
    if interval and interval[1] > point["max_false_alarm_rate"]:
        images = format_count(point["val"]["negative_images"], "image")
        notes.append(
            f"With {images} without objects in {split}, the true false alarm rate may be as high as "
            f"{interval[1]:.1%}, which is above the limit."
        )
    if not point["val"]["detection_rate"]:
        notes.append("No operating point within the limit detects any object. Raise the limit, or improve the model.")
    return notes


def _format_predict_options(threshold: float, min_area: int, options: InferenceOptions) -> str:
    arguments = [f"--threshold {threshold}", f"--min-area {min_area}"]
    if options.tile:
        arguments.append(f"--tile {options.tile}")
    if options.flip:
        arguments.append("--flip")
    if list(options.scales) != [1]:
        arguments.append(f"--scales {','.join(map(str, options.scales))}")
    return " ".join(arguments)
