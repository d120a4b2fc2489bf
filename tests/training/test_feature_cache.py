"""Tests of the node cache of encoder features."""

import shutil

import pytest

import segcore
from segcore.models.dino_unet import DinoUNet
from segcore.runs.run import Run
from segcore.storage import parse_storage_path
from tests.fixtures.samples import DINO_SETTINGS, has_same_weights, train_without_ray, trigger_at_step

FRAME_COUNT = 12 + 5  # The train and val splits of `data`.


@pytest.fixture
def encoded_shapes(monkeypatch):
    """A list to which each call of the encoder appends the shape of its input."""
    shapes = []
    encode = DinoUNet.encode

    def record_and_encode(self, images):
        shapes.append(tuple(images.shape))
        return encode(self, images)

    monkeypatch.setattr(DinoUNet, "encode", record_and_encode)
    return shapes


def test_frame_is_encoded_again_only_if_its_file_is_corrupt(data, cache, encoded_shapes):
    first = segcore.train(data=data, steps=12, **DINO_SETTINGS)
    assert len(encoded_shapes) == FRAME_COUNT
    path = min(cache.rglob("features/*.npy"))
    path.write_bytes(path.read_bytes()[:-9] + b"corrupted")
    second = segcore.train(data=data, steps=12, **DINO_SETTINGS)
    assert len(encoded_shapes) == FRAME_COUNT + 1
    assert has_same_weights(first["run"], second["run"])


def test_shrink_applies_once_to_train_and_val_frames(data, cache, encoded_shapes):
    segcore.train(data=data, steps=12, shrink=2, **DINO_SETTINGS)
    assert set(encoded_shapes) == {(1, 3, 20, 24)}


def test_full_cache_gives_same_weights(data, cache, capfd):
    settings = DINO_SETTINGS | {"data": data, "steps": 6, "features": "frames"}
    uncached = segcore.train(cache_gb=0, **settings)
    assert not list(cache.rglob("*.npy"))
    assert "computed each time" in capfd.readouterr().err
    cached = segcore.train(**settings)
    assert has_same_weights(uncached["run"], cached["run"])


@pytest.mark.parametrize("features", ["frames", "crops"])
def test_resume_with_empty_cache_equals_uninterrupted_run(data, cache, features):
    settings = DINO_SETTINGS | {"data": data, "steps": 12, "features": features}
    with trigger_at_step(5):
        segcore.train(name="resumed", **settings)
    shutil.rmtree(cache / "features", ignore_errors=features == "crops")
    resumed = segcore.train(name="resumed")
    uninterrupted = segcore.train(name="uninterrupted", **settings)
    assert has_same_weights(resumed["run"], uninterrupted["run"])


def test_two_workers_share_cached_features(data, cache, tmp_path):
    run = train_without_ray(tmp_path / "run", DINO_SETTINGS | {"data": data, "steps": 6, "features": "frames"}, 2)
    assert Run(parse_storage_path(run)).read_result().status == "finished"
    assert len(list(cache.rglob("features/*.npy"))) == FRAME_COUNT
