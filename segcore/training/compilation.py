"""``torch.compile``: the decision to use it, and the fallback when an automatic compilation fails."""

import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from segcore.errors import Failure, SegcoreError, summarize_error
from segcore.render.terminal import format_duration
from segcore.runtime.cuda_graph import MAX_QUEUED_STEPS, TIMED_STEP_COUNT
from segcore.training.distributed import ProcessGroup
from segcore.training.error_classification import is_out_of_memory, is_transient_error
from segcore.training.job import Job
from segcore.training.schedule import Schedule

logger = logging.getLogger(__name__)

BACKEND = "inductor"
# The decision is made this many steps into each crop stage, after its warm-up step, its capture and the timed steps.
DECISION_STEP = TIMED_STEP_COUNT + MAX_QUEUED_STEPS + 2
EXPECTED_TIME_SAVING_FRACTION = 0.2  # Compiling removes about this fraction of a step's time.
BASE_COMPILE_SECONDS = 30
COMPILE_SECONDS_PER_LAYER = 1.5


class CompilationError(Failure):
    """A step failed after segcore had enabled compilation automatically."""


def estimate_compile_seconds(network: nn.Module) -> float:
    layer_count = sum(parameter.ndim > 1 and parameter.requires_grad for parameter in network.parameters())
    return BASE_COMPILE_SECONDS + COMPILE_SECONDS_PER_LAYER * layer_count


def should_compile(network: nn.Module, eager_seconds: float) -> bool:
    """Return whether compiling saves more time than it takes, for GPU steps that total ``eager_seconds`` without it."""
    return EXPECTED_TIME_SAVING_FRACTION * eager_seconds > estimate_compile_seconds(network)


class Compiler:
    """Calls ``loss_function``, either compiled or eagerly.

    If the ``compile`` setting is unset, the decision is automatic, and is made once for each crop stage: a range of
    steps with one crop size. ``has_failed`` disables that, after a ``CompilationError`` in an earlier attempt.

    Attributes:
        is_enabled: Whether the next call is compiled.
        should_follow_schedule: If False, ``update`` does nothing, and the owner calls ``enable_if_beneficial`` itself.
    """

    def __init__(
        self,
        loss_function: Callable[..., Tensor],
        network: nn.Module,
        schedule: Schedule,
        group: ProcessGroup,
        has_failed: bool,
    ) -> None:
        self.is_enabled = bool(schedule.config.compile)
        self.should_follow_schedule = True
        self._is_automatic = schedule.config.compile is None and not has_failed
        self._loss_function = loss_function
        self._compiled_function: Callable[..., Tensor] | None = None
        self._network = network
        self._schedule = schedule
        self._group = group
        self._crop_size: tuple[int, int] | None = None
        self._stage_start_step = 0

    def __call__(self, *arguments: object) -> Tensor:
        if not self.is_enabled:
            return self._loss_function(*arguments)
        if not self._compiled_function:
            torch.compiler.reset()  # PyTorch compiles a function at most eight times, across all trials in a process.
            self._compiled_function = torch.compile(self._loss_function, backend=BACKEND, dynamic=False)
        return self._compiled_function(*arguments)

    def update(self, step: int, step_durations: Sequence[float]) -> bool:
        """Decide whether to compile from the latest GPU step times. Return True if compilation starts at ``step``."""
        if not (self._is_automatic and self.should_follow_schedule):
            return False
        crop_size = self._schedule.get_crop_size(step)
        if crop_size != self._crop_size:
            self._crop_size = crop_size
            self._stage_start_step = step
            self.reset()
        if step != self._stage_start_step + DECISION_STEP:
            return False
        eager_seconds = statistics.median(step_durations or [0]) * self._schedule.count_remaining_stage_steps(step)
        if self.enable_if_beneficial(eager_seconds) and self._group.is_rank_zero:
            logger.info(
                "Compiling the model: the remaining steps at this crop size would take "
                f"{format_duration(eager_seconds)} without compilation."
            )
        return self.is_enabled

    def reset(self) -> None:
        """Undo an automatic decision, because each crop size is compiled separately."""
        self.is_enabled = bool(self._schedule.config.compile)

    def enable_if_beneficial(self, eager_seconds: float) -> bool:
        """Decide whether to compile steps that total ``eager_seconds``. Return True if compilation starts.

        This is a collective operation: every worker must call it.
        """
        if not self._is_automatic:
            return False
        (self.is_enabled,) = self._group.all_reduce_any(should_compile(self._network, eager_seconds))
        return self.is_enabled

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Raise ``CompilationError`` for a failure of automatically compiled code.

        The block must include both the forward and the backward pass, because each is compiled when it first runs.
        """
        try:
            yield
        except Exception as error:
            is_unrelated = isinstance(error, SegcoreError) or is_out_of_memory(error) or _is_peer_failure(error)
            if is_unrelated or not (self._is_automatic and self.is_enabled):
                raise
            raise CompilationError(summarize_error(error)) from error


def _is_peer_failure(error: Exception) -> bool:
    return is_transient_error(error) and not isinstance(error, OSError)  # A missing compiler raises OSError.


def disable_compilation(job: Job, error: CompilationError) -> Job:
    """Return the job to retry. It resumes from the latest checkpoint, as the failed step may be partly applied."""
    logger.warning(f"torch.compile failed ({error}). Continuing without compilation.")
    return replace(job, has_compile_failed=True)
