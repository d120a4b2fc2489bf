import numpy as np
import pytest
from PIL import Image

from segcore import UserError
from segcore.distillation.sources import create_chunks, list_unlabeled_files
from segcore.storage import parse_storage_path
from tests.fixtures.samples import save_image
from tests.fixtures.videos import make_numbered_frames, read_frame_number, write_video

BLACK_IMAGE = np.zeros((8, 8, 3), np.uint8)


def list_files(path):
    return list_unlabeled_files([parse_storage_path(path)], parse_storage_path("runs"))


def load_images(path, frame_step=None):
    chunks, problems = create_chunks(list_files(path), frame_step)
    return [item for chunk in chunks for item in chunk.load(3, problems)], problems


@pytest.mark.parametrize(("frame_step", "expected_numbers"), [(None, list(range(10))), (4, [0, 4, 8])])
def test_video_is_subsampled_by_frame_step(tmp_path, frame_step, expected_numbers):
    items, _ = load_images(write_video(tmp_path / "clip.mp4", make_numbered_frames(10)), frame_step)
    assert [read_frame_number(item.image.pixels) for item in items] == expected_numbers


def test_corrupt_video_is_reported(tmp_path):
    (tmp_path / "clip.mp4").write_bytes(b"not a video")
    _, (problem,) = load_images(tmp_path)
    assert problem.startswith("clip.mp4: ")


def test_each_page_of_tiff_stack_is_one_image(tmp_path):
    path = save_image(tmp_path / "stack.tif", BLACK_IMAGE, save_all=True, append_images=[Image.fromarray(BLACK_IMAGE)])
    items, _ = load_images(path)
    assert [item.name for item in items] == ["stack.tif#1", "stack.tif#2"]


def test_listing_excludes_storage_directory(tmp_path):
    save_image(tmp_path / "photo.png", BLACK_IMAGE)
    save_image(tmp_path / "runs/first/artifacts/predictions.png", BLACK_IMAGE)
    assert list(map(str, list_files(tmp_path))) == ["photo.png"]


def test_directory_without_images_raises_user_error(tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    with pytest.raises(UserError, match="contains no images or videos"):
        list_files(tmp_path)
