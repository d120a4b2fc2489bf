"""Tests of the coarse logits of ``quick-unet``."""

import pytest
import torch
from torch.nn import functional as F

from segcore import models

pytestmark = pytest.mark.parametrize(("fine", "stride"), [(False, 4), (True, 2)])


def test_upsampled_coarse_logits_equal_full_logits(fine, stride):
    model = models.create("quick-unet", 3, fine=fine, coarse_loss=True).eval()
    images = torch.randn(1, 3, 64, 96)
    upsampled = F.interpolate(model(images, coarse=True), scale_factor=stride, mode="bilinear")
    torch.testing.assert_close(upsampled, model(images))


def test_coarse_logits_are_downscaled_by_label_stride(fine, stride):
    model = models.create("quick-unet", 3, fine=fine, coarse_loss=True).eval()
    assert model.label_stride == stride
    assert model(torch.randn(1, 3, 37, 53), coarse=True).shape[2:] == (37 // stride, 53 // stride)
