"""Concatenation, BatchNorm, ReLU and a convolution as one operator, for training dense networks on a CPU.

The result equals that of the separate modules. The operator saves only its inputs for the backward pass, and all the
layers of a dense block share those. The modules would save two copies of the concatenation for each layer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# BatchNorm's threads accumulate into adjacent rows of one array. Unless a row fills whole cache lines, false sharing
# makes them ten times slower. The channels are therefore padded with zeros to a multiple of this.
CHANNEL_ALIGNMENT = 16


def can_fuse(x: Tensor, norm: nn.Module) -> bool:
    """Return whether this is eager training on a CPU. A GPU has cuDNN, and ``torch.compile`` fuses the modules."""
    return type(norm) is nn.BatchNorm2d and norm.training and x.is_cpu and not torch.compiler.is_compiling()


def apply_fused_norm_relu_conv(features: Sequence[Tensor], norm: nn.BatchNorm2d, convolution: nn.Conv2d) -> Tensor:
    """Return ``convolution(relu(norm(cat(features))))``, and update the running statistics of ``norm``.

    ``convolution`` must have an odd kernel size and no bias.
    """
    assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else convolution.weight.dtype
    padding = -norm.num_features % CHANNEL_ALIGNMENT
    kernel = F.pad(convolution.weight.to(dtype), (0, 0, 0, 0, 0, padding)).contiguous(memory_format=torch.channels_last)
    scale = F.pad(norm.weight, (0, padding))
    shift = F.pad(norm.bias, (0, padding))
    running_mean = F.pad(norm.running_mean, (0, padding))
    running_var = F.pad(norm.running_var, (0, padding))
    features = [feature.to(dtype) for feature in features]

    output = _FusedNormReluConvFunction.apply(norm, running_mean, running_var, scale, shift, kernel, *features)

    norm.running_mean.copy_(running_mean[: norm.num_features])
    norm.running_var.copy_(running_var[: norm.num_features])
    norm.num_batches_tracked += 1
    return output


class _FusedNormReluConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        norm: Any,
        running_mean: Tensor,
        running_var: Tensor,
        scale: Tensor,
        shift: Tensor,
        kernel: Tensor,
        *features: Tensor,
    ) -> Tensor:
        x = _concatenate_and_pad(features, len(scale))
        normalized, mean, invstd = torch.native_batch_norm(
            x, scale, shift, running_mean, running_var, training=True, momentum=norm.momentum, eps=norm.eps
        )
        ctx.save_for_backward(mean, invstd, scale, shift, kernel, *features)
        return F.conv2d(normalized.relu_(), kernel, padding=kernel.shape[2] // 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        mean, invstd, scale, shift, kernel, *features = ctx.saved_tensors

        # Recompute the convolution's input from the saved batch statistics.
        x = _concatenate_and_pad(features, len(scale))
        activations = torch.native_batch_norm(
            x, scale * invstd, shift, mean, torch.ones_like(mean), training=False, momentum=0, eps=0
        )[0].relu_()

        grad_activations, grad_kernel = _compute_convolution_gradients(grad_output, activations, kernel)
        torch.ops.aten.threshold_backward(grad_activations, activations, 0, grad_input=grad_activations)
        del activations
        grad_x, grad_scale, grad_shift = torch.ops.aten.native_batch_norm_backward(
            grad_activations, x, scale, None, None, mean, invstd, train=True, eps=0, output_mask=[True, True, True]
        )
        channel_counts = [feature.shape[1] for feature in features]
        grad_features = grad_x[:, : sum(channel_counts)].split(channel_counts, dim=1)
        return None, None, None, grad_scale, grad_shift, grad_kernel, *grad_features


def _concatenate_and_pad(features: Sequence[Tensor], channel_count: int) -> Tensor:
    """Concatenate ``features`` in channels-last format, with zero channels appended up to ``channel_count``."""
    parts = [feature.permute(0, 2, 3, 1) for feature in features]
    padding = channel_count - sum(part.shape[3] for part in parts)
    if padding:
        parts.append(parts[0].new_zeros(*parts[0].shape[:3], padding))
    concatenated = torch.cat(parts, dim=3) if len(parts) > 1 else parts[0].contiguous()
    return concatenated.permute(0, 3, 1, 2)


def _compute_convolution_gradients(grad_output: Tensor, x: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``x`` and of ``kernel``."""
    kernel_size = kernel.shape[2]
    use_matmul = kernel_size > 1 and x.itemsize >= 4
    grad_x, grad_kernel, _ = torch.ops.aten.convolution_backward(
        grad_output,
        x,
        kernel,
        bias_sizes=None,
        stride=[1],
        padding=[kernel_size // 2],
        dilation=[1],
        transposed=False,
        output_padding=[0],
        groups=1,
        output_mask=[True, not use_matmul, False],
    )
    if use_matmul:
        grad_kernel = _compute_kernel_gradient_by_matmul(grad_output, x, kernel)
    return grad_x, grad_kernel


def _compute_kernel_gradient_by_matmul(grad_output: Tensor, x: Tensor, kernel: Tensor) -> Tensor:
    """Multiply ``x`` by shifted copies of ``grad_output``. For few output channels, it is up to 2× oneDNN's speed."""
    out_channels, in_channels, kernel_size, _ = kernel.shape
    padding = kernel_size // 2
    padded = F.pad(grad_output.permute(0, 2, 3, 1), (0, 0, padding, padding, padding, padding))
    windows = padded.unfold(1, kernel_size, 1).unfold(2, kernel_size, 1).movedim(3, -1)
    grad_kernel = x.new_zeros(kernel_size * kernel_size * out_channels, in_channels)
    for image_windows, image in zip(windows, x.permute(0, 2, 3, 1), strict=True):
        grad_kernel.addmm_(image_windows.reshape(-1, len(grad_kernel)).T, image.reshape(-1, in_channels))
    return grad_kernel.view(kernel_size, kernel_size, out_channels, in_channels).flip(0, 1).permute(2, 3, 0, 1)
