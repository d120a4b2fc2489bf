"""A small, fast model: a MobileNetV2 that is truncated at stride 16, with a feature pyramid decoder.

The encoder follows Sandler et al., "MobileNetV2: Inverted Residuals and Linear Bottlenecks", 2018. The network has only
convolutions, activations, additions and bilinear upsampling, which ONNX Runtime runs in int8 and OpenCV DNN supports.
"""

from itertools import pairwise

from torch import Tensor, nn

from segcore.models.base import SegmentationModel
from segcore.models.layers import make_conv, make_conv_bn, make_conv_bn_relu, upsample_bilinear, upsample_logits
from segcore.models.pretrained import create_timm_model

MOBILE_ENCODER = "mobilenetv2_100.ra_in1k"
ENCODER_CHANNELS = (16, 24, 32, 96)  # These are the channel counts at strides 2, 4, 8 and 16.
MIN_WIDTH = 2


class MobileUNet(SegmentationModel):
    """An ImageNet-pretrained MobileNetV2 encoder, and a decoder that sums its levels from stride 16 to stride 4.

    Args:
        num_classes: The number of output channels.
        pretrained: Whether the encoder starts from its pretrained weights.
        width: The decoder's channel count at stride 4. It is doubled at stride 8, and tripled at stride 16.
        fine: Whether to add a decoder level with half of ``width`` at stride 2, for thin structures.
        bands: The number of input channels.
        download: If False, the pretrained weights are not loaded, for a caller that loads a checkpoint next.
    """

    size_multiple = 16

    def __init__(
        self,
        num_classes: int,
        pretrained: bool = True,
        width: int = 32,
        fine: bool = False,
        bands: int = 3,
        download: bool = True,
    ) -> None:
        super().__init__()
        if not width >= MIN_WIDTH:
            raise ValueError(f"width={width} must be at least {MIN_WIDTH}")
        backbone = create_timm_model(MOBILE_ENCODER, pretrained and download, in_chans=bands, num_classes=0)
        if pretrained and bands == 3:
            self.normalization = (list(backbone.pretrained_cfg["mean"]), list(backbone.pretrained_cfg["std"]))
        blocks = backbone.blocks
        self.encoder = nn.ModuleList(
            [
                nn.Sequential(backbone.conv_stem, backbone.bn1, blocks[0]),
                blocks[1],
                blocks[2],
                nn.Sequential(blocks[3], blocks[4]),
            ]
        )

        self.output_stride = 2 if fine else 4
        first_level = 0 if fine else 1
        widths = (width // 2, width, 2 * width, 3 * width)[first_level:]
        self.lateral = nn.ModuleList(
            make_conv_bn(make_conv(in_channels, out_channels, 1))
            for in_channels, out_channels in zip(ENCODER_CHANNELS[first_level:], widths, strict=True)
        )
        self.reduce = nn.ModuleList(
            make_conv_bn(make_conv(in_channels, out_channels, 1)) for out_channels, in_channels in pairwise(widths)
        )
        self.fuse = nn.ModuleList(make_conv_bn_relu(make_conv(channels, channels)) for channels in widths)
        self.head = nn.Conv2d(widths[0], num_classes, 1)

    def get_classifier(self) -> list[nn.Module]:
        return [self.head]

    def get_pretrained_encoder(self) -> nn.Module:
        return self.encoder

    def compute_logits(self, images: Tensor) -> Tensor:
        x = images
        features = []
        for stage in self.encoder:
            x = stage(x)
            features.append(x)
        features = features[-len(self.lateral) :]

        x = self.fuse[-1](self.lateral[-1](features[-1]))
        for level in reversed(range(len(self.reduce))):
            x = self.fuse[level](self.lateral[level](features[level]) + upsample_bilinear(self.reduce[level](x), 2))
        return upsample_logits(self.head(x), self.output_stride)
