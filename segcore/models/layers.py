"""Layers and blocks that several model families share."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segcore.models.ops import tiled_dropout, winograd

KERAS_NEGATIVE_SLOPE = 0.3  # This is Keras's default for LeakyReLU. The DSSC-UNet paper specifies no slope.
INSTANCE_NORM_EPS = 1e-5


def pad_to_multiple(images: Tensor, multiple: int) -> Tensor:
    """Pad the bottom and the right of ``images`` to a multiple of ``multiple``, by replicating the edge pixels."""
    height, width = images.shape[-2:]
    bottom = (multiple - height % multiple) % multiple
    right = (multiple - width % multiple) % multiple
    if not torch.compiler.is_exporting() and bottom == right == 0:
        return images
    return F.pad(images, (0, right, 0, bottom), mode="replicate")


def upsample_bilinear(x: Tensor, factor: int) -> Tensor:
    return F.interpolate(x, scale_factor=factor, mode="bilinear")


def upsample_logits(logits: Tensor, factor: int) -> Tensor:
    """Upsample in fp32 and the contiguous memory format, which is fastest on a CPU when there are few channels."""
    return upsample_bilinear(logits.float().contiguous(), factor)


class SameConv(nn.Conv2d):
    """A convolution with "same" padding. As in TensorFlow, an even kernel pads one more pixel after than before."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, bias: bool = True) -> None:
        padding = kernel_size // 2 if kernel_size % 2 else 0
        super().__init__(in_channels, out_channels, kernel_size, padding=padding, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if winograd.should_use_winograd(x, self.weight):
            return winograd.WinogradConv2dFunction.apply(self._apply_convolution, x, self.weight, self.bias)
        return self._apply_convolution(x)

    def _apply_convolution(self, x: Tensor) -> Tensor:
        kernel_size = self.kernel_size[0]
        if kernel_size % 2 == 0:
            padding = kernel_size // 2
            x = F.pad(x, (padding - 1, padding, padding - 1, padding))
        return super().forward(x)


class InstanceNorm(nn.Module):
    """Affine instance normalization. It is faster than ``nn.InstanceNorm2d``, as it stays channels-last."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        centered = x - x.mean(dim=(2, 3), keepdim=True, dtype=torch.float32)
        variance = centered.square().mean(dim=(2, 3), keepdim=True)
        scale = self.weight[:, None, None] * (variance + INSTANCE_NORM_EPS).rsqrt()
        return torch.addcmul(self.bias[:, None, None], centered, scale).to(x.dtype)


class Dropout(nn.Dropout):
    """``nn.Dropout`` that uses the faster ``tiled_dropout`` operator for large tensors on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and 0 < self.p < 1 and tiled_dropout.should_use_tiled_dropout(x):
            return tiled_dropout.apply_tiled_dropout(x, self.p)
        return super().forward(x)


def should_skip_bias(x: Tensor) -> bool:
    """Return whether a convolution's bias costs extra passes over ``x``. oneDNN and ``torch.compile`` fuse it."""
    return x.is_cuda and not torch.compiler.is_compiling()


class ConvBatchNorm(nn.Sequential):
    """A convolution, followed by BatchNorm and any further modules.

    In training, BatchNorm subtracts the convolution's bias again, so the bias has a zero gradient and affects only the
    running mean. Where adding it and summing its gradient would take two passes over the activations, they are skipped.
    """

    def forward(self, x: Tensor) -> Tensor:
        convolution, norm, *remaining_modules = cast("list[Any]", self)
        has_redundant_bias = convolution.bias is not None and type(norm) is nn.BatchNorm2d and norm.training
        if not (has_redundant_bias and should_skip_bias(x)):
            return super().forward(x)
        x = norm(torch.func.functional_call(convolution, {"bias": None}, x))
        # `data` bypasses autograd's version check: it has saved the running mean, which the backward pass never reads.
        norm.running_mean.data.add_(convolution.bias.data, alpha=norm.momentum)
        for module in remaining_modules:
            x = module(x)
        return x


class ResidualBlock(nn.Sequential):
    """ResNet's basic block: two 3×3 convolutions and an identity shortcut."""

    def __init__(self, channels: int) -> None:
        super().__init__(make_conv_bn_relu(make_conv(channels, channels)), make_conv_bn(make_conv(channels, channels)))

    def forward(self, x: Tensor) -> Tensor:
        return (super().forward(x) + x).relu_()


def make_conv(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Conv2d:
    """Return a convolution without bias, padded so that it divides the input's height and width by ``stride``."""
    if stride == 1:
        return SameConv(in_channels, out_channels, kernel_size, bias=False)
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)


def make_conv_bn(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return ConvBatchNorm(convolution, nn.BatchNorm2d(convolution.out_channels))


def make_conv_bn_relu(convolution: nn.Conv2d | nn.ConvTranspose2d, negative_slope: float = 0) -> nn.Sequential:
    activation = nn.LeakyReLU(negative_slope, inplace=True) if negative_slope else nn.ReLU(inplace=True)
    return make_conv_bn(convolution).append(activation)


def make_double_conv(in_channels: int, out_channels: int, kernel_size: int, negative_slope: float = 0) -> nn.Sequential:
    """Return one U-Net stage: a convolution, BatchNorm and a ReLU, twice."""
    return nn.Sequential(
        make_conv_bn_relu(SameConv(in_channels, out_channels, kernel_size), negative_slope),
        make_conv_bn_relu(SameConv(out_channels, out_channels, kernel_size), negative_slope),
    )


def make_conv_head(in_channels: int, hidden_channels: int, num_classes: int, dropout: float) -> nn.Sequential:
    """Return the head of U-Net and DSSC-UNet: two 4×4 convolutions and a 1×1 classifier."""
    return nn.Sequential(
        SameConv(in_channels, hidden_channels, 4),
        nn.ReLU(inplace=True),
        Dropout(dropout),
        SameConv(hidden_channels, hidden_channels, 4),
        nn.ReLU(inplace=True),
        Dropout(dropout),
        nn.Conv2d(hidden_channels, num_classes, 1),
    )
