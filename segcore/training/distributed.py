"""Collective operations between the workers of a run, on top of ``torch.distributed``."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from segcore.config.schema import Config

MIN_BATCHNORM_BATCH_SIZE = 8  # By default, BatchNorm is synchronized if a GPU's micro-batch has fewer images.


def should_sync_batchnorm(config: Config, world_size: int) -> bool:
    if config.sync_batchnorm is not None:
        return config.sync_batchnorm
    micro_batch_size = config.batch_size // (world_size * config.accumulate)
    return micro_batch_size < MIN_BATCHNORM_BATCH_SIZE


class ProcessGroup:
    """The default process group, or a single worker if there is none. With one worker, every collective is a no-op."""

    def __init__(self) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        # Flags are reduced on the CPU, so that a control-flow decision never waits for a GPU.
        self._cpu_group: Any = None
        if self.world_size > 1 and dist.get_backend() != "gloo":
            self._cpu_group = dist.new_group(backend="gloo")

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum ``tensor`` over the workers in place, and return it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_any(self, *flags: bool) -> list[bool]:
        """Return, for each of ``flags``, whether it is True on any worker."""
        if self.world_size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts, group=self._cpu_group)
        return counts.bool().tolist()

    def broadcast_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, src=0)

    def convert_sync_batchnorm(self, network: nn.Module, config: Config, device: torch.device) -> None:
        """Convert ``network`` to SyncBatchNorm in place, if ``config`` requires it. PyTorch supports only GPUs."""
        if self.world_size > 1 and device.type == "cuda" and should_sync_batchnorm(config, self.world_size):
            nn.SyncBatchNorm.convert_sync_batchnorm(network)

    def wrap_ddp(self, network: nn.Module, device: torch.device) -> nn.Module:
        """Return ``network`` wrapped in ``DistributedDataParallel``, or unchanged if there is only one worker."""
        if self.world_size == 1:
            return network
        device_ids = [device] if device.type == "cuda" else None
        # `find_unused_parameters` also stops DDP from rebuilding its gradient buckets after the first step. That would
        # change the summation order, so a resumed run would not be bit-for-bit identical.
        ddp_network = nn.parallel.DistributedDataParallel(network, device_ids=device_ids, find_unused_parameters=True)
        ddp_network.broadcast_buffers = False  # PyTorch 2.14 renames the constructor's argument for this.
        return ddp_network
