"""Tests that training deletes and writes only the files of a run directory that belong to it."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

import segcore
from segcore import Failure
from segcore.runs.lease import acquire_lease
from segcore.storage import parse_storage_path
from tests.fixtures.samples import FAST_SETTINGS, trigger_at_step


def test_resume_removes_temporary_files_but_keeps_copied_checkpoint(data):
    settings = FAST_SETTINGS | {"data": data, "name": "a", "steps": 24, "validate_every": 6}
    with trigger_at_step(7):
        segcore.train(**settings)
    checkpoint_directory = Path("runs/a/checkpoints")
    copied_checkpoint = checkpoint_directory / "best-early.safetensors"
    shutil.copy(next(checkpoint_directory.glob("best-*")), copied_checkpoint)
    Path("runs/a/.0123.segcore-tmp").touch()

    segcore.train(**settings)

    assert copied_checkpoint.exists()
    assert not list(Path("runs").rglob("*.segcore-tmp"))


def test_job_writes_nothing_after_losing_its_lease(data):
    other_leases = []
    with ExitStack() as stack:

        def take_over_run():
            shutil.rmtree("runs/a")
            other_leases.append(stack.enter_context(acquire_lease(parse_storage_path("runs/a"))))

        with trigger_at_step(3, take_over_run), pytest.raises(Failure, match="taken over"):
            segcore.train(data=data, name="a", steps=8, validate_every=8, **FAST_SETTINGS)
        other_leases[0].check_ownership()
        assert {path.name for path in Path("runs/a").iterdir()} == {".lock", "lease.json"}
