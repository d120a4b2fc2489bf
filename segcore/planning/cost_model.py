"""Converts between a run's duration and its number of steps, for the ``minutes`` setting.

There is one cost model, and its times come from one of three sources:

- The automatic plan estimates them from the hardware, before the model is chosen (``CostModel.from_hardware``).
- A new run measures them on its workers (``CostModel.from_timing_profile``).
- A finished run that is extended has recorded them (``CostModel.from_checkpoint``).
"""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace

from segcore.config.schema import Config
from segcore.planning.defaults import PLACEHOLDER_STEPS, get_validation_count
from segcore.planning.hardware import Hardware
from segcore.render.terminal import format_duration
from segcore.runs.run import Checkpoint
from segcore.training.job import Job

logger = logging.getLogger(__name__)

MIN_AVAILABLE_FRACTION = 0.2  # At least this fraction of the budget goes to training, even if the run then ends late.
MAX_VALIDATION_TIME_FRACTION = 0.06  # This limits the default number of validations.
OVERRUN_WARNING_FACTOR = 1.1

# These apply to estimated times.
ESTIMATED_FIXED_SECONDS = 15  # This covers startup, profiling and finalization.
ENCODING_TIME_FRACTION = 0.4  # Encoding the images may take this fraction of the available time.
# One step of the narrowest decoder takes as long as encoding this many pixels.
FP32_STEP_COST_IN_PIXELS = 15_000
BF16_STEP_COST_IN_PIXELS = 45_000

# This applies to measured times. It covers writing the figures and MLflow's copy of the model.
FINALIZATION_SECONDS = 2.0

# This applies to recorded times. The rest of the added time is reserved for startup and validation.
EXTENSION_STEP_TIME_FRACTION = 0.9


@dataclass(frozen=True)
class CostModel:
    """Models the duration of a run as the sum of a fixed time, its validations and its steps.

    Attributes:
        step_seconds: The time of one training step.
        fixed_seconds: The time that does not depend on the run's length, such as startup.
        validation_seconds: The time of one validation, including its checkpoint.
        step_time_fraction: The fraction of the remaining time that goes to steps. The rest is a reserve for work whose
            time is not known separately.
    """

    step_seconds: float
    fixed_seconds: float = 0
    validation_seconds: float = 0
    step_time_fraction: float = 1

    @classmethod
    def from_hardware(cls, hardware: Hardware, budget_seconds: float) -> CostModel:
        """Estimate the times of ``dino-unet`` from the encoder's speed. If that is unknown, no steps fit."""
        step_cost_in_pixels = BF16_STEP_COST_IN_PIXELS if hardware.has_bf16 else FP32_STEP_COST_IN_PIXELS
        return cls(
            step_seconds=step_cost_in_pixels / hardware.encoding_rate if hardware.encoding_rate else math.inf,
            fixed_seconds=min(ESTIMATED_FIXED_SECONDS, budget_seconds / 2),
            step_time_fraction=1 - ENCODING_TIME_FRACTION,
        )

    @classmethod
    def from_timing_profile(cls, profile: TimingProfile, config: Config, elapsed_seconds: float = 0) -> CostModel:
        """Use the measured times of a job that has already spent ``elapsed_seconds``."""
        fixed_seconds = elapsed_seconds + profile.startup_seconds + FINALIZATION_SECONDS
        if config.score_train:
            fixed_seconds += profile.train_scoring_seconds
        periodic_checkpoint_overhead = profile.checkpoint_save_seconds / config.checkpoint_seconds
        return cls(
            step_seconds=profile.step_seconds * (1 + periodic_checkpoint_overhead),
            fixed_seconds=fixed_seconds,
            validation_seconds=profile.validation_seconds + profile.checkpoint_save_seconds,
        )

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> CostModel:
        """Use the mean step time that a run recorded up to ``checkpoint``."""
        step_seconds = checkpoint.step_seconds / checkpoint.step
        return cls(step_seconds, step_time_fraction=EXTENSION_STEP_TIME_FRACTION)

    def estimate_overhead_seconds(self, validation_count: int) -> float:
        return self.fixed_seconds + validation_count * self.validation_seconds

    def estimate_total_seconds(self, steps: int, validation_count: int) -> float:
        return self.estimate_overhead_seconds(validation_count) + steps * self.step_seconds / self.step_time_fraction

    def estimate_available_seconds(self, budget_seconds: float, validation_count: int = 0) -> float:
        """Return the part of ``budget_seconds`` that remains after the fixed time and the validations."""
        remaining_seconds = budget_seconds - self.estimate_overhead_seconds(validation_count)
        return max(remaining_seconds, MIN_AVAILABLE_FRACTION * budget_seconds)

    def estimate_steps(self, budget_seconds: float, validation_count: int = 0) -> float:
        """Return the unrounded number of steps that fit into ``budget_seconds``."""
        available_seconds = self.estimate_available_seconds(budget_seconds, validation_count)
        return self.step_time_fraction * available_seconds / self.step_seconds

    def choose_validation_count(self, budget_seconds: float) -> int:
        """Return the default number of validations, reduced if they would take too much of ``budget_seconds``."""
        default_count = get_validation_count(int(budget_seconds / self.step_seconds))
        affordable_count = int(MAX_VALIDATION_TIME_FRACTION * budget_seconds / self.validation_seconds)
        return max(1, min(default_count, affordable_count))

    def with_validation_interval(self, validate_every: int) -> CostModel:
        """Return a model whose step time includes the amortized time of one validation per ``validate_every`` steps."""
        return replace(self, step_seconds=self.step_seconds + self.validation_seconds / validate_every)


@dataclass(frozen=True)
class TimingProfile:
    """The times that ``profiling.profile_job`` measures on a job's workers.

    Attributes:
        profiling_seconds: The time that the measurement itself took.
        startup_seconds: The time before the first step, including the encoding of features that are not yet cached.
        process_warmup_seconds: The extra time of the first step, which is not spent again in the profiled process.
        step_seconds: The time of one training step.
        validation_seconds: The time of one validation.
        train_scoring_seconds: The time to score the training split.
        checkpoint_save_seconds: The time for which saving a checkpoint delays training.
    """

    profiling_seconds: float
    startup_seconds: float
    process_warmup_seconds: float
    step_seconds: float
    validation_seconds: float
    train_scoring_seconds: float
    checkpoint_save_seconds: float

    def estimate_total_seconds(self, job: Job) -> float:
        """Return the expected duration of a job whose steps are known, excluding the time already spent."""
        config = job.config
        validation_count = math.ceil(config.steps / config.validate_every)
        return CostModel.from_timing_profile(self, config).estimate_total_seconds(config.steps, validation_count)

    def fit_to_time_budget(self, job: Job, elapsed_seconds: float) -> Job:
        """Return ``job`` with the steps that fill its ``minutes``, of which ``elapsed_seconds`` are already spent."""
        config = job.config
        assert config.minutes
        budget_seconds = 60 * config.minutes
        cost_model = CostModel.from_timing_profile(self, config, elapsed_seconds)
        has_explicit_interval = config.validate_every != PLACEHOLDER_STEPS
        if has_explicit_interval:
            cost_model = cost_model.with_validation_interval(config.validate_every)
            validation_count = 1  # Only the final validation is not amortized.
        else:
            validation_count = cost_model.choose_validation_count(budget_seconds)
        steps = max(1, round(cost_model.estimate_steps(budget_seconds, validation_count)))
        validate_every = config.validate_every if has_explicit_interval else math.ceil(steps / validation_count)

        total_seconds = cost_model.estimate_total_seconds(steps, validation_count)
        if total_seconds > OVERRUN_WARNING_FACTOR * budget_seconds:
            overhead_seconds = cost_model.estimate_overhead_seconds(validation_count)
            logger.warning(
                f"minutes={config.minutes:g} is too short: startup, feature extraction and validation alone take "
                f"{format_duration(overhead_seconds)}. The run will take about {format_duration(total_seconds)}."
            )
        return with_expected_seconds(job.with_steps(steps, validate_every), total_seconds)


def with_expected_seconds(job: Job, seconds: float) -> Job:
    """Return ``job`` with ``seconds`` recorded as its expected duration."""
    return replace(job, base_info=job.base_info.model_copy(update={"expected_seconds": round(seconds, 1)}))
