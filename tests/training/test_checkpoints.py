"""Tests of saving checkpoints and of resuming from them."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from segcore import UserError
from segcore.data.dataset import SplitDataset
from segcore.runs.lease import acquire_lease
from segcore.storage import parse_storage_path
from tests.fixtures.samples import (
    FAST_CLI_ARGS,
    assert_tracked_once,
    has_same_weights,
    make_block_mask,
    save_image,
    write_raw_dataset,
)
from tests.fixtures.services import BIN_DIRECTORY, ManagedProcess, wait_until
from tests.fixtures.training import read_run_state, read_train_losses


@pytest.fixture(scope="module")
def reference_run(train, tmp_path_factory):
    """The directory of an uninterrupted run with the default settings of ``train``."""
    return train(storage=tmp_path_factory.mktemp("runs"))["run"]


@pytest.mark.parametrize(
    ("optimizer", "stop_step", "precision"),
    [
        ("muon", 7, "auto"),
        ("muon", 12, "fp32"),
        ("adam", 24, "auto"),
        ("adamw", 13, "auto"),
        ("rmsprop", 7, "auto"),
        ("sgd", 7, "fp16"),
    ],
)
def test_resumed_run_equals_uninterrupted_run(train, train_until, optimizer, stop_step, precision):
    settings = {"optimizer": {"name": optimizer, "weight_decay": 0.01}, "precision": precision}
    uninterrupted = train(**settings)
    train_until(stop_step, name="resumed", **settings)
    resumed = train(name="resumed", **settings)
    assert has_same_weights(resumed["run"], uninterrupted["run"])
    assert read_train_losses(resumed["run"]) == read_train_losses(uninterrupted["run"])
    assert resumed["confusion_matrix"] == uninterrupted["confusion_matrix"]


@pytest.mark.slow
def test_run_resumes_exactly_after_sigkill_sigterm_and_sigint(data, train, tmp_path):
    command = [BIN_DIRECTORY / "segcore", "train", f"data={data}", *FAST_CLI_ARGS]
    command += ["steps=600", "name=signaled", "checkpoint_seconds=0.3"]

    def read_saved_step():
        return max((checkpoint.step for checkpoint in read_run_state("runs/signaled").checkpoints), default=0)

    for signal_number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        initial_step = read_saved_step()
        with ManagedProcess(command, tmp_path / f"{signal_number}.log") as process:
            wait_until(lambda initial_step=initial_step: read_saved_step() > initial_step)
            process.process.send_signal(signal_number)
            exit_code = process.wait()
            if signal_number == signal.SIGKILL:
                assert exit_code == -signal.SIGKILL
            else:
                assert exit_code == 130
                assert f"Stopped and saved at step {read_saved_step()}." in process.output
    train(steps=600, name="signaled", track=True, validate_every=None)
    assert has_same_weights("runs/signaled", train(steps=600)["run"])
    assert_tracked_once(f"sqlite:///{tmp_path}/runs/mlflow.db", "signaled", 600)


def test_resume_reads_no_sample_of_completed_steps(train, train_until, monkeypatch):
    train_until(22, name="resumed")
    split_sizes = []
    get_sample = SplitDataset.__getitem__

    def record_and_get_sample(self, index):
        split_sizes.append(len(self))
        return get_sample(self, index)

    monkeypatch.setattr(SplitDataset, "__getitem__", record_and_get_sample)
    train(name="resumed")
    assert split_sizes.count(12) == 2 * 4  # The train split has 12 images, and two batches of 4 remain.


@pytest.mark.parametrize("prefix", ["step", "best"])
def test_resume_recovers_from_corrupt_checkpoint(train, train_until, reference_run, capsys, prefix):
    train_until(17, name="resumed")
    newest_path = max(Path("runs/resumed/checkpoints").glob(f"{prefix}-*"))
    newest_path.write_bytes(newest_path.read_bytes()[:-9])
    resumed = train(name="resumed")
    assert f"{newest_path.name} is damaged" in capsys.readouterr().err
    assert has_same_weights(resumed["run"], reference_run)
    assert read_train_losses(resumed["run"]) == read_train_losses(reference_run)


def test_partial_checkpoint_write_leaves_run_resumable(data, train, train_until, reference_run):
    train_until(7, name="resumed")
    script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)); import segcore.__main__"
    arguments = ["train", f"data={data}", *FAST_CLI_ARGS, "steps=24", "name=resumed", "track=false"]
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert process.returncode == 1
    assert "Cannot write" in process.stderr
    assert "Traceback" not in process.stderr
    assert has_same_weights(train(name="resumed")["run"], reference_run)


def test_extended_run_with_constant_schedule_equals_longer_run(train):
    train(name="extended", schedule="constant", steps=15)
    extended = train(name="extended", schedule="constant", steps=30)
    uninterrupted = train(schedule="constant", steps=30)
    assert has_same_weights(extended["run"], uninterrupted["run"])


def test_run_rejects_second_writer_while_lease_is_held(train):
    with acquire_lease(parse_storage_path("runs/locked")), pytest.raises(UserError, match="being run by another job"):
        train(name="locked")
    assert train(name="locked")["steps"] == 24


def test_name_of_unrelated_directory_is_rejected(train, tmp_path):
    save_image(tmp_path / "runs/photos/photo.png", make_block_mask(0))
    with pytest.raises(UserError, match="contains unrelated files"):
        train(name="photos")


@pytest.fixture(scope="module")
def finished_settings(tmp_path_factory):
    return {"name": "finished", "lr": 0.01, "storage": tmp_path_factory.mktemp("runs")}


@pytest.fixture(scope="module")
def finished_result(train, finished_settings):
    return train(**finished_settings)


@pytest.mark.usefixtures("finished_result")
class TestNameOfFinishedRun:
    def test_compatible_settings_return_stored_result(self, train, finished_settings, finished_result):
        assert train(accumulate=2, **finished_settings) == finished_result

    def test_changed_immutable_settings_are_rejected(self, train, finished_settings):
        with pytest.raises(UserError, match=r"(?s)seed: was 0, now 1.*lr: was 0\.01, now 0\.02"):
            train(**finished_settings | {"lr": 0.02, "seed": 1})

    def test_changed_data_is_rejected(self, train, finished_settings, tmp_path):
        with pytest.raises(UserError, match="data: was"):
            train(data=write_raw_dataset(tmp_path / "other", first_seed=50), **finished_settings)

    def test_fewer_steps_are_rejected(self, train, finished_settings):
        with pytest.raises(UserError, match="steps: was 24, now 12"):
            train(steps=12, **finished_settings)
