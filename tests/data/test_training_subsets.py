"""Tests of the settings ``folds`` and ``train_images``, which select subsets of a prepared dataset."""

import pytest

import segcore
from segcore import UserError
from segcore.data.folds import limit_train_images, select_fold
from segcore.data.image_hashing import get_image_ids
from segcore.data.manifest import Manifest
from segcore.storage import parse_storage_path
from tests.fixtures.samples import FAST_SETTINGS, write_raw_dataset


@pytest.fixture(scope="module")
def grouped_dataset(tmp_path_factory):
    """The directory and manifest of 18 images in nine groups."""
    directory = tmp_path_factory.mktemp("grouped")
    root = write_raw_dataset(directory / "raw", {f"group{index}": 1 + index % 3 for index in range(9)})
    manifest = segcore.prepare(root, directory / "shards", group_by="folder")
    return parse_storage_path(directory / "shards"), manifest


def test_each_image_is_validated_in_exactly_one_fold(grouped_dataset):
    directory, manifest = grouped_dataset
    val_ids = set()
    for fold_index in range(3):
        fold = select_fold(directory, manifest, 3, fold_index)
        assert fold.get_split("train").images == 12
        assert fold.get_split("val").images == 6
        val_ids.update(get_image_ids(directory, fold, "val").tolist())
    assert len(val_ids) == 18


@pytest.mark.parametrize("fold_index", range(3))
def test_fold_never_splits_group(grouped_dataset, fold_index):
    fold = select_fold(*grouped_dataset, 3, fold_index)
    assert set(fold.get_groups("train")).isdisjoint(fold.get_groups("val"))


def test_more_folds_than_groups_are_rejected(grouped_dataset):
    with pytest.raises(UserError, match="needs as many groups"):
        select_fold(*grouped_dataset, 10, 0)


def test_fold_is_evaluated_at_full_size_on_unseen_images(data):
    train_result = segcore.train(data=data, folds=4, fold=1, shrink=2, steps=2, **FAST_SETTINGS)
    result = segcore.evaluate(train_result["run"])
    assert result["images"] == 4
    assert result["trained_on_images"] == 0
    assert result["resolution"] == {"40x48": 4}
    assert result["confusion_matrix"] == train_result["confusion_matrix"]


def test_folds_without_fold_index_suggests_sweep(data):
    with pytest.raises(UserError, match="segcore sweep folds=4"):
        segcore.train(data=data, folds=4, **FAST_SETTINGS)


def test_train_image_subsets_are_nested(data):
    directory = parse_storage_path(data)
    manifest = Manifest.find(directory)
    small, medium, full = (
        set(get_image_ids(directory, limit_train_images(manifest, count), "train")) for count in (3, 5, 1000)
    )
    assert small < medium < full
    assert [len(small), len(medium), len(full)] == [3, 5, manifest.get_split("train").images]


def test_train_split_of_limited_run_has_only_its_images(data):
    run = segcore.train(data=data, train_images=3, steps=2, **FAST_SETTINGS)["run"]
    assert segcore.evaluate(run, split="train")["images"] == 3
