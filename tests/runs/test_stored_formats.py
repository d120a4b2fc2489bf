"""Tests that the shards, runs and sweeps of every released format can still be opened."""

import json
from pathlib import Path

import numpy as np
import pytest

import segcore
from segcore import UserError
from tests.fixtures.band_images import make_five_band_image
from tests.fixtures.releases import STORED_DIRECTORY, copy_stored_files
from tests.fixtures.samples import make_block_mask, make_image_from_mask, read_prepared_samples

FORMAT_NAMES = sorted(path.name for path in STORED_DIRECTORY.glob("format-*"))


@pytest.fixture(params=FORMAT_NAMES)
def stored_files(request):
    copy_stored_files(request.param)


def test_stored_shards_are_readable(stored_files):
    expected = make_image_from_mask(make_block_mask(3, (16, 24)), 3)
    np.testing.assert_array_equal(read_prepared_samples("shards")["val/images/000.png"].image, expected)
    assert segcore.inspect("shards")["splits"]["train"]["images"] == 3


def test_finished_trial_reproduces_stored_score(stored_files):
    (group,) = segcore.report("runs/sweep")["groups"]
    assert group["seeds"] == [0]
    assert group["unfinished"] == [1]
    result = segcore.evaluate(group["runs"][0], weights="latest", precision="fp32")
    assert result["miou"] == pytest.approx(group["miou"][0], abs=0.01)


def test_interrupted_trial_resumes(stored_files, capsys):
    result = segcore.train("runs/sweep/unet-small_seed=1/config.yaml", storage="runs/sweep")
    assert "Resuming from step 20" in capsys.readouterr().err
    assert result["steps"] == 40


def test_stored_sweep_is_extended_despite_newer_settings(stored_files):
    settings = {
        "data": "shards",
        "model": "unet-small",
        "model_args": {"width": 1},
        "steps": 40,
        "batch_size": 2,
        "crop": 32,
        "lr": 0.03,
        "loss": {"class_weights": "inverse-log"},
    }
    trials = segcore.sweep(name="sweep", seed=range(3), dry_run=True, **settings)["trials"]
    assert [(trial["name"], trial["status"]) for trial in trials] == [
        ("unet-small_seed=0", "finished"),
        ("unet-small_seed=1", "to run"),
        ("unet-small_seed=2", "to run"),
    ]


@pytest.mark.parametrize(
    ("filename", "function_name"),
    [
        ("shards/manifest.json", "inspect"),
        ("runs/sweep/sweep.json", "report"),
        ("runs/sweep/unet-small_seed=0/run.json", "load"),
    ],
)
def test_newer_format_is_rejected(stored_files, filename, function_name):
    path = Path(filename)
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"format": 99}))
    with pytest.raises(UserError, match=r"format 99.*Upgrade segcore"):
        getattr(segcore, function_name)(path.parent)


def test_multiband_shards_of_format_2_are_readable():
    directory = STORED_DIRECTORY / "format-2/bands"
    band_ranges = segcore.inspect(directory)["bands"]
    low = np.array(band_ranges["low"])
    high = np.array(band_ranges["high"])
    pixels = make_five_band_image(make_block_mask(1, (16, 16), 2), 1)
    expected = 255 * (pixels - low) / (high - low)
    np.testing.assert_allclose(read_prepared_samples(directory)["images/1.tif"].image, expected, atol=1e-2)
