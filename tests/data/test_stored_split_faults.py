"""Tests that ``find_split_faults`` reuses the manifest's result only for the samples that it was computed on."""

import numpy as np
import pytest

from segcore.data.folds import limit_train_images, select_fold
from segcore.data.manifest import Manifest
from segcore.data.split_validity import find_split_faults
from segcore.storage import parse_storage_path

STORED_FAULTS = ["A stored fault."]


@pytest.fixture
def directory(data):
    return parse_storage_path(data)


@pytest.fixture
def manifest(directory):
    return Manifest.find(directory).model_copy(update={"split_faults": {"val": STORED_FAULTS}})


@pytest.mark.parametrize("indices", [None, {"val": np.arange(5)}])
def test_stored_faults_are_reused_for_whole_split(directory, manifest, indices):
    assert find_split_faults(directory, manifest, "val", indices) == STORED_FAULTS


@pytest.mark.parametrize(
    "options", [{"indices": {"val": [0, 1]}}, {"indices": {"val": range(5), "train": [0]}}, {"check_train": False}]
)
def test_faults_are_recomputed_for_other_samples(directory, manifest, options):
    assert find_split_faults(directory, manifest, "val", **options) != STORED_FAULTS


def test_faults_are_recomputed_for_fold(directory, manifest):
    assert find_split_faults(directory, select_fold(directory, manifest, 3, 0)) != STORED_FAULTS


def test_faults_are_recomputed_for_train_subset(directory, manifest):
    assert find_split_faults(directory, limit_train_images(manifest, 4)) != STORED_FAULTS
