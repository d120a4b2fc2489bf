"""Bootstrap confidence intervals for ratios such as IoU and for their differences, from resampling the images."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import stats

from segcore import metrics

RESAMPLE_COUNT = 4000
MAX_WEIGHTS_PER_CHUNK = 4_000_000  # This bounds the memory of the [resamples, units] matrix of weights.
UPPER_QUANTILE = 0.975  # This gives a two-sided 95% interval.
NORMAL_QUANTILE = float(stats.norm.ppf(UPPER_QUANTILE))


class Estimate(NamedTuple):
    """A point estimate and its 95% confidence interval. Each is None where it is undefined."""

    value: float | None
    interval: list[float] | None


class Bootstrap:
    """A paired bootstrap, in which all runs are scored on the same resamples.

    The unit of resampling is a group of images, or a single image if it has no group.

    Args:
        run_overlaps: For each run, the intersections and unions of each image, shape ``[images, 2, C]``. The
            numerators and denominators of any other ratios can take their place.
        groups: The group of each image, or None.
    """

    def __init__(self, run_overlaps: Sequence[np.ndarray], groups: Sequence[str | None]) -> None:
        unit_indices_by_key: dict[int | str, int] = {}
        unit_indices = []
        for image_index, group in enumerate(groups):
            key = image_index if group is None else group
            unit_indices.append(unit_indices_by_key.setdefault(key, len(unit_indices_by_key)))
        self.unit_count = len(unit_indices_by_key)
        self.unit_name = "groups" if any(groups) else "images"

        unit_overlaps = np.zeros((self.unit_count, len(run_overlaps), *run_overlaps[0].shape[1:]))
        np.add.at(unit_overlaps, unit_indices, np.stack(run_overlaps, axis=1))
        self._ious = metrics.compute_iou(unit_overlaps.sum(axis=0))
        self._resampled_ious = _resample_ious(unit_overlaps)

    def estimate_scores(self, run_index: int = 0) -> list[Estimate]:
        """Return the estimate of a run's mIoU, followed by that of each class's IoU."""
        return self._estimate_each(self._ious[run_index], self._resampled_ious[:, run_index])

    def estimate_differences(self, first_index: int, second_index: int) -> list[Estimate]:
        """Return the estimates of the first run's scores minus the second's, in the order of ``estimate_scores``."""
        differences = self._ious[first_index] - self._ious[second_index]
        resampled_differences = self._resampled_ious[:, first_index] - self._resampled_ious[:, second_index]
        return self._estimate_each(differences, resampled_differences)

    def _estimate_each(self, values: np.ndarray, resampled: np.ndarray) -> list[Estimate]:
        if self.unit_count < 2:
            return [Estimate(metrics.convert_nan_to_none(value), None) for value in values]
        tail_probability = _compute_tail_probability(self.unit_count)
        intervals = _compute_nanquantiles(resampled, [tail_probability, 1 - tail_probability])
        return [
            Estimate(None, None) if math.isnan(value) else Estimate(value, interval)
            for value, interval in zip(values.tolist(), intervals.tolist(), strict=True)
        ]


def _compute_nanquantiles(samples: np.ndarray, probabilities: Sequence[float]) -> np.ndarray:
    """Return ``np.nanquantile(samples, probabilities, axis=0).T``, without its Python loop over the columns."""
    sorted_columns = samples.T.copy()
    sorted_columns.sort()  # NaN is sorted last.
    last_indices = np.maximum(np.count_nonzero(~np.isnan(sorted_columns), axis=1) - 1, 0)
    positions = np.outer(last_indices, probabilities)
    lower = np.take_along_axis(sorted_columns, np.floor(positions).astype(int), axis=1)
    upper = np.take_along_axis(sorted_columns, np.ceil(positions).astype(int), axis=1)
    return lower + (upper - lower) * (positions % 1)


def estimate_proportions(image_terms: np.ndarray, groups: Sequence[str | None]) -> list[Estimate]:
    """Estimate ``K`` proportions from each image's success and trial counts, shape ``[images, 2, K]``.

    Each interval spans both the bootstrap interval, which accounts for correlation within an image or a group, and
    the Wilson interval, which keeps a positive width when no trial or every trial succeeds.
    """
    totals = image_terms.sum(axis=0)
    defined_indices = np.flatnonzero(totals[1])
    estimates = [Estimate(None, None)] * totals.shape[1]
    if not len(defined_indices):
        return estimates
    _, *bootstrap_estimates = Bootstrap([image_terms[..., defined_indices]], groups).estimate_scores()
    for index, (value, interval) in zip(defined_indices, bootstrap_estimates, strict=True):
        bounds = _compute_wilson_interval(*totals[:, index].tolist()) + (interval or [])
        estimates[index] = Estimate(value, [min(bounds), max(bounds)])
    return estimates


def _compute_wilson_interval(success_count: int, trial_count: int) -> list[float]:
    """Return the 95% Wilson score interval. ``scipy.stats.binomtest`` has it too, but also computes a p-value."""
    variance = success_count * (trial_count - success_count) / trial_count
    center = success_count + NORMAL_QUANTILE**2 / 2
    margin = NORMAL_QUANTILE * math.sqrt(variance + NORMAL_QUANTILE**2 / 4)
    denominator = trial_count + NORMAL_QUANTILE**2
    lower = 0.0 if success_count == 0 else (center - margin) / denominator
    upper = 1.0 if success_count == trial_count else (center + margin) / denominator
    return [lower, upper]


@cache
def _compute_tail_probability(unit_count: int) -> float:
    """Return the lower quantile of the expanded percentile interval (Hesterberg, 2015).

    Plain percentile intervals are too narrow for few units. This one widens them as Student's t distribution does.
    """
    degrees_of_freedom = unit_count - 1
    t_quantile = stats.t.ppf(UPPER_QUANTILE, degrees_of_freedom)
    return float(stats.norm.cdf(-math.sqrt(unit_count / degrees_of_freedom) * t_quantile))


def _resample_ious(unit_overlaps: np.ndarray) -> np.ndarray:
    """Map overlaps ``[units, runs, 2, C]`` to the IoUs of each resample, shape ``[RESAMPLE_COUNT, runs, 1 + C]``."""
    unit_count = len(unit_overlaps)
    rng = np.random.default_rng(0)
    probabilities = np.full(unit_count, 1 / unit_count)
    chunk_size = max(MAX_WEIGHTS_PER_CHUNK // unit_count, 1)
    chunks = []
    for start in range(0, RESAMPLE_COUNT, chunk_size):
        weights = rng.multinomial(unit_count, probabilities, min(chunk_size, RESAMPLE_COUNT - start))
        overlaps = weights @ unit_overlaps.reshape(unit_count, -1)
        chunks.append(metrics.compute_iou(overlaps.reshape(-1, *unit_overlaps.shape[1:])))
    return np.concatenate(chunks)
