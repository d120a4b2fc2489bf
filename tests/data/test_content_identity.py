"""Tests that splitting and preparing data depend on the content of its files."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import segcore
from segcore.storage import LocalPath
from tests.fixtures.samples import save_image, write_raw_dataset


def count_train_pixels(source):
    return segcore.inspect(source)["splits"]["train"]["pixels"]


def swap_classes_0_and_2(mask_path):
    """Rewrite an uncompressed mask without changing its file size or modification time."""
    status = mask_path.stat()
    mask = np.array(Image.open(mask_path))
    save_image(mask_path, np.where(mask == 255, mask, 2 - mask), compress_level=0)
    os.utime(mask_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert mask_path.stat().st_size == status.st_size


def test_identical_images_are_assigned_to_same_split(photos):
    for role in ("images", "masks"):
        for path in list(photos.glob(f"{role}/*")):
            save_image(path.with_name(f"again-{path.stem}.bmp"), Image.open(path))
    summary = segcore.inspect(photos)
    assert summary["duplicates"] == []
    assert summary["splits"]["val"]["images"] % 2 == 0


@pytest.mark.parametrize("image_count", [2, 3])
@pytest.mark.parametrize("first_seed", range(0, 24, 3))
def test_tiny_dataset_gets_train_and_val_splits(tmp_path, image_count, first_seed):
    source = write_raw_dataset(tmp_path / "in", {"a": image_count}, first_seed=first_seed)
    splits = segcore.prepare(source, "out").splits
    assert splits["train"].images + splits["val"].images == image_count


def test_changed_masks_are_detected_despite_same_size_and_mtime(photos):
    for path in photos.glob("masks/*"):
        Image.open(path).save(path, compress_level=0)
    original_pixels = count_train_pixels(photos)
    assert original_pixels["class 2"] != original_pixels["class 0"]
    copy = Path(shutil.copytree(photos, "copy"))
    for directory in (copy, photos):
        for path in directory.glob("masks/*"):
            swap_classes_0_and_2(path)
        assert count_train_pixels(directory)["class 0"] == original_pixels["class 2"]


def test_unchanged_source_is_not_read_again(photos, monkeypatch):
    segcore.inspect(photos)
    filenames = []
    read = LocalPath.read

    def record_read(path, *arguments):
        filenames.append(path.name)
        return read(path, *arguments)

    monkeypatch.setattr(LocalPath, "read", record_read)
    segcore.inspect(photos)
    assert [name for name in filenames if name.endswith(".png")] == []


def test_touched_source_is_not_prepared_again(photos, cache):
    segcore.inspect(photos)
    (photos / "images/000.png").touch()
    segcore.inspect(photos)
    assert len(list(cache.glob("prepared/*/"))) == 1


def test_shards_passed_as_source_are_reported(data, photos):
    notes = segcore.prepare([data, photos], "out").notes
    assert any("prepared images keep" in note for note in notes)


def test_shards_inside_source_are_reported(data, photos):
    shutil.copytree(data, photos / "earlier")
    notes = segcore.prepare(photos, "out").notes
    assert any("prepared data in earlier" in note for note in notes)
