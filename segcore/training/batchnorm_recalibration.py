"""Recomputes BatchNorm's running statistics with dropout disabled.

Dropout increases the variance of its output in training only. A BatchNorm layer after it therefore divides by too large
a standard deviation at inference, and in a deep network these errors multiply.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd


def has_batchnorm_after_dropout(network: nn.Module) -> bool:
    """Return whether a BatchNorm layer follows an active dropout layer, in the order of module registration."""
    is_after_dropout = False
    for module in network.modules():
        if isinstance(module, _DropoutNd) and module.p:
            is_after_dropout = True
        elif isinstance(module, _BatchNorm) and is_after_dropout:
            return True
    return False


@torch.no_grad()
def recalibrate_batchnorm(network: nn.Module, batches: Iterable[Tensor], should_stop: Callable[[], bool]) -> bool:
    """Set the running statistics to their means over ``batches``, and leave ``network`` in training mode.

    No gradient depends on the running statistics, so this does not affect further training.

    Returns:
        False if ``should_stop`` returned True before a batch. The previous statistics are then restored.
    """
    saved_buffers = [buffer.clone() for buffer in network.buffers()]
    network.train()  # The layers of a frozen encoder stay in evaluation mode, and are not recalibrated.
    norms = [module for module in network.modules() if isinstance(module, _BatchNorm) and module.training]
    saved_momenta = [norm.momentum for norm in norms]
    network.eval()
    try:
        for norm in norms:
            norm.train()
            norm.reset_running_stats()
        for batch_count, batch in enumerate(batches, 1):
            if should_stop():
                for buffer, saved_buffer in zip(network.buffers(), saved_buffers, strict=True):
                    buffer.copy_(saved_buffer)
                return False
            for norm in norms:
                norm.momentum = 1 / batch_count  # This makes the running statistics a cumulative average.
            network(batch)
        return True
    finally:
        for norm, momentum in zip(norms, saved_momenta, strict=True):
            norm.momentum = momentum
        network.train()
