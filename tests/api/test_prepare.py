"""The guarantees of ``segcore.prepare`` about its destination."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import segcore
from segcore import UserError
from segcore.data.manifest import Manifest
from segcore.data.prepare import builder
from segcore.storage import parse_storage_path
from tests.fixtures.samples import make_block_mask, read_prepared_samples, save_image, write_raw_dataset


def make_oversized_png():
    """Return the start of a PNG file whose header declares 30,000×30,000 pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 0)
    header_chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    return b"\x89PNG\r\n\x1a\n" + header_chunk + b"\0\0\0\1IDAT"


def truncate_file(path, stop):
    path.write_bytes(path.read_bytes()[:stop])


def test_all_invalid_files_are_reported_and_nothing_is_published():
    root = write_raw_dataset(Path("in")) / "train"
    (root / "masks/000.png").unlink()
    (root / "images/001.png").unlink()
    save_image(root / "masks/002.png", make_block_mask(0, (30, 30)))
    truncate_file(root / "images/003.png", 900)
    truncate_file(root / "masks/004.png", 0)
    (root / "images/005.png").write_bytes(make_oversized_png())
    truncate_file(save_image(root / "images/006.jpg", Image.open(root / "images/006.png")), -300)
    (root / "images/006.png").unlink()
    shutil.copy(root / "images/007.png", root / "images/007.bmp")

    with pytest.raises(UserError) as error:
        segcore.prepare("in", "out")

    for expected in [
        "000.png: it has no mask",
        "001.png: it has no image",
        "002.png: it is 40×48, and its mask is 30×30",
        "003.png: truncated",
        "004.png: the file is empty",
        "005.png: 30000×30000 is past",
        "006.jpg: truncated",
        "007.bmp",
    ]:
        assert expected in str(error.value)
    assert not Path("out").exists()


@pytest.fixture
def existing_manifest(data):
    """The manifest of the ``raw`` fixture's data, which is already prepared in ``out``."""
    shutil.copytree(data, "out")
    return Manifest.find(parse_storage_path("out"))


def test_preparing_same_data_again_returns_existing_manifest(raw):
    manifest = segcore.prepare(raw, "out")
    assert segcore.prepare(raw, "out") == manifest


def test_different_data_is_rejected_without_overwrite(existing_manifest):
    with pytest.raises(UserError, match="different data set"):
        segcore.prepare(write_raw_dataset(Path("other"), first_seed=50), "out")


def test_overwrite_deletes_only_obsolete_shards(existing_manifest):
    Path("out/shards/unrelated.parquet").write_text("not written by segcore")
    manifest = segcore.prepare(write_raw_dataset(Path("other"), first_seed=50), "out", overwrite=True)
    assert manifest.fingerprint != existing_manifest.fingerprint
    expected_files = {shard.file for split in manifest.splits.values() for shard in split.shards}
    assert len(expected_files) == 2
    assert {f"shards/{path.name}" for path in Path("out/shards").iterdir()} == {
        *expected_files,
        "shards/unrelated.parquet",
    }


@pytest.fixture
def interrupted_shards(raw, tmp_path, monkeypatch):
    """The paths of the two shards that a preparation into ``out`` wrote before it was interrupted."""
    monkeypatch.setattr(builder, "SHARD_ROWS", 4)

    def run_until_two_shards_exist(tasks):
        for task in tasks:
            if len(list(tmp_path.glob("out/shards/*.parquet"))) == 2:
                raise KeyboardInterrupt
            yield task()

    with pytest.raises(KeyboardInterrupt):
        segcore.prepare(raw, "out", run_tasks=run_until_two_shards_exist)
    return list(tmp_path.glob("out/shards/*.parquet"))


def test_interrupted_preparation_is_not_usable(interrupted_shards):
    with pytest.raises(UserError, match="only partly prepared"):
        segcore.inspect("out")


def test_interrupted_preparation_resumes_without_rewriting_shards(interrupted_shards, raw, data):
    modification_times = [path.stat().st_mtime_ns for path in interrupted_shards]
    assert segcore.prepare(raw, "out").fingerprint == segcore.inspect(data)["fingerprint"]
    assert [path.stat().st_mtime_ns for path in interrupted_shards] == modification_times


def test_directory_on_s3_is_prepared_to_s3(raw, data, bucket):
    for entry in parse_storage_path(raw).walk():
        parse_storage_path(f"{bucket}/raw/{entry.path}").write((raw / entry.path).read_bytes())
    segcore.prepare(f"{bucket}/raw", f"{bucket}/shards")
    np.testing.assert_equal(read_prepared_samples(f"{bucket}/shards"), read_prepared_samples(data))


def test_archive_on_s3_is_prepared_to_s3(raw, data, bucket, tmp_path):
    archive = Path(shutil.make_archive(tmp_path / "archive", "zip", raw))
    parse_storage_path(f"{bucket}/raw.zip").write(archive.read_bytes())
    segcore.prepare(f"{bucket}/raw.zip", f"{bucket}/shards")
    np.testing.assert_equal(read_prepared_samples(f"{bucket}/shards"), read_prepared_samples(data))
