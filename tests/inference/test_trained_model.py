"""Tests of the predictions of a loaded model."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

import segcore
from segcore import UserError
from tests.fixtures.samples import (
    FAST_SETTINGS,
    SAMPLE_COLORS,
    make_block_mask,
    make_image_from_mask,
    save_image,
    write_raw_dataset,
)

NOISE_IMAGE = np.random.default_rng(0).integers(0, 256, (80, 96, 3), np.uint8)
EXIF_ROTATE_CLOCKWISE = 6


@pytest.fixture(scope="module")
def model(trained):
    return segcore.load(trained["run"])


@pytest.fixture(scope="module")
def model_12_bit(tmp_path_factory):
    """A model that was trained on 12-bit images, which are stored in 16-bit files."""
    directory = tmp_path_factory.mktemp("12-bit")
    root = write_raw_dataset(directory / "raw")
    for path in root.glob("*/images/*"):
        cv2.imwrite(str(path), cv2.imread(str(path)).astype(np.uint16) * 16)
    return segcore.load(segcore.train(data=root, storage=directory, steps=100, lr=1e-2, **FAST_SETTINGS)["run"])


@pytest.mark.parametrize("options", [{"flip": True}, {"scales": (0.75, 1, 1.5)}, {"tile": 32}], ids=str)
def test_inference_option_changes_prediction(model, options):
    assert (model.predict(NOISE_IMAGE, **options) != model.predict(NOISE_IMAGE)).any()


def test_flip_makes_prediction_equivariant_to_mirroring(model):
    mirrored_labels = model.predict(NOISE_IMAGE[:, ::-1], flip=True)
    np.testing.assert_array_equal(mirrored_labels[:, ::-1], model.predict(NOISE_IMAGE, flip=True))


@pytest.mark.parametrize("options", [{}, {"tile": 32}, {"flip": True}], ids=str)
class TestProbabilities:
    image = make_image_from_mask(make_block_mask(4), 4)

    def test_probabilities_sum_to_one(self, model, options):
        np.testing.assert_allclose(model.probabilities(self.image, **options).sum(axis=0), 1, atol=1e-5)

    def test_labels_are_argmax_of_probabilities(self, model, options):
        (labels,) = model.predict([self.image], **options)
        np.testing.assert_array_equal(labels, model.probabilities(self.image, **options).argmax(axis=0))

    def test_threshold_ignores_pixels_of_lower_confidence(self, model, options):
        probabilities = model.probabilities(self.image, **options)
        threshold = float(np.median(model.confidence(self.image, **options)))
        expected = np.where(probabilities.max(axis=0) < threshold, 255, probabilities.argmax(axis=0))
        np.testing.assert_array_equal(model.predict(self.image, threshold=threshold, **options), expected)


def test_16_bit_array_is_scaled_like_training_images(model_12_bit):
    mask = make_block_mask(99)
    assert (model_12_bit.predict(SAMPLE_COLORS[mask].astype(np.uint16) * 16) == mask).mean() > 0.9


def test_array_above_training_range_is_rejected(model_12_bit):
    with pytest.raises(UserError, match="4095"):
        model_12_bit.predict(SAMPLE_COLORS[make_block_mask(99)].astype(np.uint16) * 257)


def test_exif_orientation_is_applied_to_files_and_pillow_images(model_12_bit):
    mask = make_block_mask(99)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_CLOCKWISE
    path = save_image(Path("rotated.jpg"), np.rot90(make_image_from_mask(mask)), exif=exif, quality=98)
    labels = model_12_bit.predict(path)
    assert (labels == mask).mean() > 0.9
    np.testing.assert_array_equal(model_12_bit.predict(Image.open(path)), labels)
