"""Tests of ``segcore.compare``."""

import shutil

import pytest

import segcore
from tests.fixtures.samples import FAST_SETTINGS


@pytest.fixture(scope="module")
def undertrained(data, tmp_path_factory):
    return segcore.train(data=data, storage=tmp_path_factory.mktemp("undertrained"), steps=3, **FAST_SETTINGS)


@pytest.fixture(scope="module")
def comparison(undertrained, trained):
    (pair,) = segcore.compare([undertrained["run"], trained["run"]])["comparisons"]
    return pair


def test_difference_is_first_miou_minus_second(comparison, undertrained, trained):
    assert comparison["a"] == undertrained["run"]
    assert comparison["difference"] == pytest.approx(undertrained["miou"] - trained["miou"])


def test_verdict_names_better_run(comparison, trained):
    assert comparison["interval"][1] < 0
    assert comparison["verdict"].startswith(f"{trained['run']} is better")


def test_comparison_covers_each_class_and_image(comparison, trained):
    assert set(comparison["per_class"]) == set(trained["per_class_iou"])
    assert len(comparison["most_different"]) == 5


def test_identical_runs_show_no_significant_difference(trained, run_cli):
    exit_code, output = run_cli("compare", trained["run"], trained["run"])
    assert exit_code == 0
    assert "No significant difference" in output
    assert "does not include variation between seeds" in output


def test_training_images_of_any_run_are_excluded(trained, raw):
    shutil.copytree(raw, "other")
    for directory in ("images", "masks"):
        shutil.move(f"other/val/{directory}/000.png", f"other/train/{directory}/moved.png")
    other_run = segcore.train(data="other", steps=2, **FAST_SETTINGS)["run"]
    result = segcore.compare([trained["run"], other_run])
    assert result["images"] == 4
    assert result["notes"][0].startswith("Excluded 1 of 5")


def test_object_f1_is_lower_for_undertrained_run(comparison):
    assert comparison["objects"]["class 1"]["f1"]["difference"] < 0
