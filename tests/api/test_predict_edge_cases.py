"""Tests of prediction with a rare first class, unsupported files, repeated COCO output and crashing workers."""

import json
from pathlib import Path

import numpy as np
import pytest

import segcore
from tests.fixtures import custom_models
from tests.fixtures.samples import FAST_SETTINGS, make_block_mask, make_image_from_mask, run_cli_process, save_image


def test_threshold_applies_to_rare_first_class():
    for seed in range(8):
        mask = (make_block_mask(seed, classes=4) > 0).astype(np.uint8)
        save_image(Path(f"data/images/{seed}.png"), make_image_from_mask(mask, seed))
        save_image(Path(f"data/masks/{seed}.png"), mask)
    Path("data/classes.txt").write_text("membrane\ncell")
    result = segcore.train(data="data", steps=10, **FAST_SETTINGS)
    assert result["object"] == "membrane"
    labels = segcore.load(result["run"]).predict("data/images/0.png", threshold=1e-6)
    assert (labels == 0).all()


def test_unsupported_files_are_reported(trained, capsys):
    save_image(Path("new/0.png"), make_image_from_mask(make_block_mask(0)))
    Path("new/1.heic").write_bytes(bytes(16))
    segcore.predict(trained["run"], "new", "out")
    assert "Not read: 1 .heic file" in capsys.readouterr().err


def test_second_prediction_extends_coco_file(trained):
    for seed, name in enumerate(("a", "b"), 97):
        save_image(Path(f"{name}/{name}.png"), make_image_from_mask(make_block_mask(seed)))
        segcore.predict(trained["run"], name, "out", format="coco")
    document = json.loads(Path("out/annotations.json").read_text())
    assert list(document) == ["info", "licenses", "categories", "images", "annotations"]
    assert [image["file_name"] for image in document["images"]] == ["a.png", "b.png"]
    assert {annotation["image_id"] for annotation in document["annotations"]} == {1, 2}


@pytest.mark.slow
def test_image_that_kills_ray_worker_fails_prediction(data, raw):
    model = f"{custom_models.__file__}:KillsRayWorker"
    run = segcore.train(data=data, steps=1, **FAST_SETTINGS | {"model": model, "model_args": {}})["run"]
    image = raw / "val/images/000.png"
    process = run_cli_process("predict", run, image, "--out", "out", "--model", model, "--workers", 1)
    assert process.returncode == 1
    assert "A worker failed repeatedly" in process.stderr
