"""Tests that a dry run reports when a sweep has too few seeds for a significant result."""

import pytest

import segcore


@pytest.mark.parametrize(
    ("settings", "too_few_seeds", "seeds_needed"),
    [
        ({"seed": range(3)}, True, 4),
        ({"seed": range(4)}, False, 4),
        ({"seed": range(4), "lr": [1e-3, 1e-5]}, True, 5),
        ({"seed": range(5), "lr": [1e-3, 1e-5]}, False, 5),
        ({"folds": 3}, False, None),
        ({"model": "unet"}, False, None),
    ],
    ids=str,
)
def test_dry_run_reports_required_seed_count(capsys, settings, too_few_seeds, seeds_needed):
    result = segcore.sweep(dry_run=True, **{"model": ["unet", "dssc-unet"]} | settings)
    assert result["too_few_seeds"] == too_few_seeds
    assert result["seeds_needed"] == seeds_needed
    assert ("Too few seeds for any verdict" in capsys.readouterr().err) == too_few_seeds
