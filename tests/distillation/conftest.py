import pytest

from tests.fixtures.samples import make_block_mask, make_image_from_mask, save_image

UNLABELED_COUNT = 48


@pytest.fixture(scope="session")
def unlabeled(tmp_path_factory):
    """Return a directory of images that resemble those of ``raw``, but are in none of its splits."""
    directory = tmp_path_factory.mktemp("unlabeled")
    for seed in range(1000, 1000 + UNLABELED_COUNT):
        save_image(directory / f"{seed}.png", make_image_from_mask(make_block_mask(seed), seed))
    return directory
