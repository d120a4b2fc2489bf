"""Assigns samples to train and val, or to folds, so that duplicates stay together and each part has every class."""

from collections.abc import Hashable, Sequence

import numpy as np

from segcore.data.sample_statistics import SampleStatistics, find_components

SIZE_TOLERANCE = 0.25  # The size of val may differ from the requested size by this fraction.
_TRAIN = 0
_VAL = 1


class SplitUnits:
    """Groups samples into units that must not be divided between splits.

    Two samples are in the same unit if they are near-duplicates, or if any sequence in ``keys`` has the same value,
    other than None, for both.

    Attributes:
        first_rows: The index of the first sample of each unit.
        unit_by_row: The unit of each sample.
        sizes: The number of samples in each unit.
        has_class: Whether each unit contains each class, shape ``[units, class_count]``.
    """

    def __init__(self, statistics: SampleStatistics, keys: Sequence[Sequence[Hashable]], class_count: int) -> None:
        edges = []
        for values in (statistics.find_near_duplicates().tolist(), *keys):
            first_row_by_value: dict[Hashable, int] = {}
            for row, value in enumerate(values):
                if value is not None:
                    edges.append((first_row_by_value.setdefault(value, row), row))
        roots = find_components(len(statistics), np.array(edges).reshape(-1, 2))
        self.first_rows, self.unit_by_row, self.sizes = np.unique(roots, return_inverse=True, return_counts=True)
        self.has_class = np.zeros((len(self.sizes), class_count), bool)
        self.has_class[self.unit_by_row[statistics.records["row"]], statistics.records["label"]] = True


def repair_val_split(units: SplitUnits, is_val: np.ndarray, is_fixed: np.ndarray, fraction: float) -> np.ndarray:
    """Move as few samples as possible between train and val to remove the faults of a random split.

    Args:
        units: The units of the samples, which are sorted by their random draw. Earlier samples go to val first.
        is_val: Whether each sample is in val.
        is_fixed: Whether each sample was prepared earlier, and must therefore keep its split.
        fraction: The fraction of the other samples that should be in val.

    Returns:
        The new ``is_val``. A split without faults is returned unchanged.
    """
    assignment = _UnitAssignment(units, is_val, is_fixed)
    assignment.add_missing_classes()
    assignment.adjust_val_size(fraction)
    assignment.fill_empty_split()
    return np.where(is_fixed, is_val, assignment.splits[units.unit_by_row] == _VAL)


class _UnitAssignment:
    """The split of each unit, which is ``_TRAIN`` or ``_VAL``, during a repair."""

    def __init__(self, units: SplitUnits, is_val: np.ndarray, is_fixed: np.ndarray) -> None:
        self._units = units
        fixed_units = units.unit_by_row[is_fixed]
        self.splits = is_val[units.first_rows].astype(int)
        self.splits[fixed_units] = is_val[is_fixed]
        self._is_movable = np.ones(len(self.splits), bool)
        self._is_movable[fixed_units] = False
        # This is the number of units that contain each class, shape [2 splits, classes].
        self._unit_counts = np.stack([units.has_class[self.splits == split].sum(axis=0) for split in (_TRAIN, _VAL)])

    def add_missing_classes(self) -> None:
        """Give train every class. Then give val each missing class for which train has a redundant unit."""
        for split, other_split in ((_TRAIN, _VAL), (_VAL, _TRAIN)):
            labels_rarest_first = np.argsort(self._unit_counts.sum(axis=0), kind="stable")
            for label in labels_rarest_first:
                if self._unit_counts[split, label]:
                    continue
                candidates = [unit for unit in self._list_movable(other_split) if self._units.has_class[unit, label]]
                redundant_unit = next((unit for unit in candidates if not self._is_essential(unit)), None)
                if redundant_unit is not None:
                    self._move(redundant_unit)
                elif candidates and split == _TRAIN:
                    self._move(candidates[0])

    def adjust_val_size(self, fraction: float) -> None:
        """Move redundant units until val has about ``fraction`` of the movable samples."""
        sizes = self._units.sizes
        target_size = fraction * sizes[self._is_movable].sum()
        tolerance = max(SIZE_TOLERANCE * target_size, 1)
        excess = sizes[self._is_movable & (self.splits == _VAL)].sum() - target_size
        oversized_split = _VAL if excess > 0 else _TRAIN
        excess = abs(excess)
        for unit in self._list_movable(oversized_split):
            if excess <= tolerance:
                break
            reduces_error = abs(excess - sizes[unit]) < excess
            if reduces_error and not self._is_essential(unit):
                self._move(unit)
                excess -= sizes[unit]

    def fill_empty_split(self) -> None:
        """If all units are in the same split, move one of them, preferably a redundant one."""
        if len(self.splits) > 1 and self._is_movable.all() and (self.splits == self.splits[0]).all():
            self._move(min(self._list_movable(self.splits[0]), key=self._is_essential))

    def _list_movable(self, split: int) -> np.ndarray:
        """Return the movable units of ``split``, starting with those whose draw is nearest to the other split."""
        units = np.flatnonzero(self._is_movable & (self.splits == split))
        return units[::-1] if split == _VAL else units

    def _is_essential(self, unit: int) -> bool:
        """Return whether ``unit`` is the only one in its split that contains some class."""
        return bool((self._unit_counts[self.splits[unit], self._units.has_class[unit]] == 1).any())

    def _move(self, unit: int) -> None:
        self._unit_counts[self.splits[unit]] -= self._units.has_class[unit]
        self.splits[unit] = _VAL if self.splits[unit] == _TRAIN else _TRAIN
        self._unit_counts[self.splits[unit]] += self._units.has_class[unit]


def assign_folds(units: SplitUnits, fold_count: int) -> np.ndarray:
    """Return the fold of each sample.

    Units with rarer classes are assigned first. Each goes to the smallest fold that lacks its rarest class, or to the
    smallest fold if all have that class.
    """
    class_frequencies = units.has_class.sum(axis=0)
    rarest_labels = np.where(units.has_class, class_frequencies, np.inf).argmin(axis=1)
    fold_has_class = np.zeros((fold_count, len(class_frequencies)), bool)
    fold_sizes = np.zeros(fold_count, int)
    fold_by_unit = np.zeros(len(units.sizes), int)
    # np.lexsort sorts by its last key first.
    for unit in np.lexsort((-units.sizes, class_frequencies[rarest_labels])):
        fold = np.lexsort((fold_sizes, fold_has_class[:, rarest_labels[unit]]))[0]
        fold_by_unit[unit] = fold
        fold_has_class[fold] |= units.has_class[unit]
        fold_sizes[fold] += units.sizes[unit]
    return fold_by_unit[units.unit_by_row]
