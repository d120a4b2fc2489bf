"""Tests of ``mobile-unet``. ``test_registry.py`` covers the properties that it shares with every model."""

import pytest
import torch

from segcore import UserError, models
from segcore.models import pretrained


def test_model_without_download_does_not_access_weights(monkeypatch):
    monkeypatch.setattr(pretrained, "_find_cached_weights", None)
    assert models.create("mobile-unet", 3, download=False).normalization[0] == [0.485, 0.456, 0.406]


@pytest.mark.parametrize("band_count", [2, 5])
def test_pretrained_encoder_adapts_to_band_count(band_count):
    model = models.create("mobile-unet", 3, bands=band_count, fine=True).eval()
    assert model.normalization is None
    assert model(torch.zeros(1, band_count, 20, 30)).shape == (1, 3, 20, 30)


def test_encoder_license_is_permissive():
    assert pretrained.get_license(models.get_encoder_name("mobile-unet", {})) == "apache-2.0"


def test_width_below_minimum_raises_user_error():
    with pytest.raises(UserError, match="width=1 must be at least 2"):
        models.create("mobile-unet", 3, width=1, download=False)
