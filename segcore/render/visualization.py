"""Draws label maps as palette images, overlays and error maps, and arranges images in contact sheets.

Images are ``uint8`` RGB arrays ``[H, W, 3]``, and label maps are ``uint8`` arrays ``[H, W]``.
"""

import io
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw

from segcore.labels import IGNORE_INDEX, ClassInfo, build_palette, find_background_index, is_background
from segcore.render.fonts import get_pillow_font

PADDING = 6
LINE_HEIGHT = 22
SWATCH_SIDE = 15
OVERLAY_IMAGE_WEIGHT = 0.45
OVERLAY_LABEL_WEIGHT = 0.55
FALSE_NEGATIVE_COLOR = (0, 140, 255)
FALSE_POSITIVE_COLOR = (255, 130, 0)
OTHER_ERROR_COLOR = (235, 235, 235)
UNION_SMOOTHING_FRACTION = 0.005  # This fraction of the image area is added to the union of each class.
MIN_VISIBLE_ERROR_FRACTION = 0.001
ELLIPSIS = "..."

CaptionedImage = tuple[str, np.ndarray]


def encode_pillow_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def encode_pillow_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def convert_to_rgb8(image: np.ndarray) -> np.ndarray:
    """Convert an image that is scaled to 0..255 to 8-bit RGB, from its first three bands. Fewer bands are repeated."""
    if image.dtype == np.uint8:
        return image
    rgb = image.take(range(3), axis=2, mode="wrap")
    return np.ascontiguousarray(rgb.clip(0, 255).round(), np.uint8)


def resize_to_fit(pixels: np.ndarray, side: int, allow_upscale: bool = True) -> np.ndarray:
    """Resize an image or a label map so that its longer side has ``side`` pixels."""
    height, width = pixels.shape[:2]
    scale = side / max(height, width)
    if scale >= 1 and not allow_upscale:
        return pixels
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    is_downscaled_image = pixels.ndim == 3 and scale < 1
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if is_downscaled_image else cv2.INTER_NEAREST_EXACT)


def create_palette_image(labels: np.ndarray, classes: Sequence[ClassInfo]) -> Image.Image:
    """Return an image whose pixel values are ``labels``, and whose palette has the class colors."""
    image = Image.fromarray(labels)
    image.putpalette(build_palette(classes).tobytes())
    return image


def render_labels(labels: np.ndarray, classes: Sequence[ClassInfo]) -> np.ndarray:
    """Return ``labels`` as an RGB image in the class colors. Ignored pixels are black."""
    return cv2.LUT(cv2.cvtColor(labels, cv2.COLOR_GRAY2RGB), build_palette(classes)[None])


def render_overlay(image: np.ndarray, labels: np.ndarray, classes: Sequence[ClassInfo]) -> np.ndarray:
    """Blend the class colors of ``labels`` over ``image``, leaving the background class unchanged."""
    overlay = render_labels(labels, classes)
    cv2.addWeighted(image, OVERLAY_IMAGE_WEIGHT, overlay, OVERLAY_LABEL_WEIGHT, 0, dst=overlay)
    background_index = find_background_index([class_info.name for class_info in classes])
    if background_index is not None:
        cv2.copyTo(image, (labels == background_index).view(np.uint8), overlay)
    return overlay


def render_error_map(
    image: np.ndarray, ground_truth: np.ndarray, prediction: np.ndarray, class_index: int
) -> np.ndarray:
    """Mark the false negatives and false positives of one class on a gray ``image``. Other errors are white."""
    low_contrast_gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) // 2 + 32
    error_map = cv2.cvtColor(low_contrast_gray, cv2.COLOR_GRAY2RGB)
    is_error = _find_errors(ground_truth, prediction)
    error_map[is_error] = OTHER_ERROR_COLOR
    error_map[is_error & (ground_truth == class_index)] = FALSE_NEGATIVE_COLOR
    error_map[is_error & (prediction == class_index)] = FALSE_POSITIVE_COLOR
    return error_map


def select_error_class(
    ground_truth: np.ndarray, prediction: np.ndarray, classes: Sequence[ClassInfo], positive_class: int | None
) -> int:
    """Return the class for an error map: ``positive_class``, or else the foreground class that lowers the mIoU most.

    That is the class with the lowest IoU. The unions are smoothed, so that a few stray pixels do not select a class.
    """
    if positive_class is not None:
        return positive_class
    is_error = _find_errors(ground_truth, prediction)
    error_labels = np.concatenate([ground_truth[is_error], prediction[is_error]])
    error_counts = np.bincount(error_labels, minlength=len(classes))[: len(classes)]
    intersections = np.bincount(ground_truth[ground_truth == prediction], minlength=len(classes))[: len(classes)]
    iou_losses = error_counts / (error_counts + intersections + UNION_SMOOTHING_FRACTION * ground_truth.size)
    iou_losses[[is_background(class_info.name) for class_info in classes]] = -1
    return int(np.argmax(iou_losses))


def find_detail_window(ground_truth: np.ndarray, prediction: np.ndarray, side: int) -> tuple[slice, slice] | None:
    """Return a square around the largest error, or None unless the errors are too small to see in the whole image."""
    is_error = _find_errors(ground_truth, prediction)
    if not 0 < np.count_nonzero(is_error) < MIN_VISIBLE_ERROR_FRACTION * is_error.size:
        return None
    _, components = cv2.connectedComponents(is_error.view(np.uint8))
    coordinates = np.argwhere(components == np.bincount(components[is_error]).argmax())
    center = coordinates[len(coordinates) // 2]
    top, left = np.minimum(center - side // 2, np.array(is_error.shape) - side).clip(min=0).tolist()
    return slice(top, top + side), slice(left, left + side)


def _find_errors(ground_truth: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    return (ground_truth != prediction) & (ground_truth != IGNORE_INDEX)


def add_legend(image: np.ndarray, classes: Sequence[ClassInfo]) -> Image.Image:
    """Return ``image`` with the colors and names of ``classes`` below it."""
    return Image.fromarray(np.concatenate([image, _draw_legend(tuple(classes), image.shape[1])]))


@lru_cache(maxsize=256)
def _draw_legend(classes: tuple[ClassInfo, ...], width: int) -> np.ndarray:
    """Return the legend as RGB pixels. It is cached, because drawing text holds the GIL."""
    font = get_pillow_font(class_info.name for class_info in classes)
    positions = []
    left = PADDING
    top = PADDING
    for class_info in classes:
        entry_width = LINE_HEIGHT + int(font.getlength(class_info.name)) + 2 * PADDING
        if left > PADDING and left + entry_width > width:
            left = PADDING
            top += LINE_HEIGHT
        positions.append((left, top))
        left += entry_width

    legend = Image.new("RGB", (width, top + LINE_HEIGHT), "white")
    draw = ImageDraw.Draw(legend)
    for class_info, (left, top) in zip(classes, positions, strict=True):
        draw.rectangle((left, top, left + SWATCH_SIDE, top + SWATCH_SIDE), fill=class_info.colour, outline="#555")
        draw.text((left + LINE_HEIGHT - 2, top), class_info.name, fill="black", font=font)
    return np.asarray(legend)


def render_contact_sheet(
    rows: Sequence[Sequence[CaptionedImage]], classes: Sequence[ClassInfo], side: int = 360
) -> Image.Image:
    """Arrange captioned images in a grid above a legend. Each image is resized so that its longer side is ``side``."""
    resized_rows = [[(caption, resize_to_fit(image, side)) for caption, image in row] for row in rows]
    cell_width = max(image.shape[1] for row in resized_rows for _, image in row)
    row_heights = [max(image.shape[0] for _, image in row) + LINE_HEIGHT + PADDING for row in resized_rows]
    column_count = max(len(row) for row in rows)
    sheet = Image.new("RGB", (column_count * (cell_width + PADDING) + PADDING, sum(row_heights)), "white")
    font = get_pillow_font(caption for row in rows for caption, _ in row)
    draw = ImageDraw.Draw(sheet)
    top = 0
    for row, row_height in zip(resized_rows, row_heights, strict=True):
        for column_index, (caption, image) in enumerate(row):
            left = PADDING + column_index * (cell_width + PADDING)
            # A long caption loses its start, because the end of a path is its most specific part.
            caption = " ".join(caption.splitlines())
            while font.getlength(caption) > cell_width and len(caption) > len(ELLIPSIS) + 1:
                caption = ELLIPSIS + caption[len(ELLIPSIS) + 1 :]
            draw.text((left, top + 4), caption, fill="black", font=font)
            sheet.paste(Image.fromarray(image), (left, top + LINE_HEIGHT))
        top += row_height
    return add_legend(np.asarray(sheet), classes)


def build_comparison_row(
    caption: str,
    image: np.ndarray,
    ground_truth: np.ndarray,
    prediction: np.ndarray,
    classes: Sequence[ClassInfo],
    positive_class: int | None,
) -> list[CaptionedImage]:
    """Return a row for ``render_contact_sheet`` with the image, its ground truth, its prediction and an error map."""
    error_class = select_error_class(ground_truth, prediction, classes, positive_class)
    error_map = render_error_map(image, ground_truth, prediction, error_class)
    return [
        (caption, image),
        ("ground truth", render_labels(ground_truth, classes)),
        ("prediction", render_labels(prediction, classes)),
        (f"{classes[error_class].name}: FN blue, FP orange", error_map),
    ]
