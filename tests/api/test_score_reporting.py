"""Tests of what ``evaluate`` and ``train`` report together with their scores."""

import csv
import shutil
from pathlib import Path

import segcore
from tests.fixtures.samples import FAST_SETTINGS, write_raw_dataset


def test_unseen_images_are_not_reported_as_train(trained, capsys):
    write_raw_dataset(Path("new"), {"photos": 10}, first_seed=100)
    segcore.evaluate(trained["run"], data="new", out="out")
    assert "held out" not in capsys.readouterr().err
    rows = csv.DictReader(Path("out/images.csv").read_text().splitlines())
    assert {row["split"] for row in rows} == {"unseen"}


def test_split_all_includes_images_excluded_by_train_images(data):
    run = segcore.train(data=data, steps=1, train_images=4, **FAST_SETTINGS)["run"]
    scores = segcore.evaluate(run, split="all")
    assert scores["images"] == 17
    assert scores["trained_on_images"] == 4


def test_train_reports_no_improvement_over_init(trained, data):
    result = segcore.train(data=data, init=trained["run"], steps=2, lr=3, device="cpu", track=False)
    assert result["best_step"] == 0
    assert "--weights latest" in result["notes"][-1]


def test_model_that_predicts_one_class_disputes_no_label(data):
    model = "tests.fixtures.custom_models:Linear"
    loss = "tests.fixtures.custom_models:compute_class_one_loss"
    settings = FAST_SETTINGS | {"model": model, "model_args": {}}
    run = segcore.train(data=data, loss=loss, lr=0.5, steps=60, **settings)["run"]
    scores = segcore.evaluate(run, weights="latest", model=model)
    assert "predicts class 1 for every pixel" in scores["notes"][-1]
    assert scores["disputed"] == []


def test_evaluate_prints_scores_if_run_is_not_writable(run_cli, trained):
    shutil.copytree(trained["run"], "copy", ignore=shutil.ignore_patterns("evaluations"))
    Path("copy/evaluations").touch()  # A file blocks the directory even for root, unlike permissions.
    exit_code, output = run_cli("evaluate", "copy")
    assert exit_code == 0
    assert "mIoU" in output
    assert "pass --out" in output
