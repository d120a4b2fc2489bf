"""Tests for the cache of automatically prepared raw data."""

import shutil
from pathlib import Path

import pytest

import segcore
from segcore import UserError
from tests.fixtures.samples import FAST_SETTINGS, make_block_mask, run_cli_process, save_image, write_raw_dataset


@pytest.fixture
def unwritable_cache(data, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/nowhere")


def test_eviction_removes_prepared_data_and_leftovers_of_killed_process(photos, cache, monkeypatch):
    archive = shutil.make_archive("photos", "tar", photos)
    assert run_cli_process("inspect", archive).returncode == 0
    (first_entry,) = cache.glob("prepared/*/")
    save_image(cache / "unpacked/tmpkilled/a.png", make_block_mask(0))
    monkeypatch.setenv("SEGCORE_CACHE_GB", "1e-9")
    segcore.inspect(write_raw_dataset(Path("other"), first_seed=50))
    assert not first_entry.exists()
    assert len(list(cache.glob("prepared/*/"))) == 1
    assert not list(cache.glob("unpacked/*/"))


def test_shards_train_without_writable_cache(data, unwritable_cache):
    assert segcore.train(data=data, steps=8, validate_every=8, **FAST_SETTINGS)["steps"] == 8


def test_raw_data_requires_writable_cache(raw, unwritable_cache):
    with pytest.raises(UserError, match="Set XDG_CACHE_HOME"):
        segcore.train(data=raw, steps=8, **FAST_SETTINGS)
