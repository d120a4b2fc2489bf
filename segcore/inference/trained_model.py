"""The model object that ``segcore.load`` returns."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, overload

import numpy as np
from PIL import Image
from torch import Tensor

from segcore.data.io.images import DecodedImage, convert_array, convert_pillow_image, decode_image
from segcore.errors import ImageDecodeError, UserError
from segcore.inference.loading import load_segmenter
from segcore.inference.segmenter import InferenceOptions, Segmenter
from segcore.inference.thresholding import LabelDecoder
from segcore.models import ModelFactory
from segcore.storage import StoragePath, StoragePathLike, parse_storage_path

ImageLike: TypeAlias = np.ndarray | Image.Image | StoragePathLike  # noqa: UP040
# `Sequence` would also match a `str`, which is one path, and `list[ImageLike]` would not match a `list[str]`.
ImageList = list[Any] | tuple[ImageLike, ...]


class TrainedModel:
    """A trained model that predicts from files, Pillow images and arrays.

    An array has the shape ``[H, W, bands]`` or ``[H, W]``, and the value range of the training images. Each method
    also accepts a list or tuple of images, and then returns a list.

    Attributes:
        segmenter: The network with its preprocessing. ``segmenter.network`` is the plain ``nn.Module``.
        spec: The model's name, classes and expected input.
        source_path: The run, sweep or checkpoint file from which the model was loaded.
        provenance_tensors: The checkpoint's record of the images that the weights were trained on.
    """

    def __init__(self, segmenter: Segmenter, source_path: StoragePath, provenance_tensors: dict[str, Tensor]) -> None:
        self.segmenter = segmenter
        self.spec = segmenter.spec
        self.source_path = source_path
        self.provenance_tensors = provenance_tensors

    @property
    def classes(self) -> list[str]:
        """The class names, by index."""
        return self.spec.names

    @overload
    def predict(
        self,
        image: ImageLike,
        *,
        threshold: float | None = ...,
        min_area: int = ...,
        tile: int | None = ...,
        flip: bool = ...,
        scales: Sequence[float] = ...,
    ) -> np.ndarray: ...

    @overload
    def predict(
        self,
        image: ImageList,
        *,
        threshold: float | None = ...,
        min_area: int = ...,
        tile: int | None = ...,
        flip: bool = ...,
        scales: Sequence[float] = ...,
    ) -> list[np.ndarray]: ...

    def predict(
        self,
        image: ImageLike | ImageList,
        *,
        threshold: float | None = None,
        min_area: int = 0,
        tile: int | None = None,
        flip: bool = False,
        scales: Sequence[float] = (1.0,),
    ) -> np.ndarray | list[np.ndarray]:
        """Predict the class of each pixel.

        Args:
            image: A path, a Pillow image or an array, or a list of them.
            threshold: With two classes, the minimum probability at which a pixel is the positive class. With more
                classes, a pixel whose highest probability is below it becomes 255. By default, the argmax is used.
            min_area: After ``threshold``, each 8-connected component with fewer pixels becomes the background class:
                with two classes the negative class, and 255 if no class is named as the background.
            tile: The size of overlapping tiles in pixels. By default, only images above 2.2 megapixels are tiled.
            flip: Whether to average with the prediction for the horizontally flipped image.
            scales: The resize factors over which predictions are averaged.

        Returns:
            Class indices as ``uint8 [H, W]``, with 255 for no-data pixels.

        Raises:
            UserError: An option is invalid, or an image is unreadable or does not match the training images.

        Example:
            >>> model = segcore.load("runs/first")
            >>> labels = model.predict("street.jpg")
            >>> class_name = model.classes[labels[0, 0]]
        """
        options = InferenceOptions(tile, flip, scales)
        label_decoder = LabelDecoder.from_spec(self.spec, threshold, min_area)
        self.segmenter.check_inference_options(options)
        return self._map_images(partial(self._compute_labels, options, label_decoder), image)

    @overload
    def probabilities(
        self, image: ImageLike, *, tile: int | None = ..., flip: bool = ..., scales: Sequence[float] = ...
    ) -> np.ndarray: ...

    @overload
    def probabilities(
        self, image: ImageList, *, tile: int | None = ..., flip: bool = ..., scales: Sequence[float] = ...
    ) -> list[np.ndarray]: ...

    def probabilities(
        self,
        image: ImageLike | ImageList,
        *,
        tile: int | None = None,
        flip: bool = False,
        scales: Sequence[float] = (1.0,),
    ) -> np.ndarray | list[np.ndarray]:
        """Predict the probability of each class at each pixel. The arguments and errors are those of ``predict``.

        Returns:
            Probabilities as ``float32 [classes, H, W]``, with NaN for no-data pixels.

        Example:
            >>> road_probability = model.probabilities("street.jpg")[model.classes.index("road")]
        """
        options = InferenceOptions(tile, flip, scales)
        self.segmenter.check_inference_options(options)
        return self._map_images(partial(self._compute_probabilities, options), image)

    @overload
    def confidence(
        self, image: ImageLike, *, tile: int | None = ..., flip: bool = ..., scales: Sequence[float] = ...
    ) -> np.ndarray: ...

    @overload
    def confidence(
        self, image: ImageList, *, tile: int | None = ..., flip: bool = ..., scales: Sequence[float] = ...
    ) -> list[np.ndarray]: ...

    def confidence(
        self,
        image: ImageLike | ImageList,
        *,
        tile: int | None = None,
        flip: bool = False,
        scales: Sequence[float] = (1.0,),
    ) -> np.ndarray | list[np.ndarray]:
        """Predict the highest class probability at each pixel. The arguments and errors are those of ``predict``.

        Returns:
            Probabilities as ``float32 [H, W]``, with NaN for no-data pixels.

        Example:
            >>> is_uncertain = model.confidence("street.jpg") < 0.6
        """
        options = InferenceOptions(tile, flip, scales)
        self.segmenter.check_inference_options(options)
        return self._map_images(lambda decoded: self._compute_probabilities(options, decoded).max(axis=0), image)

    def _compute_labels(
        self, options: InferenceOptions, label_decoder: LabelDecoder, image: DecodedImage
    ) -> np.ndarray:
        pixels = self.spec.adapt_image(image)
        if label_decoder.threshold is None:
            labels = self.segmenter.predict_labels([pixels], options)[0]
        else:
            labels = label_decoder(self.segmenter.predict_image_probabilities(pixels, options))
        return label_decoder.postprocess(labels.cpu().numpy(), image.nodata_mask)

    def _compute_probabilities(self, options: InferenceOptions, image: DecodedImage) -> np.ndarray:
        pixels = self.spec.adapt_image(image)
        probabilities = self.segmenter.predict_image_probabilities(pixels, options).cpu().numpy()
        if image.nodata_mask is None:
            return probabilities
        return np.where(image.nodata_mask, np.float32("nan"), probabilities)

    def _map_images(
        self, function: Callable[[DecodedImage], np.ndarray], images: ImageLike | ImageList
    ) -> np.ndarray | list[np.ndarray]:
        """Decode one image or each of a list, and apply ``function`` to it."""

        def process_image(image: ImageLike) -> np.ndarray:
            try:
                return function(_decode_input(image, self.spec.scaler.band_count))
            except (ImageDecodeError, OSError) as error:
                description = "the array" if isinstance(image, np.ndarray) else image
                raise UserError(f"Cannot use {description}: {error}.") from error

        if isinstance(images, list | tuple):
            return [process_image(image) for image in images]
        return process_image(images)


def load(
    run: StoragePathLike,
    *,
    weights: str = "best",
    model: str | ModelFactory | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> TrainedModel:
    """Load a run, a sweep or a checkpoint file. ``segcore.load`` documents the arguments."""
    segmenter, provenance_tensors = load_segmenter(
        run, weights=weights, model=model, device=device, precision=precision
    )
    return TrainedModel(segmenter, parse_storage_path(run), provenance_tensors)


def _decode_input(image: ImageLike, band_count: int) -> DecodedImage:
    if isinstance(image, Image.Image):
        return convert_pillow_image(image, keep_alpha=band_count == 4)
    if isinstance(image, str | os.PathLike | StoragePath):
        return decode_image(parse_storage_path(image).read(), band_count)
    has_unused_alpha = band_count == 3 and image.shape[2:] == (4,) and image.dtype in (np.uint8, np.uint16)
    return convert_array(image[..., :3] if has_unused_alpha else image)
