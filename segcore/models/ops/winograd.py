"""Convolution gradients with a quarter of the multiplications, for CPUs in fp32 (Lavin and Gray, 2016).

A 6×6 window of the output gradient determines one block of the input gradient: 4×4 for a 3×3 kernel, and 3×3 for a
4×4 kernel. Windows, blocks and kernels are transformed to 36 coordinates in which a convolution is an elementwise
product, so the sums over channels and over pixels become 36 matrix products.

The speedup comes from the input gradient and the kernel gradient sharing the transformed windows. The forward pass has
nothing to share, so it uses PyTorch's convolution. The gradients differ from PyTorch's by a relative error near 1e-5.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MIN_CHANNELS = 32  # With fewer channels, transforming the windows costs more than it saves.
MIN_BATCH_PIXELS = 768  # With fewer pixels in a batch, transforming the kernel costs more than it saves.
BLOCKS_PER_THREAD = 192  # A chunk of this size stays in the CPU cache from one matrix product to the next.

_WINDOW_SIZE = 6
_COORDINATE_COUNT = _WINDOW_SIZE**2
# Blocks and kernels are treated as polynomials, which are evaluated at these points and at infinity.
_INTERPOLATION_POINTS = (0, 1, -1, 2, -2)
# This matrix, with each row divided by its divisor, recovers a polynomial's coefficients from those six values.
_INTERPOLATION_MATRIX = [
    [4, 0, -5, 0, 1, 0],
    [0, 4, 4, -1, -1, 0],
    [0, -4, 4, 1, -1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_DIVISORS = (4, 6, 6, 24, 24, 1)


def should_use_winograd(x: Tensor, kernel: Tensor) -> bool:
    """Return whether the convolution of ``x`` with ``kernel`` needs gradients that this module computes faster."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or not torch.is_grad_enabled():
        return False
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and x.requires_grad
        and kernel.shape[2] in (3, 4)
        and min(kernel.shape[:2]) >= MIN_CHANNELS
        and x.numel() // x.shape[1] >= MIN_BATCH_PIXELS
    )


class WinogradConv2dFunction(torch.autograd.Function):
    """A function that returns ``convolve(x)``, and computes its gradients with the Winograd algorithm.

    ``convolve`` must apply ``kernel`` and ``bias``, preserve the size, and pad the top and the left by one pixel.
    """

    @staticmethod
    def forward(ctx: Any, convolve: Callable[[Tensor], Tensor], x: Tensor, kernel: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(x, kernel)
        return convolve(x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor, Tensor, Tensor | None]:
        grad_x, grad_kernel = _compute_gradients(grad_output, *ctx.saved_tensors)
        grad_bias = grad_output.sum(dim=(0, 2, 3)) if ctx.needs_input_grad[3] else None
        return None, grad_x, grad_kernel, grad_bias


def _compute_gradients(grad_output: Tensor, x: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``x`` and of ``kernel``."""
    out_channels, in_channels, kernel_size, _ = kernel.shape
    height, width = x.shape[2:]
    block_size = _WINDOW_SIZE + 1 - kernel_size
    window_transform, block_transform, kernel_transform = _build_transforms(kernel_size)

    bottom = -height % block_size
    right = -width % block_size
    padded_x = _pad_channels_last(x, 0, bottom, right)
    grad_padded_x = padded_x.new_empty(padded_x.shape)
    padded_grad_output = _pad_channels_last(grad_output, kernel_size - 2, bottom + 1, right + 1)
    blocks = _unfold_tiles(padded_x, block_size, block_size)
    grad_blocks = _unfold_tiles(grad_padded_x, block_size, block_size)
    windows = _unfold_tiles(padded_grad_output, _WINDOW_SIZE, block_size)

    transformed_kernel = _transform_tiles(kernel_transform, kernel.permute(2, 3, 0, 1))
    grad_transformed_kernel = torch.zeros_like(transformed_kernel)
    for chunk in _iter_chunk_slices(*blocks.shape[2:5]):
        transformed_windows = _transform_tiles(window_transform, windows[chunk])
        products = (transformed_windows @ transformed_kernel).view(_COORDINATE_COUNT, -1)
        grad_blocks[chunk] = (block_transform.T @ products).view(grad_blocks[chunk].shape)
        grad_transformed_kernel.baddbmm_(transformed_windows.mT, _transform_tiles(block_transform, blocks[chunk]))

    grad_x = grad_padded_x[:, :height, :width].contiguous().permute(0, 3, 1, 2)
    grad_kernel = kernel_transform.T @ grad_transformed_kernel.view(_COORDINATE_COUNT, -1)
    grad_kernel = grad_kernel.view(kernel_size, kernel_size, out_channels, in_channels).permute(2, 3, 0, 1)
    return grad_x, torch.empty_like(kernel).copy_(grad_kernel)  # The copy has the memory format of `kernel`.


@cache
def _build_transforms(kernel_size: int) -> list[Tensor]:
    """Return the matrices that transform a flattened window, block and kernel to the 36 coordinates."""
    window_matrix = torch.tensor(_INTERPOLATION_MATRIX, dtype=torch.float64)
    block_matrix = _build_evaluation_matrix(_WINDOW_SIZE + 1 - kernel_size)
    # The backward pass convolves with the flipped kernel.
    kernel_matrix = _build_evaluation_matrix(kernel_size).flip(1) / torch.tensor(_DIVISORS)[:, None]
    return [torch.kron(matrix, matrix).float() for matrix in (window_matrix, block_matrix, kernel_matrix)]


def _build_evaluation_matrix(term_count: int) -> Tensor:
    """Return the ``[6, term_count]`` matrix that evaluates a polynomial at the interpolation points and at infinity."""
    rows = [[point**power for power in range(term_count)] for point in _INTERPOLATION_POINTS]
    rows.append([0] * (term_count - 1) + [1])
    return torch.tensor(rows, dtype=torch.float64)


def _transform_tiles(transform: Tensor, tiles: Tensor) -> Tensor:
    """Transform ``tiles`` of shape ``[size, size, ..., C]`` to shape ``[36, tile count, C]``."""
    return (transform @ tiles.reshape(transform.shape[1], -1)).view(_COORDINATE_COUNT, -1, tiles.shape[-1])


def _pad_channels_last(images: Tensor, top_left: int, bottom: int, right: int) -> Tensor:
    """Permute ``images`` from ``[N, C, H, W]`` to ``[N, H, W, C]``, and pad them with zeros."""
    images = images.permute(0, 2, 3, 1)
    if top_left or bottom or right:
        return F.pad(images, (0, 0, top_left, right, top_left, bottom))
    return images


def _unfold_tiles(images: Tensor, size: int, stride: int) -> Tensor:
    """Return a view of ``[N, H, W, C]`` images as tiles, shape ``[size, size, N, tile rows, tile columns, C]``."""
    return images.unfold(1, size, stride).unfold(2, size, stride).permute(4, 5, 0, 1, 2, 3)


def _iter_chunk_slices(image_count: int, row_count: int, column_count: int) -> Iterator[tuple[slice, ...]]:
    """Yield indices into the result of ``_unfold_tiles``. Each selects several images, or several rows of one image."""
    rows_per_chunk = max(BLOCKS_PER_THREAD * torch.get_num_threads() // column_count, 1)
    images_per_chunk = max(rows_per_chunk // row_count, 1)
    for first_image in range(0, image_count, images_per_chunk):
        image_slice = slice(first_image, first_image + images_per_chunk)
        for first_row in range(0, row_count, rows_per_chunk):
            yield slice(None), slice(None), image_slice, slice(first_row, first_row + rows_per_chunk)
