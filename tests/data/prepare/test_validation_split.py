"""A drawn val split has the requested size, has every class, keeps copies together, and is stable."""

from pathlib import Path

import pytest

import segcore
from tests.fixtures.samples import write_raw_dataset
from tests.fixtures.split_samples import (
    draw_sample,
    make_near_duplicates,
    read_names_by_split,
    write_near_duplicates,
    write_samples,
)


def get_original_ids(names):
    return {Path(name).stem.partition("-")[0] for name in names}


def prepare_val_names(source):
    manifest = segcore.prepare(source, "shards", overwrite=True)
    assert any("no val split" in note for note in manifest.notes)
    return read_names_by_split("shards")["val"]


@pytest.mark.parametrize("seed", range(8))
def test_drawn_split_has_requested_size_and_every_class(seed):
    samples = {index: draw_sample(100 * seed + index, label=2 if index < 2 else 1) for index in range(10)}
    splits = segcore.prepare(write_samples("data", samples), "shards").splits
    assert 1 <= splits["val"].images <= 3
    assert all(splits["val"].pixels)
    assert all(splits["train"].pixels)


@pytest.mark.parametrize("seed", range(4))
def test_class_with_one_image_is_in_train(seed):
    samples = {index: draw_sample(100 * seed + index, label=2 if index == 0 else 1) for index in range(4)}
    manifest = segcore.prepare(write_samples("data", samples), "shards", val_share=0.6)
    assert manifest.splits["train"].pixels[2] > 0


def test_near_duplicates_stay_in_one_split():
    manifest = segcore.prepare(write_near_duplicates("data", 15), "shards")
    names = read_names_by_split("shards")
    assert get_original_ids(names["train"]).isdisjoint(get_original_ids(names["val"]))
    assert 8 <= len(names["val"]) <= 16
    assert manifest.split_faults == {"val": []}


def test_roboflow_names_form_groups():
    samples = {f"photo{index // 3}_jpg.rf.{index:032x}": draw_sample(index) for index in range(30)}
    segcore.prepare(write_samples("data", samples), "shards")
    val_report = segcore.inspect("shards")["splits"]["val"]
    assert val_report["groups"] > 0
    assert val_report["images"] == 3 * val_report["groups"]


def test_split_is_stable_when_raw_files_are_added():
    names_before = prepare_val_names(write_raw_dataset(Path("data"), {"a": 40}))
    names_after = prepare_val_names(write_raw_dataset(Path("data"), {"b": 40}, first_seed=40))
    assert {name for name in names_after if name.startswith("a/")} == names_before
    assert 8 <= len(names_after) <= 24


@pytest.mark.parametrize("seed", range(3))
def test_adding_to_prepared_data_splits_only_new_images(seed):
    segcore.prepare(write_samples("data", {index: draw_sample(index) for index in range(10)}), "shards")
    names_before = read_names_by_split("shards")
    new_samples = {f"new{index}": draw_sample(1000 * (seed + 1) + index) for index in range(20)}
    new_samples |= {f"{index}-copy": make_near_duplicates(*draw_sample(index))["flipped"] for index in range(10)}

    segcore.prepare(["shards", write_samples("new", new_samples)], "merged")

    names_after = read_names_by_split("merged")
    assert names_before["val"] <= names_after["val"]
    assert names_before["train"] <= names_after["train"]
    assert 3 <= sum("new" in name for name in names_after["val"]) <= 5
    assert get_original_ids(names_after["train"]).isdisjoint(get_original_ids(names_after["val"]))
