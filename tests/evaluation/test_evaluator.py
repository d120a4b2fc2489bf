"""Tests of the scores and files of ``segcore.evaluate``."""

import csv
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import segcore
from segcore import UserError
from tests.fixtures.samples import FAST_SETTINGS, make_block_mask, make_image_from_mask, save_image, write_raw_dataset


@pytest.fixture(scope="module")
def val_result(trained):
    return segcore.evaluate(trained["run"])


@pytest.fixture(scope="module")
def evaluation(trained, tmp_path_factory):
    """An evaluation on 20 new images, of which 003 has an empty mask, 011 a shifted one, and one has HTML as a name."""
    directory = tmp_path_factory.mktemp("evaluation")
    root = write_raw_dataset(directory / "raw", {"": 20}, first_seed=100)
    save_image(root / "masks/003.png", np.zeros((40, 48), np.uint8))
    save_image(root / "masks/011.png", np.roll(make_block_mask(111), 5, axis=0))
    (root / "images/000.png").rename(root / "images/=<script>.png")
    (root / "masks/000.png").rename(root / "masks/=<script>.png")
    result = segcore.evaluate(trained["run"], data=root, split="all", out=directory / "out")
    return SimpleNamespace(result=result, data_directory=root, output_directory=directory / "out")


def test_confusion_matrix_equals_that_of_training(trained, val_result):
    assert val_result["confusion_matrix"] == trained["confusion_matrix"]


def test_confusion_matrix_equals_count_over_predicted_files(trained, raw, val_result):
    segcore.predict(trained["run"], raw / "val/images", "out")
    counts = np.zeros((256, 3), int)
    for mask_path in (raw / "val/masks").iterdir():
        ground_truth = np.array(Image.open(mask_path))
        prediction = np.array(Image.open(Path("out", mask_path.name)))
        np.add.at(counts, (ground_truth, prediction), 1)
    assert val_result["confusion_matrix"] == counts[:3].tolist()


def test_worst_images_are_sorted_by_miou(val_result):
    mious = [image["miou"] for image in val_result["worst"]]
    assert len(mious) == 5
    assert mious == sorted(mious)


@pytest.mark.parametrize("options", [{"flip": True}, {"scales": (0.75, 1, 1.5)}, {"tile": 32}], ids=str)
def test_inference_option_preserves_accuracy(trained, options):
    assert segcore.evaluate(trained["run"], **options)["miou"] > trained["miou"] - 0.08


def test_classes_of_other_dataset_are_matched_by_name(trained):
    root = write_raw_dataset(Path("other"))
    (root / "classes.csv").write_text("name,value\nclass 2,2\nclass 0,0\nclass 1,1")
    assert segcore.evaluate(trained["run"], data=root)["miou"] == trained["miou"]


def test_dataset_with_unknown_classes_is_rejected(trained):
    root = write_raw_dataset(Path("other"))
    (root / "classes.csv").write_text("name,value\nx,2\ny,0\nz,1")
    with pytest.raises(UserError, match="but the data has x, y, z"):
        segcore.evaluate(trained["run"], data=root)


def test_only_corrupted_labels_are_disputed(evaluation):
    assert {image["name"] for image in evaluation.result["disputed"]} == {"images/003.png", "images/011.png"}


def test_confidence_interval_contains_miou(evaluation):
    lower, upper = evaluation.result["miou_interval"]
    assert lower < evaluation.result["miou"] < upper


def test_images_csv_has_iou_of_each_image(trained, evaluation):
    lines = (evaluation.output_directory / "images.csv").read_text().splitlines()
    rows = {row["image"]: row for row in csv.DictReader(lines)}
    assert len(rows) == 20

    ground_truth = np.array(Image.open(evaluation.data_directory / "masks/005.png"))
    prediction = segcore.load(trained["run"]).predict(evaluation.data_directory / "images/005.png")
    intersection = (ground_truth == 1) & (prediction == 1)
    union = ((ground_truth == 1) | (prediction == 1)) & (ground_truth != 255)
    assert float(rows["images/005.png"]["iou class 1"]) == pytest.approx(intersection.sum() / union.sum())


def test_worst_images_figure_is_written(evaluation):
    assert (evaluation.output_directory / "worst.png").exists()


def test_page_lists_disputed_image(evaluation):
    assert "images/003.png" in Path(evaluation.result["page"]).read_text()


def test_page_has_no_scripts_or_external_resources(evaluation):
    page = Path(evaluation.result["page"]).read_text()
    assert "<script" not in page
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_two_class_summary_starts_with_positive_class(run_cli):
    for seed in range(6):
        mask = make_block_mask(seed, classes=2)
        save_image(Path(f"in/images/{seed}.png"), make_image_from_mask(mask, seed))
        save_image(Path(f"in/masks/{seed}.png"), mask * np.uint8(255))
    result = segcore.train(data="in", steps=2, **FAST_SETTINGS)
    assert result["object"] == "foreground"
    _, output = run_cli("evaluate", result["run"])
    assert re.search(r"^foreground IoU [\d.]+, Dice", output, re.MULTILINE)
