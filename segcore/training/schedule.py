"""The learning rate and the crop size of each step, and the steps that log or validate."""

import math
from dataclasses import dataclass
from itertools import pairwise

from segcore.config.schema import ResolvedConfig

MAX_WARMUP_DIVISOR = 10  # The warm-up takes at most the cycle's length divided by this.
MIN_SMALL_CROP_SIDE = 64
SMALL_CROP_MULTIPLE = 32
MIN_LOG_INTERVAL = 10
TARGET_LOG_COUNT = 500  # A long run logs its loss about this many times.


@dataclass(frozen=True)
class Schedule:
    """The schedule of a run. Each ``step`` argument is the number of steps that are already completed.

    The learning rate and the crop size follow one cycle. Each time that a run is extended, it gets another cycle, which
    ``schedule.restarts`` records.
    """

    config: ResolvedConfig
    train_image_count: int

    @property
    def steps(self) -> int:
        return self.config.steps

    def get_lr_factor(self, step: int) -> float:
        """Return the factor that multiplies ``lr`` at ``step``."""
        settings = self.config.schedule
        if settings.name == "constant":
            return 1.0
        if settings.name == "exponential":
            epoch = step * self.config.batch_size / self.train_image_count
            return settings.factor ** (epoch // settings.every_epochs)
        cycle = self._get_cycle(step)
        warmup_steps = min(settings.warmup_steps, len(cycle) // MAX_WARMUP_DIVISOR)
        warmup_factor = (step - cycle.start + 1) / (warmup_steps + 1)
        decay_factor = (cycle.stop - step) / max(settings.decay_share * len(cycle), 1)
        restart_factor = settings.restart_rate if cycle.start else 1
        return min(warmup_factor, 1.0, decay_factor) * restart_factor

    def get_crop_size(self, step: int) -> tuple[int, int]:
        """Return the crop's height and width. A cycle starts with smaller crops, which are cheaper and as effective."""
        cycle = self._get_cycle(step)
        if step - cycle.start >= self._count_small_crop_steps(cycle):
            return self.config.crop
        height, width = self.config.crop
        return self._get_small_crop_side(height), self._get_small_crop_side(width)

    def count_remaining_stage_steps(self, step: int) -> int:
        """Return the number of steps from ``step`` until the crop size changes or the cycle ends."""
        cycle = self._get_cycle(step)
        if self.get_crop_size(step) == self.config.crop:
            return cycle.stop - step
        return cycle.start + self._count_small_crop_steps(cycle) - step

    def count_crop_pixels(self, step_count: int) -> int:
        """Return the sum of the crop areas of the first ``step_count`` steps. Their time is proportional to it."""
        pixel_count = 0
        for cycle in self._list_cycles():
            cycle_step_count = min(max(step_count - cycle.start, 0), len(cycle))
            small_crop_step_count = min(cycle_step_count, self._count_small_crop_steps(cycle))
            pixel_count += small_crop_step_count * math.prod(self.get_crop_size(cycle.start))
            pixel_count += (cycle_step_count - small_crop_step_count) * math.prod(self.config.crop)
        return pixel_count

    def should_use_corner_crops(self, step: int) -> bool:
        cycle = self._get_cycle(step)
        return step - cycle.start >= (1 - self.config.augment.corner_crop_share) * len(cycle)

    def should_log(self, step: int) -> bool:
        interval = max(MIN_LOG_INTERVAL, self.steps // TARGET_LOG_COUNT)
        return step % interval == 0 or self._is_cycle_end(step)

    def should_validate(self, step: int) -> bool:
        if step == 0:  # The `init` weights are a candidate for the best checkpoint.
            return bool(self.config.init)
        return step % self.config.validate_every == 0 or self._is_cycle_end(step)

    def is_continuation_of(self, previous: "Schedule", step_count: int) -> bool:
        """Return whether the first ``step_count`` steps of ``previous`` are also the first steps of this schedule."""
        if step_count > self.steps:
            return False
        return all(self._get_step_settings(step) == previous._get_step_settings(step) for step in range(step_count))

    def _get_step_settings(self, step: int) -> tuple[float, tuple[int, int], bool]:
        return self.get_lr_factor(step), self.get_crop_size(step), self.should_use_corner_crops(step)

    def _list_cycles(self) -> list[range]:
        restarts = sorted({step for step in self.config.schedule.restarts if step < self.steps})
        return [range(start, stop) for start, stop in pairwise([0, *restarts, self.steps])]

    def _get_cycle(self, step: int) -> range:
        step = min(step, self.steps - 1)
        return next(cycle for cycle in self._list_cycles() if step in cycle)

    def _is_cycle_end(self, step: int) -> bool:
        return step == self.steps or step in self.config.schedule.restarts

    def _count_small_crop_steps(self, cycle: range) -> int:
        return math.ceil(self.config.augment.small_crop_share * len(cycle))

    def _get_small_crop_side(self, side: int) -> int:
        scaled_side = round(side * self.config.augment.small_crop_side / SMALL_CROP_MULTIPLE) * SMALL_CROP_MULTIPLE
        return min(side, max(MIN_SMALL_CROP_SIDE, scaled_side))
