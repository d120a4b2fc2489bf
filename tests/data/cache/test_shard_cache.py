"""Tests of the shard cache: its size limit, sharing between readers, eviction and recovery from corruption."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import segcore
from segcore import Failure
from segcore.data.prepare import builder
from segcore.storage import LocalPath
from tests.fixtures.samples import FAST_SETTINGS, has_same_weights, read_prepared_samples, write_raw_dataset


@pytest.fixture
def shard_cache_directory(cache):
    return cache / "shards"


@pytest.fixture
def dataset_directory(raw, tmp_path, cache, monkeypatch):
    """A prepared dataset whose shards have different numbers of rows."""
    monkeypatch.setattr(builder, "SHARD_ROWS", 5)
    segcore.prepare(raw, tmp_path / "shards")
    return tmp_path / "shards"


def list_cached_files(directory):
    return [path for path in directory.iterdir() if path.suffix != ".lock"]


def sum_file_sizes(paths):
    return sum(path.stat().st_size for path in paths)


def invert_one_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 0xFF
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:100])


def clear_file(path):
    path.write_bytes(b"")


def test_cache_limit_changes_cached_format_but_not_weights(dataset_directory, shard_cache_directory):
    encoded_bytes = sum_file_sizes(dataset_directory.glob("shards/*"))
    suffixes_by_limit = {
        0: set(),
        encoded_bytes // 2: {".parquet"},
        encoded_bytes + 10: {".parquet"},
        10**9: {".pixels"},
    }
    runs = []
    for limit_bytes, expected_suffixes in suffixes_by_limit.items():
        shutil.rmtree(shard_cache_directory, ignore_errors=True)
        result = segcore.train(
            data=dataset_directory, steps=4, validate_every=4, cache_gb=limit_bytes / 1e9, **FAST_SETTINGS
        )
        runs.append(result["run"])
        cached_files = list_cached_files(shard_cache_directory)
        assert sum_file_sizes(cached_files) <= limit_bytes
        assert {path.suffix for path in cached_files} == expected_suffixes
    for run in runs[1:]:
        assert has_same_weights(runs[0], run)


def test_concurrent_readers_fetch_each_shard_once(dataset_directory, monkeypatch):
    read_filenames = []
    original_read = LocalPath.read

    def record_read(path, *args):
        read_filenames.append(path.name)
        return original_read(path, *args)

    monkeypatch.setattr(LocalPath, "read", record_read)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: read_prepared_samples(dataset_directory, None), range(4)))
    fetched_shards = sorted(name for name in read_filenames if name.endswith(".parquet"))
    assert fetched_shards == sorted(path.name for path in dataset_directory.glob("shards/*"))


@pytest.mark.parametrize("corrupt_file", [invert_one_byte, truncate_file, clear_file])
@pytest.mark.parametrize("is_decoded", [True, False])
def test_corrupt_cached_shard_is_fetched_again(dataset_directory, shard_cache_directory, corrupt_file, is_decoded):
    encoded_bytes = sum_file_sizes(dataset_directory.glob("shards/*"))
    cache_gb = None if is_decoded else (encoded_bytes + 10) / 1e9
    read_prepared_samples(dataset_directory, cache_gb)
    for path in list_cached_files(shard_cache_directory):
        corrupt_file(path)
    actual = read_prepared_samples(dataset_directory, cache_gb)
    np.testing.assert_equal(actual, read_prepared_samples(dataset_directory, 0))


@pytest.mark.parametrize("cache_gb", [None, 0])
def test_corrupt_stored_shard_is_reported_until_prepared_again(raw, dataset_directory, cache_gb):
    shard = sorted(dataset_directory.glob("shards/*"))[1]
    invert_one_byte(shard)
    with pytest.raises(Failure, match=f"{shard.name} is damaged"):
        read_prepared_samples(dataset_directory, cache_gb)
    segcore.prepare(raw, dataset_directory, overwrite=True)
    assert len(read_prepared_samples(dataset_directory, cache_gb)) == 17


def test_new_dataset_evicts_older_shards(dataset_directory, shard_cache_directory, tmp_path):
    read_prepared_samples(dataset_directory, None)
    old_files = set(list_cached_files(shard_cache_directory))
    segcore.prepare(write_raw_dataset(tmp_path / "other", first_seed=50), tmp_path / "new")
    read_prepared_samples(tmp_path / "new", 140e3 / 1e9)
    new_files = set(list_cached_files(shard_cache_directory))
    assert old_files.isdisjoint(new_files)
    assert {path.suffix for path in new_files} == {".pixels"}
