"""SenseNet and FC-DenseNet, which are built from the same dense blocks.

SenseNet: Lodhi, Ullah, Imran, Imran and Kim, IEIE SPC 13(4), 2024, doi:10.5573/IEIESPC.2024.13.4.328.
FC-DenseNet: Jégou et al., arXiv:1611.09326.
docs/papers.md explains how this implementation interprets the papers.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from segcore.models.base import SegmentationModel
from segcore.models.layers import Dropout, SameConv
from segcore.models.ops import fused_norm_relu_conv

FC_DENSENET_STEM_CHANNELS = 48
BOTTLENECK_EXPANSION = 4  # A dense layer's 1×1 convolution has this many times `growth` output channels.


class NormReluConv(nn.Sequential):
    """BatchNorm, ReLU, a convolution and dropout, applied to the concatenation of the inputs.

    Attributes:
        lean: Whether CPU training uses the fused operator. False runs the separate modules, with their hooks.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, dropout: float) -> None:
        convolution = SameConv(in_channels, out_channels, kernel_size, bias=False)
        super().__init__(nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True), convolution, Dropout(dropout))
        self.lean = True

    def forward(self, *features: Tensor) -> Tensor:
        norm, _, convolution, dropout = cast("tuple[nn.BatchNorm2d, nn.ReLU, SameConv, Dropout]", self)
        if self.lean and fused_norm_relu_conv.can_fuse(features[0], norm):
            return dropout(fused_norm_relu_conv.apply_fused_norm_relu_conv(features, norm, convolution))
        return super().forward(torch.cat(features, dim=1) if len(features) > 1 else features[0])


class DenseLayer(nn.Module):
    """A layer that computes ``growth`` new channels from all the earlier feature maps of its block.

    Attributes:
        steps: The 1×1 bottleneck convolution, if ``has_bottleneck``, and the 3×3 convolution.
    """

    def __init__(self, in_channels: int, growth: int, has_bottleneck: bool, dropout: float) -> None:
        super().__init__()
        self.steps = nn.ModuleList()
        if has_bottleneck:
            self.steps.append(NormReluConv(in_channels, BOTTLENECK_EXPANSION * growth, 1, dropout))
            in_channels = BOTTLENECK_EXPANSION * growth
        self.steps.append(NormReluConv(in_channels, growth, 3, dropout))
        self.use_activation_checkpointing = False

    def forward(self, features: list[Tensor]) -> Tensor:
        if not (self.use_activation_checkpointing and self.training and torch.is_grad_enabled()):
            return self._compute_new_features(*features)
        if torch.compiler.is_compiling():  # A compiled graph updates the statistics once, even if it recomputes.
            return checkpoint(self._compute_new_features, *features, use_reentrant=False)
        return checkpoint(
            self._compute_new_features, *features, use_reentrant=False, context_fn=self._create_checkpoint_contexts
        )

    def _compute_new_features(self, *features: Tensor) -> Tensor:
        for step in self.steps:
            features = (step(*features),)
        return features[0]

    def _create_checkpoint_contexts(self) -> tuple[AbstractContextManager, AbstractContextManager]:
        """Return the contexts of the forward pass and of the recomputation."""
        return nullcontext(), self._restore_statistics_on_exit()

    @contextmanager
    def _restore_statistics_on_exit(self) -> Iterator[None]:
        """Undo the recomputation's update of BatchNorm's running statistics, which would count the batch twice."""
        saved_buffers = [buffer.clone() for buffer in self.buffers()]
        try:
            yield
        finally:
            for buffer, saved_buffer in zip(self.buffers(), saved_buffers, strict=True):
                buffer.data.copy_(saved_buffer)


class DenseBlock(nn.ModuleList):
    """Dense layers, each of which receives the block's input and the outputs of all earlier layers."""

    def __init__(self, in_channels: int, layer_count: int, growth: int, has_bottleneck: bool, dropout: float) -> None:
        super().__init__()
        for index in range(layer_count):
            self.append(DenseLayer(in_channels + index * growth, growth, has_bottleneck, dropout))

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """Return the output of each layer, shape ``[N, growth, H, W]``."""
        new_features: list[Tensor] = []
        for layer in self:
            new_features.append(layer(features + new_features))
        return new_features


class DenseUNet(SegmentationModel):
    """A U-Net whose encoder and decoder stages are dense blocks.

    Args:
        num_classes: The number of output channels.
        family: ``sensenet`` has a stem of ``2 * growth`` channels, a 1×1 convolution before each 3×3, and BatchNorm
            before each transposed convolution and the classifier. ``fc-densenet`` has a stem of 48 channels, and none
            of those layers.
        growth: The number of channels that each layer adds (k in the papers).
        blocks: The number of dense blocks in the encoder, and also in the decoder.
        layers: The layer count of those blocks (L): one integer, or one per block, from the highest resolution down.
        middle_layers: The layer count of the block between the encoder and the decoder (M).
        skip: ``bottleneck`` passes only the last layer of an encoder block to the decoder, as SenseNet does. ``full``
            passes the block's input and all of its layers, as FC-DenseNet does.
        dropout: The dropout probability after each convolution of a dense layer or a transition down.
        bands: The number of input channels.
    """

    def __init__(
        self,
        num_classes: int,
        family: Literal["sensenet", "fc-densenet"],
        growth: int,
        blocks: int,
        layers: int | Sequence[int],
        middle_layers: int,
        skip: Literal["bottleneck", "full"],
        dropout: float = 0.2,
        bands: int = 3,
    ) -> None:
        super().__init__()
        layer_counts = [layers] * blocks if isinstance(layers, int) else list(layers)
        if len(layer_counts) != blocks:
            raise ValueError(f"layers={layers} must be an integer, or a list of blocks={blocks} integers")
        if min(*layer_counts, middle_layers, growth) < 1:
            raise ValueError(f"layers={layers}, middle_layers={middle_layers} and growth={growth} must be positive")
        if skip not in ("bottleneck", "full"):
            raise ValueError(f"skip={skip} must be bottleneck or full")
        self.size_multiple = 2**blocks
        self.growth = growth
        self.skip = skip
        self.is_sensenet = family == "sensenet"

        channels = 2 * growth if self.is_sensenet else FC_DENSENET_STEM_CHANNELS
        self.stem = SameConv(bands, channels, 3, bias=False)
        self.encoder = nn.ModuleList()
        self.down = nn.ModuleList()  # The papers call these the transitions down.
        self.up = nn.ModuleList()  # The papers call these the transitions up.
        self.decoder = nn.ModuleList()

        skip_channels = []
        for layer_count in layer_counts:
            self.encoder.append(DenseBlock(channels, layer_count, growth, self.is_sensenet, dropout))
            channels += layer_count * growth
            skip_channels.append(growth if skip == "bottleneck" else channels)
            self.down.append(NormReluConv(channels, channels, 1, dropout))

        self.middle = DenseBlock(channels, middle_layers, growth, self.is_sensenet, dropout)
        channels = middle_layers * growth + (channels if self.is_sensenet else 0)

        for layer_count in reversed(layer_counts):
            upsample = nn.ConvTranspose2d(channels, channels, 3, stride=2, padding=1, output_padding=1, bias=False)
            self.up.append(self._add_preactivation(upsample))
            block_in_channels = channels + skip_channels.pop()
            self.decoder.append(DenseBlock(block_in_channels, layer_count, growth, self.is_sensenet, dropout))
            channels = layer_count * growth

        if not self.is_sensenet:
            channels += block_in_channels
        self.head = self._add_preactivation(nn.Conv2d(channels, num_classes, 1, bias=not self.is_sensenet))

    def _add_preactivation(self, convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
        """Return ``convolution`` in a sequence that, in SenseNet only, starts with BatchNorm and a ReLU."""
        if self.is_sensenet:
            return nn.Sequential(nn.BatchNorm2d(convolution.in_channels), nn.ReLU(inplace=True), convolution)
        return nn.Sequential(convolution)

    def get_classifier(self) -> list[nn.Module]:
        return [self.head[-1]]

    def compute_logits(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        skips = []
        for block, transition_down in zip(self.encoder, self.down, strict=True):
            features = [x, *block([x])]
            skips.append(features[-1:] if self.skip == "bottleneck" else features)
            x = F.max_pool2d(transition_down(*features), 2)

        outputs = self.middle([x])
        if self.is_sensenet:
            outputs = [x, *outputs]

        for transition_up, block in zip(self.up, self.decoder, strict=True):
            block_inputs = [transition_up(torch.cat(outputs, dim=1)), *skips.pop()]
            outputs = block(block_inputs)
        if not self.is_sensenet:
            outputs = block_inputs + outputs
        return self.head(torch.cat(outputs, dim=1))


def enable_activation_checkpointing(model: nn.Module) -> bool:
    """Make each dense layer recompute its activations in the backward pass. Return False if ``model`` has none."""
    layers = [module for module in model.modules() if isinstance(module, DenseLayer)]
    for layer in layers:
        layer.use_activation_checkpointing = True
    return bool(layers)
