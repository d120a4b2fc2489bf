"""Wraps a network with normalization, resizing, tiling and test-time augmentation.

Validation, evaluation, prediction and export all use ``Segmenter``, so they compute the same labels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product, zip_longest

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segcore.config.fields import MAX_SIDE
from segcore.data.io.tiff import Window
from segcore.data.resizing import resize_images
from segcore.errors import ImageDecodeError, UserError
from segcore.inference.tiling import (
    ScoreDecoder,
    ScoreObserver,
    TileScorer,
    argmax_labels,
    iter_blended_strips,
    stitch_tile_labels,
)
from segcore.runs.checkpoint_format import ModelSpec
from segcore.runtime.device import create_autocast

MAX_UNTILED_INFERENCE_PIXELS = 2_200_000  # A 1024×2048 Cityscapes image is just below this limit.
DEFAULT_TILE_SIZE = 768
MIN_TILE_SIZE = 32
MIN_SCALE = 0.1
MAX_SCALE = 4
MAX_PROBABILITY_COUNT = 500_000_000  # This limits C × H × W for one image whose probabilities are held in memory.


@dataclass(frozen=True)
class InferenceOptions:
    """Tiling and test-time augmentation. The class probabilities are averaged over all scales and flips.

    Attributes:
        tile: The tile size in pixels. If it is None, only images above ``MAX_UNTILED_INFERENCE_PIXELS`` are tiled.
        flip: Whether to also predict the horizontally flipped image.
        scales: The factors by which the image is resized.
    """

    tile: int | None = None
    flip: bool = False
    scales: Sequence[float] = (1.0,)

    def __post_init__(self) -> None:
        if self.tile is not None and not MIN_TILE_SIZE <= self.tile <= MAX_SIDE:
            raise UserError(
                f"tile={self.tile} is out of range: it must be between {MIN_TILE_SIZE} and {MAX_SIDE:,} pixels."
            )
        if not self.scales or not all(MIN_SCALE <= scale <= MAX_SCALE for scale in self.scales):
            raise UserError(
                f"scales={self.scales} is invalid: give one or more scales, each between {MIN_SCALE} and {MAX_SCALE}."
            )

    @property
    def is_single_pass(self) -> bool:
        """Whether each input needs one forward pass, so that there is nothing to average."""
        return len(self.scales) == 1 and not self.flip


DEFAULT_INFERENCE_OPTIONS = InferenceOptions()


def needs_tiles(size: Sequence[int]) -> bool:
    """Return whether a network input of ``size`` (height, width) is tiled by default."""
    return math.prod(size) > MAX_UNTILED_INFERENCE_PIXELS


class Segmenter(nn.Module):
    """Maps images to logits, probabilities or labels at the images' resolution.

    Images are ``[H, W, bands]``, and must already be scaled to 0..255 by ``spec.scaler``. In this class, ``inputs``
    are resized and normalized images ``[N, bands, h, w]``. Returned tensors are on the model's device.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec, network: nn.Module, precision: str = "fp32") -> None:
        super().__init__()
        self.spec = spec
        self.precision = precision
        self.network = network.to(memory_format=torch.channels_last)
        self.register_buffer("mean", 255 * torch.tensor(spec.mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(spec.std).view(1, -1, 1, 1), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def check_inference_options(self, options: InferenceOptions) -> None:
        """Raise ``UserError`` if ``options`` do not match how the model was trained."""
        if options.flip and not self.spec.allows_flip:
            raise UserError(
                "--flip averages over mirrored images, but this run was trained with augment.flip=false. "
                "Flipping could swap its left and right classes, so omit --flip."
            )

    def normalize(self, images: Tensor) -> Tensor:
        """Convert images ``[N, H, W, bands]`` to network inputs without resizing. The result is channels-last."""
        return (images.to(self.device, non_blocking=True).permute(0, 3, 1, 2) - self.mean) / self.std

    def preprocess_image(self, image: np.ndarray) -> Tensor:
        """Resize and normalize one image, and return it as a batch of shape ``[1, bands, h, w]``."""
        return self._preprocess_batch(torch.from_numpy(image[None].copy()))

    def forward(self, images: Tensor) -> Tensor:
        """Map images ``[N, H, W, bands]`` to logits ``[N, C, H, W]``. The ONNX export traces this method."""
        logits = self.network(self._preprocess_batch(images))
        return _resize_scores(logits, images.shape[1:3]) if self.spec.resize_spec else logits

    @torch.no_grad()
    def predict_labels(
        self,
        images: Sequence[np.ndarray],
        options: InferenceOptions = DEFAULT_INFERENCE_OPTIONS,
        observers: Sequence[ScoreObserver] = (),
    ) -> Tensor:
        """Return ``uint8`` labels ``[N, H, W]`` for ``images`` of equal size.

        ``observers`` is empty, or has a function for each image that receives its probabilities before resizing.
        """
        height, width = images[0].shape[:2]
        tile_size = self._select_tile_size((height, width), options)
        if tile_size and not self.spec.resize_spec:
            # Each tile is normalized separately, so a large image is never converted to float as a whole.
            scorers = [partial(self._score_image_tile, image, options) for image in images]
            return self._stitch_labels(scorers, (height, width), tile_size, observers)

        inputs = self._preprocess_batch(torch.from_numpy(np.stack(images)))
        if tile_size:
            scorers = [partial(self._score_input_tile, image_inputs[None], options) for image_inputs in inputs]
            labels = self._stitch_labels(scorers, inputs.shape[2:], tile_size, observers)
            return F.interpolate(labels[:, None], (height, width), mode="nearest-exact")[:, 0]
        scores = self._compute_scores(inputs, options)
        for observer, image_scores in zip(observers, scores, strict=False):
            observer(_convert_to_probabilities(image_scores, options), 0, 0)
        if self.spec.resize_spec:
            return _resize_and_argmax(scores.float(), (height, width))
        return argmax_labels(scores)

    def predict_image_probabilities(
        self, image: np.ndarray, options: InferenceOptions = DEFAULT_INFERENCE_OPTIONS
    ) -> Tensor:
        """Return ``float32`` probabilities ``[C, H, W]`` for one image."""
        return self.predict_probabilities([image], options)[0]

    @torch.no_grad()
    def predict_probabilities(
        self, images: Sequence[np.ndarray], options: InferenceOptions = DEFAULT_INFERENCE_OPTIONS
    ) -> Tensor:
        """Return ``float32`` probabilities ``[N, C, H, W]`` for ``images`` of equal size.

        Raises:
            ImageDecodeError: One image would have more than ``MAX_PROBABILITY_COUNT`` probabilities.
        """
        size = images[0].shape[:2]
        value_count = len(self.spec.classes) * math.prod(size)
        if value_count > MAX_PROBABILITY_COUNT:
            raise ImageDecodeError(
                f"its {value_count:,} class probabilities would exceed the limit of {MAX_PROBABILITY_COUNT:,}"
            )
        inputs = self._preprocess_batch(torch.from_numpy(np.stack(images)))
        is_resized = self.spec.resize_spec.get_output_size(size) != size

        if tile_size := self._select_tile_size(size, options):
            probabilities = self._predict_tiled_probabilities(inputs, tile_size, options)
            return F.interpolate(probabilities, size, mode="nearest-exact") if is_resized else probabilities
        scores = self._compute_scores(inputs, options).float()
        if is_resized:
            scores = _resize_scores(scores, size)
        return _convert_to_probabilities(scores, options)

    @torch.no_grad()
    def predict_strips(
        self,
        read_window: Callable[[Window], np.ndarray | None],
        size: Sequence[int],
        options: InferenceOptions,
        decode_probabilities: ScoreDecoder,
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Predict an image that is too large for memory, in horizontal strips.

        Args:
            read_window: Returns the scaled pixels of a window, or None if the window has only no-data pixels.
            size: The image's height and width.
            options: The tile size and test-time augmentation.
            decode_probabilities: Converts a tile's probabilities ``[C, h, w]`` to the output ``[..., h, w]``.

        Yields:
            The index of each strip's first row, and its output at the image's resolution.
        """
        shrink = self.spec.shrink
        input_height, input_width = self.spec.resize_spec.get_output_size(size)

        def score_tile(rows: slice, columns: slice) -> Tensor:
            image_rows = slice(rows.start * shrink, rows.stop * shrink)
            image_columns = slice(columns.start * shrink, columns.stop * shrink)
            pixels = read_window((image_rows, image_columns))
            if pixels is None:
                tile_height = min(rows.stop, input_height) - rows.start
                tile_width = min(columns.stop, input_width) - columns.start
                return torch.ones(len(self.spec.classes), tile_height, tile_width, device=self.device)
            return self._compute_scores(self.preprocess_image(pixels), options, force_softmax=True)[0]

        def decode_scores(scores: Tensor) -> Tensor:
            return decode_probabilities(_normalize_scores(scores))

        tile_size = options.tile or DEFAULT_TILE_SIZE
        strips = iter_blended_strips(score_tile, input_height, input_width, tile_size, self.device, decode_scores)
        for input_top, strip in strips:
            top = input_top * shrink
            upsampled = strip.cpu().numpy().repeat(shrink, axis=-2).repeat(shrink, axis=-1)
            yield top, upsampled[..., : size[0] - top, : size[1]]

    def _select_tile_size(self, image_size: Sequence[int], options: InferenceOptions) -> int | None:
        if options.tile:
            return options.tile
        return DEFAULT_TILE_SIZE if needs_tiles(self.spec.resize_spec.get_output_size(image_size)) else None

    def _preprocess_batch(self, images: Tensor) -> Tensor:
        if not self.spec.resize_spec:
            return self.normalize(images)
        pixels = images.to(self.device, non_blocking=True).permute(0, 3, 1, 2).float()
        pixels = resize_images(pixels, self.spec.resize_spec.get_output_size(images.shape[1:3]))
        return (pixels - self.mean) / self.std

    def _stitch_labels(
        self, scorers: Sequence[TileScorer], size: Sequence[int], tile_size: int, observers: Sequence[ScoreObserver]
    ) -> Tensor:
        height, width = size
        pairs = zip_longest(scorers, observers)
        return torch.stack(
            [stitch_tile_labels(score, height, width, tile_size, self.device, observer) for score, observer in pairs]
        )

    def _predict_tiled_probabilities(self, inputs: Tensor, tile_size: int, options: InferenceOptions) -> Tensor:
        height, width = inputs.shape[2:]
        probabilities = []
        for image_inputs in inputs.split(1):
            score_tile = partial(self._score_input_tile, image_inputs, options)
            strips = iter_blended_strips(score_tile, height, width, tile_size, self.device, _normalize_scores)
            probabilities.append(torch.cat([strip for _, strip in strips], dim=1))
        # torch.stack would copy a single image, which may be large.
        return torch.stack(probabilities) if len(probabilities) > 1 else probabilities[0][None]

    def _score_image_tile(self, image: np.ndarray, options: InferenceOptions, rows: slice, columns: slice) -> Tensor:
        return self._compute_scores(self.preprocess_image(image[rows, columns]), options, force_softmax=True)[0]

    def _score_input_tile(self, inputs: Tensor, options: InferenceOptions, rows: slice, columns: slice) -> Tensor:
        return self._compute_scores(inputs[..., rows, columns], options, force_softmax=True)[0]

    def _compute_scores(self, inputs: Tensor, options: InferenceOptions, force_softmax: bool = False) -> Tensor:
        """Return class scores ``[N, C, h, w]``: the sum of the probabilities over all scales and flips.

        A single pass returns its logits instead, which have the same argmax, unless ``force_softmax`` is set.
        """
        size = inputs.shape[2:]
        flips = (False, True) if options.flip else (False,)
        probability_sum = torch.zeros((), device=self.device)
        for scale, flip in product(options.scales, flips):
            scaled_inputs = inputs
            if scale != 1:
                scaled_inputs = resize_images(inputs, [max(1, round(side * scale)) for side in size])
            with create_autocast(self.device, self.precision):
                logits = self.network(scaled_inputs.flip(3)).flip(3) if flip else self.network(scaled_inputs)
            if scale != 1:
                logits = _resize_scores(logits.float(), size)
            if options.is_single_pass and not force_softmax:
                return logits
            probability_sum = probability_sum + logits.float().softmax(dim=1)
        return probability_sum


def _resize_scores(scores: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(scores, size, mode="bilinear")


def _convert_to_probabilities(scores: Tensor, options: InferenceOptions) -> Tensor:
    """Convert the output of ``_compute_scores``, ``[..., C, H, W]``, to ``float32`` probabilities."""
    scores = scores.float().contiguous()
    return scores.softmax(dim=-3) if options.is_single_pass else _normalize_scores(scores)


def _normalize_scores(scores: Tensor) -> Tensor:
    """Divide nonnegative scores ``[..., C, H, W]`` by their sum over the classes."""
    return scores / scores.sum(dim=-3, keepdim=True)


def _resize_and_argmax(scores: Tensor, size: Sequence[int]) -> Tensor:
    """Resize ``scores`` ``[N, C, h, w]`` to ``size``, and return their ``uint8`` argmax ``[N, H, W]``."""
    if not needs_tiles(size):
        return argmax_labels(_resize_scores(scores, size))
    # The classes are resized one at a time, because all of them at this size might not fit in memory.
    max_scores = _resize_scores(scores[:, :1], size)
    labels = torch.zeros_like(max_scores, dtype=torch.uint8)
    for class_index in range(1, scores.shape[1]):
        class_scores = _resize_scores(scores[:, class_index : class_index + 1], size)
        labels.masked_fill_(class_scores > max_scores, class_index)
        torch.maximum(max_scores, class_scores, out=max_scores)
    return labels[:, 0]
