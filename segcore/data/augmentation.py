"""Augments an image together with its mask.

Scaling, cropping, flips and rotation are combined into one affine warp, which reads only the pixels that it needs.
The order of the random draws is part of a run's reproducibility, so it must not change.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from segcore.config.sections import AugmentSettings
from segcore.data.dataset import SplitDataset
from segcore.data.object_sampling import compute_rare_class_mask
from segcore.data.shards import Sample
from segcore.errors import UserError
from segcore.labels import IGNORE_INDEX

_RGB_TO_GRAY_MATRIX = np.array([[0.299, 0.587, 0.114]] * 3)
_MAX_OPENCV_BANDS = 4
_MIN_CLASS_FRACTION = 1e-3  # This bounds the copy-paste weight of a very rare class.
_PASTE_SEARCH_STRIDE = 4
# A required point lies in this central fraction of each crop side. It is below 1 / √2, to allow for any rotation.
_REQUIRED_POINT_RANGE = 0.7

CustomAugmentation = Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class CropTransform:
    """The geometry of a crop. ``x_fraction`` and ``y_fraction`` go from 0 at the top left to 1 at the bottom right."""

    scale: float
    x_fraction: float
    y_fraction: float
    flip_horizontal: bool
    flip_vertical: bool = False
    rotate_90: bool = False
    rotation_degrees: float = 0


class CopyPasteSampler:
    """Draws the source samples of copy-paste augmentation.

    Args:
        samples: The training samples.
        pixel_counts: The number of pixels of each class.
        rare_below: A class is rare if its pixel count is below this multiple of the mean count.
    """

    def __init__(self, samples: SplitDataset, pixel_counts: list[int], rare_below: float) -> None:
        self.samples = samples
        self.class_count = len(pixel_counts)
        fractions = np.array(pixel_counts) / sum(pixel_counts)
        is_rare = compute_rare_class_mask(pixel_counts, rare_below)
        # The weight of a label is its inverse frequency if it is rare, and zero otherwise.
        self.rarity_weights = np.zeros(IGNORE_INDEX + 1)
        self.rarity_weights[: self.class_count] = is_rare / np.maximum(fractions, _MIN_CLASS_FRACTION)

    def sample_source(self, rng: np.random.Generator) -> tuple[Sample, float] | None:
        """Return a random sample and the ``x_fraction`` of one of its rare pixels, or None if it has no such pixel."""
        sample = self.samples[int(rng.integers(len(self.samples)))]
        labels = sample.mask[::_PASTE_SEARCH_STRIDE, ::_PASTE_SEARCH_STRIDE]
        column_weights = self.rarity_weights[labels].sum(axis=0)
        if not column_weights.any():
            return None
        column = rng.choice(len(column_weights), p=column_weights / column_weights.sum())
        return sample, (column + 0.5) / len(column_weights)


@dataclass(frozen=True)
class Augmenter:
    """Writes randomly augmented crops into preallocated arrays.

    Attributes:
        settings: The ``augment`` section of the config.
        fill_color: The value of each band outside the image, where the label is ``IGNORE_INDEX``.
        paste_sampler: The source of pasted pixels. It is required if ``settings.paste_share`` is positive.
        custom_augmentation: A user function that is applied last.
    """

    settings: AugmentSettings
    fill_color: tuple[float, ...]
    paste_sampler: CopyPasteSampler | None = None
    custom_augmentation: CustomAugmentation | None = None

    def __call__(
        self,
        sample: Sample,
        rng: np.random.Generator,
        image: np.ndarray,
        mask: np.ndarray,
        corner: bool = False,
        required_point: tuple[int, int] | None = None,
    ) -> np.ndarray:
        """Fill ``image`` and ``mask`` with a random crop of ``sample``.

        Args:
            sample: The source image and mask.
            rng: The generator of this crop.
            image: The output image, shape ``[H, W, bands]``.
            mask: The output labels, shape ``[H, W]``.
            corner: Whether to crop one of the four corners, without scaling or ``settings.rotate``.
            required_point: The ``(x, y)`` of a pixel of ``sample`` that the crop should contain.

        Returns:
            The 2×3 matrix that maps ``(x, y, 1)`` in the crop to ``(x, y)`` in ``sample``.
        """
        settings = self.settings
        scale_draw, x_fraction, y_fraction, flip_draw, brightness_draw, saturation_draw = rng.random(6).tolist()
        # The optional augmentations use a separate stream, so that enabling one does not change the other draws.
        optional_rng = rng.spawn(1)[0]
        unscaled_draw, vertical_flip_draw, rotate_90_draw, angle_draw = optional_rng.random(4).tolist()

        transform = CropTransform(
            scale=settings.scale_min * (settings.scale_max / settings.scale_min) ** scale_draw,
            x_fraction=x_fraction,
            y_fraction=y_fraction,
            flip_horizontal=settings.flip and flip_draw < 0.5,
            flip_vertical=settings.flip_vertical and vertical_flip_draw < 0.5,
            rotate_90=settings.turn and rotate_90_draw < 0.5,
            rotation_degrees=settings.rotate * (2 * angle_draw - 1),
        )
        if corner or unscaled_draw < settings.unscaled_share:
            transform = replace(transform, scale=1, rotation_degrees=0)
        if required_point:
            transform = _move_crop_to_point(transform, required_point, sample.mask.shape, mask.shape)
        if corner:
            transform = replace(
                transform, x_fraction=round(transform.x_fraction), y_fraction=round(transform.y_fraction)
            )

        matrix = self._warp_sample(sample, transform, image, mask)
        if rng.random() < settings.paste_share:
            self._paste_rare_classes(transform, rng, image, mask)
        self._apply_color_jitter(image, 2 * brightness_draw - 1, 2 * saturation_draw - 1, optional_rng)
        self._apply_blur_and_noise(image, optional_rng)
        if self.custom_augmentation:
            self._apply_custom_augmentation(image, mask, optional_rng)
        return matrix

    def _warp_sample(self, sample: Sample, transform: CropTransform, image: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Warp ``sample`` into ``image`` and ``mask``, and return the matrix from crop to sample coordinates."""
        matrix, rows, columns = _compute_warp(transform, sample.mask.shape, mask.shape)
        # Copying the window loads it into the CPU cache sequentially. Otherwise the warp would stall on cache misses.
        source_image = sample.image[rows, columns].copy()
        source_mask = sample.mask[rows, columns].copy()

        output_size = mask.shape[::-1]
        linear = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        nearest = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        border = cv2.BORDER_CONSTANT
        if image.shape[2] == 3:
            cv2.warpAffine(source_image, matrix, output_size, image, linear, border, self.fill_color)
        else:
            for bands in _split_bands_for_opencv(image):
                fill_color = self.fill_color[bands]
                warped = cv2.warpAffine(source_image[..., bands], matrix, output_size, None, linear, border, fill_color)
                image[..., bands] = np.atleast_3d(warped)
        cv2.warpAffine(source_mask, matrix, output_size, mask, nearest, border, (IGNORE_INDEX,))

        matrix[:, 2] += (columns.start, rows.start)
        return matrix

    def _paste_rare_classes(
        self, transform: CropTransform, rng: np.random.Generator, image: np.ndarray, mask: np.ndarray
    ) -> None:
        """Paste the rare classes of another sample, at the same scale and height to preserve the perspective."""
        assert self.paste_sampler
        source = self.paste_sampler.sample_source(rng)
        if source is None:
            return
        source_sample, x_fraction = source
        flip_horizontal = self.settings.flip and rng.random() < 0.5
        source_transform = replace(transform, x_fraction=x_fraction, flip_horizontal=flip_horizontal)
        source_image = np.empty_like(image)
        source_mask = np.empty_like(mask)
        self._warp_sample(source_sample, source_transform, source_image, source_mask)
        is_rare = (self.paste_sampler.rarity_weights > 0)[source_mask]
        image[is_rare] = source_image[is_rare]
        mask[is_rare] = source_mask[is_rare]

    def _apply_color_jitter(
        self, image: np.ndarray, brightness_draw: float, saturation_draw: float, rng: np.random.Generator
    ) -> None:
        """Apply all color changes in place as one affine map of the bands. Both draws are between -1 and 1."""
        settings = self.settings
        if not (settings.brightness or settings.saturation or settings.contrast or settings.colour):
            return
        band_count = image.shape[2]
        matrix = np.eye(band_count)
        if band_count == 3:
            saturation = 1 + settings.saturation * saturation_draw
            matrix = saturation * matrix + (1 - saturation) * _RGB_TO_GRAY_MATRIX
        matrix *= 1 + settings.brightness * brightness_draw
        if settings.contrast or settings.colour:
            matrix *= 1 + settings.colour * rng.uniform(-1, 1, (band_count, 1))
            contrast = 1 + settings.contrast * rng.uniform(-1, 1)
            offsets = (1 - contrast) * matrix @ self.fill_color
            matrix = np.column_stack([contrast * matrix, offsets])
        if band_count == 3:
            cv2.transform(image, matrix, image)
        else:
            image *= matrix.diagonal().astype(np.float32)
            image += matrix[:, band_count:].sum(axis=1, dtype=np.float32)  # This is zero without an offset column.

    def _apply_blur_and_noise(self, image: np.ndarray, rng: np.random.Generator) -> None:
        """Apply Gaussian blur and Gaussian noise in place, each with a probability of one half."""
        blur_sigma, noise_sigma = rng.uniform(-1, 1, 2) * (self.settings.blur, 255 * self.settings.noise)
        if blur_sigma > 0:
            for bands in _split_bands_for_opencv(image):
                image[..., bands] = np.atleast_3d(cv2.GaussianBlur(image[..., bands], (0, 0), blur_sigma))
        if noise_sigma > 0:
            noisy_image = image + rng.standard_normal(image.shape, np.float32) * np.float32(noise_sigma)
            image[:] = noisy_image.round().clip(0, 255) if image.dtype == np.uint8 else noisy_image

    def _apply_custom_augmentation(self, image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> None:
        assert self.custom_augmentation
        result = self.custom_augmentation(image.copy(), mask.copy(), rng)
        if not isinstance(result, tuple) or [np.shape(array) for array in result] != [image.shape, mask.shape]:
            raise UserError(
                "The custom augmentation must return a tuple (image, mask) of the sizes that it received: "
                f"{image.shape} and {mask.shape}."
            )
        new_image, new_mask = map(np.asarray, result)
        if new_image.dtype != image.dtype:
            raise UserError(
                f"The custom augmentation returned a {new_image.dtype} image, but must keep the dtype {image.dtype}."
            )
        if self.paste_sampler:
            class_count = self.paste_sampler.class_count
            if not np.isin(new_mask, [*range(class_count), IGNORE_INDEX]).all():
                raise UserError(
                    f"The custom augmentation returned labels that are neither classes (0 to {class_count - 1}) "
                    f"nor the ignore index ({IGNORE_INDEX})."
                )
        image[:] = new_image
        mask[:] = new_mask


def _move_crop_to_point(
    transform: CropTransform, point: tuple[int, int], source_shape: tuple[int, ...], crop_shape: tuple[int, ...]
) -> CropTransform:
    """Return ``transform`` with a position at which the crop contains ``point`` and does not leave the source.

    The random ``x_fraction`` and ``y_fraction`` of ``transform`` become the position of ``point`` within the crop.
    """
    crop_height, crop_width = crop_shape[::-1] if transform.rotate_90 else crop_shape

    def compute_fraction(draw: float, coordinate: int, source_length: int, crop_length: int) -> float:
        max_start = source_length * transform.scale - crop_length
        if max_start <= 0:  # The crop contains the whole axis at every position.
            return draw
        offset_in_crop = crop_length * (0.5 + _REQUIRED_POINT_RANGE * (draw - 0.5))
        start = (coordinate + 0.5) * transform.scale - offset_in_crop
        return min(max(start / max_start, 0), 1)

    x_fraction = compute_fraction(transform.x_fraction, point[0], source_shape[1], crop_width)
    y_fraction = compute_fraction(transform.y_fraction, point[1], source_shape[0], crop_height)
    return replace(transform, x_fraction=x_fraction, y_fraction=y_fraction)


def _compute_warp(
    transform: CropTransform, source_shape: tuple[int, ...], crop_shape: tuple[int, ...]
) -> tuple[np.ndarray, slice, slice]:
    """Return the matrix from crop to window coordinates, and the rows and columns of that window of the source."""
    if transform.rotate_90:
        crop_shape = crop_shape[::-1]  # The rotation is applied last, so start from the transposed shape.
    matrix = np.zeros((2, 3))
    window = [slice(None), slice(None)]
    # Row 0 of the matrix is x, which is axis 1 of the arrays.
    for row, axis, position_fraction, is_flipped in (
        (0, 1, transform.x_fraction, transform.flip_horizontal),
        (1, 0, transform.y_fraction, transform.flip_vertical),
    ):
        crop_length = crop_shape[axis]
        scaled_length = max(1, round(source_shape[axis] * transform.scale))
        scaled_start = round((scaled_length - crop_length) * position_fraction)
        stride = source_shape[axis] / scaled_length
        source_start = (scaled_start + 0.5) * stride - 0.5  # This aligns pixel centers, as resizing does.
        margin = 0
        if transform.rotation_degrees:
            margin = math.ceil(stride * (math.hypot(*crop_shape) - crop_length) / 2)
        window_start = max(int(source_start) - margin, 0)
        window_stop = int(source_start + crop_length * stride) + 2 + margin
        window[axis] = slice(window_start, window_stop)
        matrix[row, row] = stride
        matrix[row, 2] = source_start - window_start
        if is_flipped:
            matrix[row, row] = -stride
            matrix[row, 2] += stride * (crop_length - 1)

    height, width = crop_shape
    if transform.rotation_degrees:
        center = ((width - 1) / 2, (height - 1) / 2)
        matrix = matrix @ np.vstack([cv2.getRotationMatrix2D(center, transform.rotation_degrees, 1), (0, 0, 1)])
    if transform.rotate_90:
        matrix = matrix @ np.array([[0, 1, 0], [-1, 0, height - 1], [0, 0, 1]])
    return matrix, window[0], window[1]


def _split_bands_for_opencv(image: np.ndarray) -> list[slice]:
    return [slice(start, start + _MAX_OPENCV_BANDS) for start in range(0, image.shape[2], _MAX_OPENCV_BANDS)]
