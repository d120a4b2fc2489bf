"""Resizes images identically in ``prepare``, training, prediction and the ONNX graph."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize ``[N, C, H, W]`` images to the height and width ``size``, with antialiased bilinear interpolation."""
    return F.interpolate(images, tuple(size), mode="bilinear", antialias=True)


def resize_pair(image: np.ndarray, mask: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Resize an ``[H, W, bands]`` image and its ``[H, W]`` mask to the height and width ``size``, keeping dtypes."""
    if mask.shape == size:
        return image, mask
    compute_dtype = np.uint8 if image.dtype == np.uint8 else np.float32
    batch = torch.from_numpy(image.astype(compute_dtype)).permute(2, 0, 1)[None]
    resized_image = resize_images(batch, size)[0].permute(1, 2, 0).contiguous().numpy()
    if image.dtype != np.float32:
        resized_image = resized_image.round().astype(image.dtype)
    return resized_image, cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
