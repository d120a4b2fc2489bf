"""A fast residual U-Net that computes mostly at 1/4 resolution and below. It is not from a paper."""

from itertools import pairwise

from torch import Tensor, nn

from segcore.models.base import SegmentationModel
from segcore.models.layers import (
    InstanceNorm,
    ResidualBlock,
    make_conv,
    make_conv_bn,
    make_conv_bn_relu,
    pad_to_multiple,
    upsample_bilinear,
    upsample_logits,
)


class QuickUNet(SegmentationModel):
    """Strided convolutions down to 1/32 resolution, additive skip connections up to 1/4, and bilinear upsampling.

    Args:
        num_classes: The number of output channels.
        width: The channel count at 1/4 resolution. It is doubled at 1/8, and quadrupled at 1/16 and 1/32.
        depth: The number of residual blocks in each encoder stage.
        fine: Whether to add a decoder level at 1/2 resolution, with ``width // 2`` channels, for thin structures.
        instance_norm: Whether the first two strided convolutions use instance normalization, which removes most
            lighting and contrast variation. Each tile is then normalized independently of the rest of its image.
        coarse_loss: Whether to train without the final upsampling, on one label per block, which is faster on a CPU.
        bands: The number of input channels.
    """

    size_multiple = 32

    def __init__(
        self,
        num_classes: int,
        width: int = 32,
        depth: int = 1,
        fine: bool = False,
        instance_norm: bool = False,
        coarse_loss: bool = False,
        bands: int = 3,
    ) -> None:
        super().__init__()
        self.fine = fine
        self.output_stride = 2 if fine else 4
        self.label_stride = self.output_stride if coarse_loss else 1
        stem_width = width // 2
        level_widths = [stem_width, width, 2 * width, 4 * width, 4 * width]

        self.stem = make_conv_bn_relu(make_conv(bands, stem_width, stride=2))
        self.encoder = nn.ModuleList()
        for in_channels, out_channels in pairwise(level_widths):
            downsample = make_conv_bn_relu(make_conv(in_channels, out_channels, stride=2))
            blocks = [ResidualBlock(out_channels) for _ in range(depth)]
            self.encoder.append(nn.Sequential(downsample, *blocks))
        if instance_norm:  # Replace the BatchNorm of the stem and of the first stage's strided convolution.
            self.stem[1] = InstanceNorm(stem_width)
            self.encoder.set_submodule("0.0.1", InstanceNorm(width))

        decoder_widths = level_widths if fine else level_widths[1:]
        # `narrow[i]` is a 1×1 convolution that projects level i + 1 to the channel count of level i.
        self.narrow = nn.ModuleList()
        for out_channels, in_channels in pairwise(decoder_widths):
            self.narrow.append(make_conv_bn(make_conv(in_channels, out_channels, 1)))
        self.decoder = nn.ModuleList()
        for channels in decoder_widths[:-1]:
            self.decoder.append(make_conv_bn_relu(make_conv(channels, channels)))
        self.head = nn.Conv2d(decoder_widths[0], num_classes, 1)

    def forward(self, images: Tensor, coarse: bool = False) -> Tensor:
        """Return logits of the size of ``images``. If ``coarse``, the size is divided by ``output_stride``."""
        if not coarse:
            return super().forward(images)
        height, width = images.shape[-2:]
        logits = self._compute_coarse_logits(pad_to_multiple(images, self.size_multiple))
        return logits[..., : height // self.output_stride, : width // self.output_stride]

    def get_classifier(self) -> list[nn.Module]:
        return [self.head]

    def compute_logits(self, images: Tensor) -> Tensor:
        return upsample_logits(self._compute_coarse_logits(images), self.output_stride)

    def _compute_coarse_logits(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        skips = [x] if self.fine else []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        for level in reversed(range(len(self.decoder))):
            x = upsample_bilinear(self.narrow[level](x), 2) + skips[level]
            x = self.decoder[level](x)
        return self.head(x)
