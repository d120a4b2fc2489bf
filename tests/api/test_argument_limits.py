"""Malformed or extreme arguments fail quickly, with a message that names the cause."""

import pytest

import segcore
from segcore import UserError
from tests.fixtures.samples import FAST_SETTINGS


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "quick-unet", "model_args": {"depth": 1_000_000}}, "exceeds the limit of 64"),
        ({"batch_size": 65_536}, "images in one pass"),
        ({"crop": [0, -3]}, "expected one side"),
    ],
)
def test_out_of_range_setting_is_rejected(data, settings, message):
    with pytest.raises(UserError, match=message):
        segcore.train(data=data, **FAST_SETTINGS | settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"seed": range(10**10)}, "limit of 5,000"), ({"lr": [0.5, "1e-4..1e-2"]}, "either a range")],
)
def test_invalid_sweep_axis_is_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        segcore.sweep(dry_run=True, **settings)


def test_deeply_nested_setting_is_rejected(run_cli):
    exit_code, _ = run_cli("train", "lr=" + "[" * 2000)
    assert exit_code == 2


def test_oversized_tile_is_rejected(run_cli, trained):
    exit_code, _ = run_cli("evaluate", trained["run"], "--tile", 2_000_000_000)
    assert exit_code == 2


def test_misspelled_report_keyword_raises_type_error():
    with pytest.raises(TypeError, match="boundries"):
        segcore.report("runs/sweep", boundries=True)


def test_cache_size_with_unit_is_rejected(trained, monkeypatch):
    monkeypatch.setenv("SEGCORE_CACHE_GB", "50GB")
    with pytest.raises(UserError, match="without a unit"):
        segcore.evaluate(trained["run"])
