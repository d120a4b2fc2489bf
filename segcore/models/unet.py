"""The U-Net that the DSSC-UNet paper uses as its baseline. ``dssc_unet.py`` has the citation."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segcore.models.base import SegmentationModel
from segcore.models.layers import KERAS_NEGATIVE_SLOPE, SameConv, make_conv_bn_relu, make_conv_head, make_double_conv

STAGE_COUNT = 4


class UNet(SegmentationModel):
    """A U-Net that downsamples with max pooling and upsamples with transposed convolutions.

    Args:
        num_classes: The number of output channels.
        width: The channel count of the first stage. Each further stage doubles it.
        kernel: The kernel size. The paper's text says 3, with 2×2 transposed convolutions, and its parameter count
            implies 4.
        dropout: The dropout probability after the head's two convolutions, which the paper does not specify.
        bands: The number of input channels.
    """

    size_multiple = 2**STAGE_COUNT

    def __init__(
        self, num_classes: int, width: int = 32, kernel: int = 3, dropout: float = 0.1, bands: int = 3
    ) -> None:
        super().__init__()
        stage_widths = [width * 2**index for index in range(STAGE_COUNT)]

        self.encoder = nn.ModuleList()
        in_channels = bands
        for channels in stage_widths:
            self.encoder.append(make_double_conv(in_channels, channels, kernel, KERAS_NEGATIVE_SLOPE))
            in_channels = channels

        self.middle = make_double_conv(in_channels, 2 * in_channels, kernel)
        in_channels *= 2

        self.decoder = nn.ModuleList()
        up_kernel = 2 if kernel % 2 else kernel
        for channels in reversed(stage_widths):
            convolution = SameConv(in_channels, channels, kernel)
            upsample = nn.ConvTranspose2d(channels, channels, up_kernel, stride=2, padding=up_kernel // 2 - 1)
            self.decoder.append(nn.Sequential(make_conv_bn_relu(convolution), make_conv_bn_relu(upsample)))
            in_channels = 2 * channels  # The skip connection is concatenated.

        self.head = make_conv_head(in_channels, width, num_classes, dropout)

    def get_classifier(self) -> list[nn.Module]:
        return [self.head[-1]]

    def compute_logits(self, images: Tensor) -> Tensor:
        x = images
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
            x = F.max_pool2d(x, 2)
        x = self.middle(x)
        for stage in self.decoder:
            x = torch.cat([stage(x), skips.pop()], dim=1)
        return self.head(x)
