"""Expands lists and ranges of settings into the settings of each trial."""

import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from segcore.config.fields import SettingCategory
from segcore.config.parsing import (
    describe_unknown_keys,
    get_overridden_keys,
    merge_settings,
    parse_value,
    raise_setting_errors,
    read_base_settings,
)
from segcore.config.schema import flatten_settings, get_setting_category
from segcore.errors import UserError
from segcore.sweeps.settings import Settings, omit_keys

MAX_TRIALS = 5000
DEFAULT_SEARCH_TRIALS = 16
MAX_FOLDS = 100
LOG_SCALE_MIN_RATIO = 10
_NUMBER_PATTERN = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_RANGE_PATTERN = re.compile(rf"({_NUMBER_PATTERN})\.\.({_NUMBER_PATTERN})")
_COMMA_OUTSIDE_BRACKETS_PATTERN = re.compile(r",(?![^\[{]*[\]}])")


class SearchRange(NamedTuple):
    """A continuous range, which is sampled on a log scale if it spans a factor of ``LOG_SCALE_MIN_RATIO``."""

    low: float
    high: float

    def sample(self, key: str, sample_index: int) -> float:
        """Return a value with three significant digits, seeded by the setting's ``key`` and ``sample_index``.

        A repeated command therefore draws the same values, and a larger ``trials`` only appends new ones.
        """
        quantile = np.random.default_rng((sample_index, *key.encode())).random()
        if self.low > 0 and self.high >= LOG_SCALE_MIN_RATIO * self.low:
            value = self.low * (self.high / self.low) ** quantile
        else:
            value = self.low + (self.high - self.low) * quantile
        return float(f"{value:.3g}")


@dataclass(frozen=True)
class SweepPlan:
    """The trials that one command requests.

    Attributes:
        trial_settings: The explicit settings of each trial, ordered by seed so that a partial sweep is balanced.
        tied_keys: The settings listed under ``together``, which are compared as one unit.
        is_search: Whether any setting is sampled from a ``SearchRange``.
    """

    trial_settings: list[Settings]
    tied_keys: list[str]
    is_search: bool


def parse_choices(key: str, text: str) -> Any:
    """Parse the value of the command-line argument ``key=a,b`` into a list, or that of ``key=a`` into one value.

    A comma inside brackets is part of a value: ``[1,2],[3,4]`` is a choice between two lists.
    """
    if key in ("name", "storage", "experiment"):
        return text
    values = [parse_value(key, part.strip()) for part in _COMMA_OUTSIDE_BRACKETS_PATTERN.split(text)]
    return values if len(values) > 1 or isinstance(values[0], list) else values[0]


def check_trial_count(trial_count: int) -> None:
    if trial_count > MAX_TRIALS:
        raise UserError(f"The sweep has {trial_count:,} trials, and the limit is {MAX_TRIALS:,}.")


def build_sweep_plan(base: str | os.PathLike[str] | None, settings: Mapping[str, Any]) -> SweepPlan:
    """Return the Cartesian product of the lists, the ``together`` rows and the samples of the search ranges.

    Args:
        base: A preset name or a YAML file.
        settings: Settings that override ``base``. Each can be a list, a ``range`` or a string such as ``"0..4"``.

    Raises:
        UserError: A setting is unknown or cannot be swept, or there are more than ``MAX_TRIALS`` trials.
    """
    overrides = flatten_settings(settings)
    values = merge_settings(_read_base_axes(base), overrides)
    if values.get("folds") is not None and "fold" not in values:
        values["fold"] = _get_fold_indices(values["folds"])
    tied_rows = _parse_tied_rows(values.pop("together", [{}]), overrides)
    tied_keys = list(dict.fromkeys(key for row in tied_rows for key in row))
    sample_count = values.pop("trials", None)

    axes: dict[str, list[Any]] = {}
    search_ranges: dict[str, SearchRange] = {}
    # The first axis of the product changes slowest, so the seed goes first, and then the fold.
    for key in sorted(values, key=lambda key: (key != "seed", key != "fold")):
        expanded = _expand_axis(key, values[key])
        if isinstance(expanded, SearchRange):
            search_ranges[key] = expanded
        else:
            axes[key] = expanded
    _check_keys([*axes, *search_ranges, *tied_keys], axes)
    if search_ranges and "folds" in axes:
        raise UserError(
            "folds cannot be combined with a search range, because a search stops trials early. "
            "Run the search first, and then cross-validate its best settings."
        )
    samples = _sample_search_ranges(search_ranges, sample_count)
    check_trial_count(math.prod(map(len, axes.values())) * len(tied_rows) * len(samples))

    trial_settings = []
    for *axis_values, tied_row, sample in itertools.product(*axes.values(), tied_rows, samples):
        grid_point = dict(zip(axes, axis_values, strict=True))
        trial_settings.append(merge_settings(grid_point, tied_row) | sample)
    return SweepPlan(trial_settings, tied_keys, is_search=bool(search_ranges))


def _read_base_axes(base: str | os.PathLike[str] | None) -> Settings:
    """Return the settings of a preset or file, with those of its ``sweep`` section taking precedence."""
    fixed = {}
    swept = {}
    for key, value in read_base_settings(base).items():
        if key.startswith("sweep."):
            swept[key.removeprefix("sweep.")] = value
        elif key.startswith(("model_args.", "schedule.restarts")) and isinstance(value, list):
            fixed[key] = [value]  # These settings accept a list, so the list is one value and not an axis.
        else:
            fixed[key] = value
    return merge_settings(fixed, swept)


def _get_fold_indices(fold_count: Any) -> range:
    if not isinstance(fold_count, int) or not 2 <= fold_count <= MAX_FOLDS:
        raise UserError(f"folds={fold_count} is invalid: it must be one integer from 2 to {MAX_FOLDS}.")
    return range(fold_count)


def _parse_tied_rows(rows: Any, overrides: Settings) -> list[Settings]:
    """Flatten the rows of ``together``, and remove from them the settings that ``overrides`` replaces."""
    if not isinstance(rows, list) or not rows or not all(isinstance(row, Mapping) for row in rows):
        raise UserError(
            f"together={rows} is invalid: it must be a list of mappings, "
            "such as [{lr: 1e-3, epochs: 10}, {lr: 1e-5, epochs: 50}]."
        )
    return [omit_keys(flatten_settings(row), *get_overridden_keys(overrides)) for row in rows]


def _expand_axis(key: str, value: Any) -> list[Any] | SearchRange:
    """Return the values of one setting. ``0..14`` is every integer, and ``1e-4..1e-2`` is a search range."""
    items = value if isinstance(value, list | range) else [value]
    if items[MAX_TRIALS:]:  # len() overflows on a very large range.
        raise UserError(f"{key} has more values than the limit of {MAX_TRIALS:,} trials.")
    values: list[Any] = []
    for item in items:
        match = _RANGE_PATTERN.fullmatch(item) if isinstance(item, str) else None
        if not match:
            values.append(item)
            continue
        low, high = map(_parse_number, match.groups())
        if high < low or (isinstance(high, int) and high - low > MAX_TRIALS):
            raise UserError(f"{key}={item} is invalid: a range must be ascending, with at most {MAX_TRIALS:,} values.")
        if isinstance(low, int) and isinstance(high, int):
            values += range(low, high + 1)
        elif len(items) > 1:
            raise UserError(f"{key} has both the search range {item} and other values. Pass either a range or a list.")
        else:
            return SearchRange(low, high)
    if not values:
        raise UserError(f"{key} has an empty list of values.")
    return values


def _parse_number(text: str) -> int | float:
    return int(text) if text.removeprefix("-").isdigit() else float(text)


def _check_keys(keys: Sequence[str], axes: Mapping[str, list[Any]]) -> None:
    raise_setting_errors(describe_unknown_keys(dict.fromkeys(keys)))
    for key in keys:
        if get_setting_category(key) is SettingCategory.OPERATIONAL and len(axes.get(key, ())) != 1:
            raise UserError(f"{key} applies to the whole sweep, so it cannot take a list.")


def _sample_search_ranges(search_ranges: Mapping[str, SearchRange], sample_count: Any) -> list[Settings]:
    """Return ``sample_count`` samples of all ranges, or one empty sample if there are no ranges."""
    if sample_count is None:
        sample_count = DEFAULT_SEARCH_TRIALS if search_ranges else 1
    elif not (search_ranges and isinstance(sample_count, int) and 0 < sample_count <= MAX_TRIALS):
        raise UserError(
            f"trials={sample_count} is invalid: it is the number of samples, from 1 to {MAX_TRIALS:,}, "
            "to draw from a range such as lr=1e-4..1e-2."
        )
    return [
        {key: search_range.sample(key, index) for key, search_range in search_ranges.items()}
        for index in range(sample_count)
    ]
