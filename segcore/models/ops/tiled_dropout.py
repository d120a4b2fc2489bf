"""Dropout that draws few random numbers.

On a CPU, drawing one random number per element costs more than the preceding convolution. Instead, each call draws a
small pool of mask values, and tiles the full mask with windows at random offsets into that pool. Only the pool and the
offsets are saved for the backward pass.
"""

import math
from typing import Any

import torch
from torch import Tensor

POOL_SIZE = 2**16
WINDOW_SIZE = 2**9


def should_use_tiled_dropout(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling() and x.numel() > POOL_SIZE


def apply_tiled_dropout(x: Tensor, p: float) -> Tensor:
    """Zero each element of ``x``, shape ``[N, C, H, W]``, with probability ``p``, and divide the rest by ``1 - p``."""
    pool = ((torch.rand(POOL_SIZE) >= p) / (1 - p)).to(x.dtype)
    window_count = math.ceil(x.numel() / WINDOW_SIZE)
    offsets = torch.randint(POOL_SIZE - WINDOW_SIZE + 1, (window_count,))
    return _TiledDropoutFunction.apply(x, pool, offsets)


class _TiledDropoutFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pool: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(pool, offsets)
        pixels = x.permute(0, 2, 3, 1)
        windows = pool.unfold(0, WINDOW_SIZE, 1)[offsets]
        mask = windows.flatten()[: x.numel()].view(pixels.shape)
        return mask.mul_(pixels).permute(0, 3, 1, 2).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _TiledDropoutFunction.apply(grad_output, *ctx.saved_tensors), None, None
