"""Folds have no split faults, and the faults of a user-defined split accompany its scores."""

import pytest

import segcore
from segcore.data.folds import select_fold
from segcore.data.sample_statistics import load_statistics
from segcore.data.split_validity import find_split_faults
from segcore.storage import parse_storage_path
from tests.fixtures.samples import FAST_SETTINGS, read_prepared_samples
from tests.fixtures.split_samples import draw_sample, make_near_duplicates, write_near_duplicates, write_samples


@pytest.fixture
def split_faults():
    """The faults of the val split in ``shards``, which has every kind of fault."""
    train_samples = {index: draw_sample(index, label=1 + index % 2) for index in range(8)}
    write_samples("data/train", train_samples)
    write_samples("data/val", {0: make_near_duplicates(*train_samples[0])["rotated"], 1: draw_sample(20, label=3)})
    return segcore.prepare("data", "shards").split_faults["val"]


def test_folds_keep_near_duplicates_together_and_spread_rare_classes():
    write_near_duplicates("data", 9)
    write_samples("data", {f"rare{index}": draw_sample(50 + index, label=2) for index in range(3)})
    manifest = segcore.prepare("data", "shards")
    directory = parse_storage_path("shards")
    for fold in range(3):
        fold_manifest = select_fold(directory, manifest, 3, fold)
        assert find_split_faults(directory, fold_manifest) == []
        assert 2 in load_statistics(directory, fold_manifest, "val").records["label"]


def test_prepare_reports_faults_without_dropping_samples(split_faults):
    expected_fragments = [
        "val split has no pixel of class 2",
        "train split has no pixel of class 3",
        "1 of 2 val images look like copies",
        "only 2 images",
    ]
    for fault, fragment in zip(split_faults, expected_fragments, strict=True):
        assert fragment in fault
    assert len(read_prepared_samples("shards")) == 10


def test_faults_accompany_every_score(split_faults, capsys):
    capsys.readouterr()
    result = segcore.train(data="shards", steps=1, **FAST_SETTINGS)
    assert split_faults[0] in capsys.readouterr().err
    assert result["split_faults"] == split_faults
    assert segcore.inspect("shards")["split_faults"]["val"] == split_faults
    assert segcore.evaluate(result["run"])["split_faults"] == split_faults
    assert segcore.compare([result["run"]] * 2)["split_faults"] == split_faults
