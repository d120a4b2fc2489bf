"""An error in implicitly prepared data names ``segcore prepare`` only if it advises one of that command's options."""

from pathlib import Path

import numpy as np
import pytest

from segcore import UserError
from segcore.data.resolve import resolve_dataset
from tests.fixtures.samples import save_image, write_raw_dataset

PREPARE_COMMAND = "`segcore prepare raw shards/`"


def test_problem_list_with_hint_names_prepare_command():
    write_raw_dataset(Path("raw"))
    Path("raw/train/masks/000.png").unlink()
    with pytest.raises(UserError, match=f"(?s)--unlabelled.*{PREPARE_COMMAND}"):
        resolve_dataset("raw")


def test_resplit_advice_names_prepare_command():
    write_raw_dataset(Path("raw"))
    for path in Path("raw/train/masks").iterdir():
        save_image(path, np.zeros((40, 48), np.uint8))
    with pytest.raises(UserError, match=f"(?s)--resplit.*{PREPARE_COMMAND}"):
        resolve_dataset("raw")


def test_file_name_that_contains_an_option_does_not_name_prepare_command():
    write_raw_dataset(Path("raw"))
    with pytest.raises(UserError, match="--masks") as error:
        resolve_dataset("raw", classes="table--masks.csv")
    assert PREPARE_COMMAND not in str(error.value)
