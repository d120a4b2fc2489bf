"""Tests for the migration of records, and for the half-finished runs that releases 0.2.0 and 0.4.0 stored."""

import json
import shutil
from pathlib import Path

import pytest

import segcore
from segcore import UserError
from segcore.config.fields import SettingCategory
from segcore.config.schema import Config
from segcore.runs.checkpoint_format import load_checkpoint
from segcore.runs.migrations import IMPLICIT_SETTINGS, matches_stored_code_name, migrate_sweep_record
from segcore.runs.run import Run
from segcore.storage import LocalPath, parse_storage_path
from tests.fixtures.releases import STORED_DIRECTORY, copy_stored_files, use_different_defaults


@pytest.fixture(autouse=True)
def _disable_bf16_in_muon(monkeypatch):
    """The stored runs were trained on a CPU without bf16."""
    monkeypatch.setattr("segcore.training.muon.has_native_bf16", lambda device: False)


@pytest.fixture
def release_0_2_0(cache):
    copy_stored_files("0.2.0")


@pytest.fixture
def release_0_4_0(cache):
    copy_stored_files("0.4.0")


def get_run(name):
    return Run(parse_storage_path(f"runs/{name}"))


def read_train_losses(name):
    return [row["train_loss"] for row in get_run(name).read_state().history if "train_loss" in row]


def test_every_setting_added_since_format_1_has_an_implicit_value():
    record = json.loads((STORED_DIRECTORY / "format-1/runs/sweep/unet-small_seed=0/run.json").read_text())
    settings = Config().to_flat_dict(SettingCategory.SOURCE, SettingCategory.IMMUTABLE, SettingCategory.AFFECTS_SCORES)
    assert settings.keys() - record["config"].keys() == IMPLICIT_SETTINGS.keys()


def test_trials_of_different_revisions_stay_separate():
    trials = [{"name": str(revision), "settings": {"data": "photos", "revision": revision}} for revision in (1, 3)]
    migrated = migrate_sweep_record({"format": 2, "trials": trials}, lambda name: None)
    assert [trial["settings"]["data"] for trial in migrated["trials"]] == ["photos (revision 1)", "photos"]


@pytest.mark.parametrize(
    ("stored_name", "name", "expected"),
    [
        ("old/net.py:Net", "new/net.py:Net", True),
        ("functools:partial", "net:Net(width=4)", True),
        ("net:build", "net:build(#0a1b2c)", True),
        ("net:build(#ffffff)", "net:build(#0a1b2c)", False),
        ("net:Net", "net:OtherNet", False),
        ("functools:partial", "unet", False),
    ],
)
def test_code_names_of_0_2_0_match_current_names(stored_name, name, expected):
    assert matches_stored_code_name(stored_name, name) == expected


def test_normalization_of_0_2_0_is_read_from_checkpoint(release_0_2_0):
    run = get_run("tuned")
    spec, _ = load_checkpoint(run, run.read_state().checkpoints[0])
    assert run.read_info().normalisation == (spec.mean, spec.std)


def test_normalization_of_0_2_0_skips_corrupt_checkpoint(release_0_2_0):
    run = get_run("tuned")
    expected = run.read_info().normalisation
    state = run.read_state()
    state.checkpoints.insert(0, state.checkpoints[0].model_copy(update={"file": "corrupt.safetensors"}))
    run.write_record(state)
    Path("runs/tuned/corrupt.safetensors").write_bytes(b"\xff" * 64)
    assert run.read_info().normalisation == expected


def test_current_record_is_read_without_other_files(trained, monkeypatch):
    filenames = []
    read = LocalPath.read

    def record_read(path, *arguments):
        filenames.append(path.name)
        return read(path, *arguments)

    monkeypatch.setattr(LocalPath, "read", record_read)
    Run(parse_storage_path(trained["run"])).read_info()
    assert filenames == ["run.json"]


def test_run_of_0_2_0_resumes_and_evaluates_on_its_shards(release_0_2_0, cache):
    with use_different_defaults():
        result = segcore.train(name="half", data="shards", precision="fp32", track=False)
        expected_loss = json.loads(Path("final-losses.json").read_text())["half"]
        assert read_train_losses("half") == pytest.approx([expected_loss], rel=1e-3)
        info = get_run("half").read_info()
        assert info.code == "0.2.0"
        assert info.resumed_by[0].startswith(segcore.__version__)

        shutil.rmtree(cache)
        archive = shutil.make_archive("photos", "zip", ".", "photos")
        for data in (None, archive):
            assert segcore.evaluate("runs/half", data=data, precision="fp32")["miou"] == result["miou"]


@pytest.mark.parametrize("name", ["half", "tuned"])
@pytest.mark.parametrize("settings", [{}, {"data": "photos"}], ids=str)
def test_run_of_0_2_0_on_raw_data_suggests_init(release_0_2_0, name, settings):
    with pytest.raises(UserError, match=rf"(?s)segcore 0.2.0 read or split them differently.*init=.*runs/{name}"):
        segcore.train(name=name, track=False, **settings)


@pytest.mark.parametrize("name", ["half", "tuned"])
def test_run_of_0_2_0_can_be_used_as_init(release_0_2_0, name):
    assert segcore.train(data="photos", init=f"runs/{name}", steps=2, track=False)["steps"] == 2


@pytest.mark.parametrize("name", ["half", "tuned"])
def test_run_of_0_2_0_on_raw_data_predicts_and_evaluates(release_0_2_0, name):
    assert len(segcore.predict(f"runs/{name}", "photos/images", "out")["masks"]) == 10
    result = segcore.evaluate(f"runs/{name}")
    assert result["data_changed"]
    assert result["trained_on_images"] is None


def test_shards_of_0_2_0_are_not_replaced_by_default(release_0_2_0):
    with pytest.raises(UserError, match="holds a different data set"):
        segcore.prepare("photos", "shards")
    assert segcore.inspect("shards")["fingerprint"] == get_run("half").read_info().fingerprint


@pytest.mark.parametrize("name", ["dino", "raw", "revision-1", "revision-2"])
def test_run_of_0_4_0_predicts_and_evaluates(release_0_4_0, name):
    assert segcore.predict(f"runs/{name}", "photos/images", "out")["masks"]
    assert 0 < segcore.evaluate(f"runs/{name}")["miou"] <= 1


# The tolerance for dino allows for its `early_head`, which release 0.4.0 trained with Muon.
@pytest.mark.parametrize(("name", "tolerance"), [("raw", 1e-3), ("revision-2", 1e-3), ("dino", 0.15)])
def test_run_of_0_4_0_resumes(release_0_4_0, name, tolerance):
    assert segcore.train(name=name)["steps"] == 20
    expected = json.loads(Path("expected.json").read_text())[name]["final_loss"]
    assert read_train_losses(name)[-1] == pytest.approx(expected, rel=tolerance)


def test_config_file_of_0_4_0_is_accepted(release_0_4_0):
    assert "revision: 3" in Path("runs/raw/config.yaml").read_text()
    assert segcore.train("runs/raw/config.yaml")["steps"] == 20


def test_resume_on_differently_read_data_suggests_init(release_0_4_0):
    with pytest.raises(UserError, match=r"(?s)read or split them differently.*init=.*runs/revision-1"):
        segcore.train(name="revision-1")
