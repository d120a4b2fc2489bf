import numpy as np

from segcore.data.resolve import resolve_dataset
from segcore.distillation.image_filter import ImageFilter
from tests.fixtures.samples import make_block_mask, make_image_from_mask, save_image


def make_static_scene(seed):
    """Return the same background for every seed, with one small object, and the object's mask."""
    image = make_image_from_mask(make_block_mask(0, (96, 96)))
    mask = np.zeros((96, 96), np.uint8)
    mask[8 * seed : 8 * seed + 2, 40:43] = 1
    image[mask == 1] = 255
    return image, mask


def test_fixed_camera_excludes_only_identical_images(tmp_path):
    for seed, split in enumerate(["train"] * 4 + ["val"] * 2):
        image, mask = make_static_scene(seed)
        save_image(tmp_path / f"data/{split}/images/{seed}.png", image)
        save_image(tmp_path / f"data/{split}/masks/{seed}.png", mask)
    image_filter = ImageFilter(resolve_dataset(tmp_path / "data"))
    reasons = [image_filter.find_exclusion_reason(make_static_scene(seed)[0]) for seed in (0, 5, 9)]
    assert reasons == ["already_labeled", "held_out", None]
