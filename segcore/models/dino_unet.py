"""A small U-Net to which a vision transformer's features are added at 1/8 resolution.

The default encoder is DINOv2: Oquab et al., "DINOv2: Learning Robust Visual Features without Supervision", 2023.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segcore.models.base import CachedEncoderModel, EncoderFeatures
from segcore.models.layers import (
    ResidualBlock,
    make_conv,
    make_conv_bn,
    make_conv_bn_relu,
    pad_to_multiple,
    upsample_bilinear,
    upsample_logits,
)
from segcore.models.pretrained import (
    create_unloaded_encoder,
    create_vision_transformer,
    load_pretrained_encoder,
    select_attention_implementation,
)

DEFAULT_ENCODER = "vit_small_patch14_dinov2.lvd142m"
FEATURE_STRIDE = 8  # The encoder's features are added to the U-Net level that has this stride.
FULL_RESOLUTION_CHANNELS = 8
MIN_ZOOM = 0.1
MAX_ZOOM = 4
MIN_WINDOW = 32


class DinoUNet(CachedEncoderModel):
    """A three-level U-Net on the pixels, combined with the features of a vision transformer.

    Args:
        num_classes: The number of output channels.
        encoder: The name of a timm vision transformer.
        pretrained: Whether the encoder starts from its pretrained weights.
        width: The channel count at 1/4 resolution. It is doubled at 1/8 and, unless ``fine``, halved at 1/2.
        fine: Whether the decoder continues to full resolution, which preserves structures of one or two pixels.
            Otherwise it ends at 1/2 resolution, and the logits are upsampled.
        zoom: The scale factor of the encoder's input. The encoder's cost grows slightly faster than its square.
        window: The maximum side, in pixels, of the encoder's input. Larger inputs are split into equal windows.
        depths: The transformer blocks whose outputs are used, as fractions of the encoder's depth.
        dropout: The probability of dropping a whole channel of the encoder's features.
        bands: The number of input channels. The encoder receives the first three, and the U-Net receives all.
        download: If False, a pretrained encoder's weights are left zero, for a caller that loads them next.
    """

    encoder: Any
    feature_stride = FEATURE_STRIDE

    def __init__(
        self,
        num_classes: int,
        encoder: str = DEFAULT_ENCODER,
        pretrained: bool = True,
        width: int = 32,
        fine: bool = False,
        zoom: float = 1.0,
        window: int = 518,
        depths: Sequence[float] = (0.5, 0.75, 1.0),
        dropout: float = 0.1,
        bands: int = 3,
        download: bool = True,
    ) -> None:
        super().__init__()
        if not MIN_ZOOM <= zoom <= MAX_ZOOM:
            raise ValueError(f"zoom={zoom} must be between {MIN_ZOOM} and {MAX_ZOOM}")
        if not window >= MIN_WINDOW:
            raise ValueError(f"window={window} must be at least {MIN_WINDOW}")
        if not (depths and all(0 < depth <= 1 for depth in depths)):
            raise ValueError(f"depths={depths} must be a list of fractions that are above 0 and at most 1")

        if not pretrained:
            self.encoder = create_vision_transformer(encoder)
        elif download:
            self.encoder = load_pretrained_encoder(encoder)
        else:
            self.encoder = create_unloaded_encoder(encoder)
        self.normalization = (list(self.encoder.pretrained_cfg["mean"]), list(self.encoder.pretrained_cfg["std"]))
        self.patch_size = self.encoder.patch_embed.patch_size[0]
        self.zoom = zoom
        self.max_window_patches = max(window // self.patch_size, 1)
        self.dropout = dropout
        block_count = len(self.encoder.blocks)
        self.block_indices = sorted({max(round(depth * block_count), 1) - 1 for depth in depths})
        self.feature_channels = len(self.block_indices) * self.encoder.embed_dim
        self.label_stride = 1 if fine else 2
        self._build_unet(num_classes, bands, width, fine)

    def _build_unet(self, num_classes: int, bands: int, width: int, fine: bool) -> None:
        # The attribute names are checkpoint keys, and they refer to resolutions: `to_half` downsamples to 1/2,
        # `at_half` convolves at 1/2, and `from_quarter` projects the 1/4 level's channels before it is upsampled.
        half_width = 2 * (width // 2) if fine else width // 2
        eighth_width = 2 * width
        self.to_half = make_conv_bn_relu(make_conv(bands, half_width, stride=2))
        self.to_quarter = nn.Sequential(make_conv_bn_relu(make_conv(half_width, width, stride=2)), ResidualBlock(width))
        self.to_eighth = make_conv_bn_relu(make_conv(width, eighth_width, stride=2))
        # `narrow` is the MLP that projects the encoder's features to the channel count of the 1/8 level.
        self.narrow = nn.Sequential(
            nn.Linear(self.feature_channels, 2 * eighth_width), nn.GELU(), nn.Linear(2 * eighth_width, eighth_width)
        )
        self.at_eighth = ResidualBlock(eighth_width)
        self.from_eighth = make_conv_bn(make_conv(eighth_width, width, 1))
        self.at_quarter = make_conv_bn_relu(make_conv(width, width))
        self.from_quarter = make_conv_bn(make_conv(width, half_width, 1))
        self.at_half = make_conv_bn_relu(make_conv(half_width, half_width))
        self.full_size = FullResolutionBlock(half_width, FULL_RESOLUTION_CHANNELS, bands) if fine else None
        # `early_head` is a second classifier, on the 1/8 level, where rare classes are learned much sooner.
        self.early_head = nn.Conv2d(eighth_width, num_classes, 1)
        self.head = nn.Conv2d(FULL_RESOLUTION_CHANNELS if fine else half_width, num_classes, 1)

    def get_classifier(self) -> list[nn.Module]:
        return [self.early_head, self.head]

    def get_encoding_options(self) -> tuple[object, ...]:
        return self.zoom, self.max_window_patches, self.block_indices

    def compute_window_layout(self, side: int) -> tuple[int, int]:
        """Return the number of windows along an image side of ``side`` pixels, and the patch count of each window."""
        # This rounds `side * zoom / patch_size` in integer arithmetic, because `side` is symbolic in an ONNX export.
        patch_count: Any = (side * round(100 * self.zoom) + 50 * self.patch_size) // (100 * self.patch_size)
        patch_count = torch.sym_max(patch_count, 2)
        window_count = (patch_count + self.max_window_patches - 1) // self.max_window_patches
        return window_count, (patch_count + window_count - 1) // window_count

    def get_map_size(self, image_size: Sequence[int]) -> tuple[int, int]:
        height = math.prod(self.compute_window_layout(image_size[0]))
        width = math.prod(self.compute_window_layout(image_size[1]))
        return height, width

    def encode(self, images: Tensor) -> Tensor:
        window_rows, patch_rows = self.compute_window_layout(images.shape[2])
        window_columns, patch_columns = self.compute_window_layout(images.shape[3])
        window_height = patch_rows * self.patch_size
        window_width = patch_columns * self.patch_size

        rgb = images[:, :3] if images.shape[1] > 2 else torch.cat([images, images[:, :1]], dim=1)
        input_size = (window_rows * window_height, window_columns * window_width)
        rgb = F.interpolate(rgb, input_size, mode="bilinear", antialias=True)
        windows = rgb.reshape(-1, 3, window_rows, window_height, window_columns, window_width)
        windows = windows.permute(0, 2, 4, 1, 3, 5).reshape(-1, 3, window_height, window_width)

        select_attention_implementation(self.encoder, images.device)
        is_cpu_inference = images.is_cpu and not torch.is_grad_enabled() and not torch.compiler.is_exporting()
        window_batches = windows.split(1) if is_cpu_inference else [windows]
        tokens = torch.cat([self._extract_tokens(batch) for batch in window_batches])

        maps = tokens.reshape(-1, window_rows, window_columns, patch_rows, patch_columns, self.feature_channels)
        maps = maps.transpose(2, 3)
        return maps.reshape(-1, window_rows * patch_rows, window_columns * patch_columns, self.feature_channels)

    def _extract_tokens(self, windows: Tensor) -> Tensor:
        """Return the patch tokens of the selected blocks, shape ``[windows, patches, feature_channels]``."""
        block_outputs = self.encoder.forward_intermediates(
            windows, self.block_indices, norm=True, stop_early=True, output_fmt="NLC", intermediates_only=True
        )
        return torch.cat(block_outputs, dim=2)

    def forward(
        self, images: Tensor, features: EncoderFeatures | None = None, coarse: bool = False, maps: Tensor | None = None
    ) -> Tensor:
        """Return logits of the size of ``images``. The encoder runs only if ``features`` and ``maps`` are None.

        Args:
            images: The normalized images, shape ``[N, bands, H, W]``.
            features: If ``images`` are crops, the features of the frames that they were cropped from.
            coarse: Whether to divide the height and width of the logits by ``label_stride``.
            maps: The result of ``encode(images)``.
        """
        height, width = images.shape[-2:]
        if maps is None and features is not None:
            maps = features.maps
        if maps is None:
            encode = self.cached_encode or self.encode
            maps = encode(images)

        padded = pad_to_multiple(images, FEATURE_STRIDE)
        half = self.to_half(padded)
        quarter = self.to_quarter(half)
        x = self.to_eighth(quarter)

        grid = _make_sampling_grid(x, height, width, features)
        projected = self._project_features(maps).permute(0, 3, 1, 2).float()
        x = x + F.grid_sample(projected, grid, padding_mode="border", align_corners=False).to(x.dtype)

        eighth = self.at_eighth(x)
        x = self.at_quarter(upsample_bilinear(self.from_eighth(eighth), 2) + quarter)
        x = self.at_half(upsample_bilinear(self.from_quarter(x), 2) + half)
        if self.full_size is not None:
            x = self.full_size(x, padded)
        logits = self.head(x) + upsample_bilinear(self.early_head(eighth), FEATURE_STRIDE // self.label_stride)

        output_stride = self.label_stride if coarse else 1
        if output_stride < self.label_stride:
            logits = upsample_logits(logits, 2)
        return logits.narrow(2, 0, height // output_stride).narrow(3, 0, width // output_stride)

    def _project_features(self, maps: Tensor) -> Tensor:
        if self.training and self.dropout:
            channel_mask = F.dropout(torch.ones_like(maps[:, :1, :1]), self.dropout)
            maps = maps * channel_mask
        return self.narrow(maps)


class FullResolutionBlock(nn.Module):
    """The last decoder level: the upsampled 1/2 level, plus a 3×3 convolution (``near``) of the input images."""

    def __init__(self, in_channels: int, out_channels: int, bands: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(in_channels, out_channels, 2, stride=2, bias=False)
        self.near = make_conv(bands, out_channels)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor, images: Tensor) -> Tensor:
        return self.norm(self.up(x) + self.near(images)).relu_()


def _make_sampling_grid(level: Tensor, image_height: int, image_width: int, features: EncoderFeatures | None) -> Tensor:
    """Return the position in the encoder's maps of each cell of the 1/8 ``level``, as a ``grid_sample`` grid."""
    center_y = FEATURE_STRIDE * (torch.arange(level.shape[2], device=level.device) + 0.5)
    center_x = FEATURE_STRIDE * (torch.arange(level.shape[3], device=level.device) + 0.5)
    if features is not None:
        transform = features.crop_to_map[:, None, None]
        return transform[..., 0] * center_x[:, None] + transform[..., 1] * center_y[:, None, None] + transform[..., 2]
    coordinates = torch.meshgrid(center_x / image_width, center_y / image_height, indexing="xy")
    grid = torch.stack(coordinates, dim=2) * 2 - 1
    return grid.expand(level.shape[0], -1, -1, -1)
