"""Classifies errors in training: user errors that a setting causes, and transient errors that a retry may avoid."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import distributed as dist

from segcore.config.schema import Config
from segcore.errors import UserError


def is_transient_error(error: BaseException) -> bool:
    """Return whether another worker, the network, a disk or a GPU caused ``error``, rather than the code."""
    if isinstance(error, dist.DistError | torch.AcceleratorError | OSError):
        return True
    # When a worker is lost, Ray destroys the process group of the others, whose next collective raises ValueError.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(dist.distributed_c10d):
            return True
    return isinstance(error, RuntimeError) and bool(re.search(r"gloo|nccl|CUDA error", str(error), re.IGNORECASE))


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether ``error``, or an error that it wraps as ``torch.compile`` does, is a failed allocation."""
    if error is None:
        return False
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return True
    return is_out_of_memory(getattr(error, "inner_exception", error.__cause__))


def format_out_of_memory_message(config: Config) -> str:
    """Return an error message that names the settings which reduce the memory use of ``config``."""
    advice = f"Set accumulate={2 * config.accumulate}, which keeps batch_size={config.batch_size} and the checkpoints"
    if config.model.startswith(("sensenet", "fc-densenet")) and not config.save_memory:
        advice += ", or set save_memory=true"
    crop = config.to_flat_dict()["crop"]
    return f"Out of memory. {advice}. Alternatively, start a new run with a lower batch_size or crop (now {crop})."


@contextmanager
def translate_user_errors(config: Config) -> Iterator[None]:
    """Convert an error that a setting of ``config`` causes to a ``UserError`` that names the setting."""
    try:
        yield
    except (RuntimeError, MemoryError, ValueError) as error:
        if is_out_of_memory(error):
            raise UserError(format_out_of_memory_message(config)) from error
        if "more than 1 value per channel" in str(error):
            raise UserError(
                f"BatchNorm needs more than one value per channel. Increase crop or batch_size={config.batch_size}."
            ) from error
        raise
