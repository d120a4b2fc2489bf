"""Computes small weighted histograms without GPU synchronization and with little contention between atomic adds."""

import torch
from torch import Tensor

GPU_COPY_COUNT = 256
MAX_COUNTER_COUNT = 1 << 18


def sum_by_bin(values: Tensor, bins: Tensor, bin_count: int) -> Tensor:
    """Return the sum of ``values`` in each bin, shape ``[N, bin_count]``.

    ``values`` and the ``int64`` indices ``bins`` both have the shape ``[N, pixels]``. Adjacent pixels usually fall into
    the same bin, so a GPU would serialize their atomic adds. To avoid that, they are added to different copies of the
    histogram, which are then summed.
    """
    copy_count = 1 if values.is_cpu else max(min(GPU_COPY_COUNT, MAX_COUNTER_COUNT // bin_count), 1)
    if copy_count > 1:
        copy_indices = torch.arange(bins.shape[1], device=bins.device) % copy_count
        bins = torch.add(copy_indices, bins, alpha=copy_count)
    sums = values.new_zeros(len(values), bin_count * copy_count).scatter_add(1, bins, values)
    return sums.unflatten(1, (bin_count, copy_count)).sum(dim=2)
