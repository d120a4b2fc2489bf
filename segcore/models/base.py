"""The base classes of all segmentation models."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from torch import Tensor, nn

from segcore.models.layers import pad_to_multiple


class SegmentationModel(nn.Module):
    """A network from ``[N, bands, H, W]`` images of any size to ``[N, classes, H, W]`` logits.

    A subclass sets ``size_multiple``, and implements ``compute_logits`` and ``get_classifier``.

    Attributes:
        size_multiple: ``forward`` pads the height and width to a multiple of this, and crops the logits back.
        label_stride: If above 1, ``forward(images, coarse=True)`` returns logits at this stride, for a cheaper loss.
        normalization: The per-band mean and standard deviation that a pretrained encoder expects, on a 0 to 1 scale.
    """

    size_multiple = 1
    label_stride = 1
    normalization: tuple[list[float], list[float]] | None = None
    _is_encoder_frozen = False

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return logits of the size of ``images``, whose height and width are multiples of ``size_multiple``."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        padded = pad_to_multiple(images, self.size_multiple)
        if padded is images:
            return self.compute_logits(images)
        return self.compute_logits(padded).narrow(2, 0, height).narrow(3, 0, width)

    def get_classifier(self) -> list[nn.Module]:
        """Return the layers that output class logits. Muon skips them, and ``init`` matches their rows by class."""
        raise NotImplementedError

    def get_pretrained_encoder(self) -> nn.Module | None:
        """Return the submodule that ``encoder_lr`` applies to, or None if the model has none."""
        return None

    def freeze_encoder(self) -> None:
        """Stop training the pretrained encoder's parameters and its BatchNorm statistics."""
        if encoder := self.get_pretrained_encoder():
            encoder.requires_grad_(False)
            self._is_encoder_frozen = True

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._is_encoder_frozen and (encoder := self.get_pretrained_encoder()):
            encoder.eval()
        return self


class EncoderFeatures(NamedTuple):
    """The encoder's features for a batch of crops.

    Attributes:
        maps: The feature maps, shape ``[N, h, w, C]``.
        crop_to_map: Affine transforms of shape ``[N, 2, 3]``, from a crop's ``(x, y, 1)`` in pixels to its map's
            ``(x, y)`` in ``grid_sample``'s range of -1 to 1.
    """

    maps: Tensor
    crop_to_map: Tensor


class CachedEncoderModel(SegmentationModel):
    """A model whose encoder features can be computed once for each image and then reused.

    Its ``forward`` also takes ``features``, the ``EncoderFeatures`` of crops, or ``maps``, the result of ``encode``.

    Attributes:
        feature_channels: The channel count of the maps that ``encode`` returns.
        feature_stride: The stride, in pixels, at which the decoder samples those maps.
        cached_encode: If set, ``forward`` calls it instead of ``encode``.
    """

    encoder: nn.Module
    feature_channels: int
    feature_stride: int
    cached_encode: Callable[[Tensor], Tensor] | None = None

    def get_pretrained_encoder(self) -> nn.Module:
        return self.encoder

    def encode(self, images: Tensor) -> Tensor:
        """Return ``[N, h, w, feature_channels]`` maps that cover ``images`` exactly."""
        raise NotImplementedError

    def get_map_size(self, image_size: Sequence[int]) -> tuple[int, int]:
        """Return the height and width of the map that ``encode`` returns for an image of ``image_size``."""
        raise NotImplementedError

    def get_encoding_options(self) -> tuple[object, ...]:
        """Return the values, other than the encoder's weights, that the result of ``encode`` depends on."""
        raise NotImplementedError


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """Return the trainable parameter count and the total count.

    As in Keras, the total includes frozen parameters and BatchNorm's running statistics.
    """
    trainable_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    total_count = sum(parameter.numel() for parameter in model.parameters())
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            total_count += buffer.numel()
    return trainable_count, total_count
