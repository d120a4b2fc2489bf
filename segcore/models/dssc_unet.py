"""DSSC-UNet.

Kwon, Bae, Chung and Lim, "Semantic Segmentation by Using Down-Sampling and Subpixel Convolution: DSSC-UNet",
CMC 75(1), 2023, doi:10.32604/cmc.2023.033370. docs/papers.md explains how this implementation interprets the paper.
"""

import torch
from torch import Tensor, nn

from segcore.models.base import SegmentationModel
from segcore.models.layers import KERAS_NEGATIVE_SLOPE, SameConv, make_conv_bn_relu, make_conv_head, make_double_conv

STAGE_COUNT = 4


def split_by_parity(x: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Split each 2×2 block ``[[a, b], [c, d]]`` of ``x``, shape ``[N, C, H, W]``, into its four pixels.

    Returns:
        The concatenation of ``a`` and ``d``, shape ``[N, 2C, H/2, W/2]``, and the skip connection ``(b, c)``, each of
        shape ``[N, H/2, W/2, C]``.
    """
    blocks = x.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    # Strided slices would be slower than `unbind`: the gradient of each slice is a zero-filled tensor of the full size.
    even_rows, odd_rows = blocks.unbind(2)
    a, b = even_rows.unbind(3)
    c, d = odd_rows.unbind(3)
    return torch.cat([a, d], dim=3).permute(0, 3, 1, 2), (b, c)


def merge_by_parity(x: Tensor, skip: tuple[Tensor, Tensor]) -> Tensor:
    """Invert ``split_by_parity``. ``pixel_shuffle`` cannot, because it expects interleaved channels."""
    a, d = x.permute(0, 2, 3, 1).unflatten(3, (2, -1)).unbind(3)
    b, c = skip
    blocks = torch.stack([torch.stack([a, b], dim=3), torch.stack([c, d], dim=3)], dim=2)
    return blocks.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


class DSSCUNet(SegmentationModel):
    """A U-Net in which each stage passes half of its pixels to the next stage, and the other half to the decoder.

    Args:
        num_classes: The number of output channels.
        width: The channel count of the first stage. Each further stage doubles it.
        kernel: The kernel size. The paper's text says 3, and its parameter count implies 4.
        bands: The number of input channels.
    """

    size_multiple = 2**STAGE_COUNT

    def __init__(self, num_classes: int, width: int = 32, kernel: int = 3, bands: int = 3) -> None:
        super().__init__()
        self.encoder = nn.ModuleList()
        in_channels = bands
        for index in range(STAGE_COUNT):
            channels = width * 2**index
            self.encoder.append(make_double_conv(in_channels, channels, kernel, KERAS_NEGATIVE_SLOPE))
            in_channels = 2 * channels  # `split_by_parity` doubles the channel count.

        self.middle = make_conv_bn_relu(SameConv(in_channels, in_channels, kernel))

        self.decoder = nn.ModuleList()
        for _ in range(STAGE_COUNT):
            self.decoder.append(make_double_conv(in_channels, in_channels, kernel))
            in_channels //= 2  # `merge_by_parity` halves the channel count.

        self.head = make_conv_head(in_channels, width, num_classes, dropout=0)

    def get_classifier(self) -> list[nn.Module]:
        return [self.head[-1]]

    def compute_logits(self, images: Tensor) -> Tensor:
        x = images
        skips = []
        for stage in self.encoder:
            x, skip = split_by_parity(stage(x))
            skips.append(skip)
        x = self.middle(x)
        for stage in self.decoder:
            x = merge_by_parity(stage(x), skips.pop())
        return self.head(x)
