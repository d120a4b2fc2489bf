"""Tests that trials are pooled only if their settings, data and code are the same."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import yaml

import segcore
from segcore import UserError, models
from segcore.models.unet import UNet
from segcore.planning import defaults
from segcore.runs.lease import acquire_lease
from segcore.storage import parse_storage_path
from tests.fixtures.samples import FAST_SETTINGS, run_cli_json, write_raw_dataset
from tests.fixtures.services import REPOSITORY_ROOT

SWEEP_SETTINGS = FAST_SETTINGS | {"steps": 2, "name": "s"}
SWEEP_DIRECTORY = Path("runs/s")


def read_json(path):
    return json.loads(Path(path).read_text())


def get_planned_statuses(**overrides):
    """Return the status of each trial in a dry run of one stored seed and one new seed."""
    settings = SWEEP_SETTINGS | {"data": "A", "seed": [1, 2]} | overrides
    return [trial["status"] for trial in segcore.sweep(dry_run=True, **settings)["trials"]]


@pytest.fixture(scope="module")
def finished_sweep_root(raw, tmp_path_factory):
    """A directory with a sweep of two seeds on the dataset A, in which one validation image is also in train."""
    root = tmp_path_factory.mktemp("pooling")
    shutil.copytree(raw, root / "A")
    shutil.copy(root / "A/train/images/000.png", root / "A/val/images/000.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        segcore.sweep(data="A", seed=[0, 1], **SWEEP_SETTINGS)
    return root


@pytest.fixture
def finished_sweep(finished_sweep_root, tmp_path):
    """Copy the finished sweep into the working directory, and add a second dataset, B."""
    shutil.copytree(finished_sweep_root, tmp_path, dirs_exist_ok=True)
    write_raw_dataset(tmp_path / "B", first_seed=50)


@pytest.fixture(scope="module")
def extended_sweep(finished_sweep_root, tmp_path_factory):
    """The report after a third seed is added, at a time when the default learning rate and dropout have changed."""
    root = tmp_path_factory.mktemp("extended")
    shutil.copytree(finished_sweep_root, root, dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setitem(defaults.DEFAULT_LEARNING_RATES, "muon", 0.5)
        patch.setitem(models.MODELS, "unet-small", partial(models.MODELS["unet-small"], dropout=0.37))
        return segcore.sweep(name="s", seed=2)


def test_new_seed_takes_config_of_stored_trials(extended_sweep):
    (group,) = extended_sweep["groups"]
    assert group["seeds"] == [0, 1, 2]
    configs = [yaml.safe_load(Path(run, "config.yaml").read_text()) for run in group["runs"]]
    assert configs[2] == configs[0] | {"seed": 2, "name": "unet-small_seed=2"}


def test_new_seed_takes_model_args_of_stored_trials(extended_sweep):
    first_run, _, new_run = extended_sweep["groups"][0]["runs"]
    assert read_json(f"{new_run}/run.json")["model_args"] == read_json(f"{first_run}/run.json")["model_args"]


def test_extended_sweep_can_run_again(extended_sweep, monkeypatch):
    monkeypatch.chdir(Path(extended_sweep["sweep"]).parents[1])
    assert segcore.sweep(name="s", seed=range(3))["groups"] == extended_sweep["groups"]


def test_sweep_result_matches_its_type(extended_sweep):
    assert extended_sweep.keys() == segcore.SweepReport.__annotations__.keys()


@pytest.mark.usefixtures("finished_sweep")
class TestExtension:
    @pytest.mark.parametrize(
        ("key", "value"),
        [("data", "B"), ("precision", "fp32"), ("accumulate", 2), ("settle_statistics", False), ("workers", 2)],
    )
    def test_new_seed_with_changed_setting_is_rejected(self, key, value):
        with pytest.raises(UserError, match=f"{key}: was"):
            get_planned_statuses(**{key: value})

    def test_moved_or_copied_dataset_is_recognized(self):
        shutil.move("A", "moved")
        shutil.copytree("moved", "copy")
        assert get_planned_statuses(data="moved") == ["finished", "to run"]
        assert get_planned_statuses(data=["moved", "copy"]) == ["finished", "to run"]

    def test_different_dataset_adds_trials(self):
        shutil.move("A", "moved")
        assert get_planned_statuses(data=["moved", "B"]) == ["finished", "to run", "to run", "to run"]

    def test_replaced_dataset_is_rejected(self):
        shutil.rmtree("A")
        shutil.move("B", "A")
        with pytest.raises(UserError, match="A has changed"):
            get_planned_statuses()

    def test_single_trial_cannot_train_longer(self):
        with pytest.raises(UserError, match="it is a trial"):
            segcore.train(storage=SWEEP_DIRECTORY, name="unet-small_seed=0", steps=9)

    def test_trial_cannot_resume_while_sweep_runs(self):
        sweep_lease = acquire_lease(parse_storage_path(SWEEP_DIRECTORY))
        with sweep_lease, pytest.raises(UserError, match="being run by another job"):
            segcore.train(storage=SWEEP_DIRECTORY, name="unet-small_seed=0")


@pytest.mark.usefixtures("finished_sweep")
class TestReport:
    @pytest.mark.parametrize(
        ("record_changes", "config_changes"), [({"fingerprint": "x"}, {}), ({}, {"precision": "bf16"})]
    )
    def test_different_trials_of_format_1_are_separate_groups(self, record_changes, config_changes):
        format_1_record = read_json(REPOSITORY_ROOT / "tests/stored/format-1/runs/sweep/sweep.json")
        format_1_keys = format_1_record["trials"][0]["settings"]
        sweep_record = read_json(SWEEP_DIRECTORY / "sweep.json") | {"format": format_1_record["format"]}
        for trial in sweep_record["trials"]:
            del trial["contents"]
            trial["settings"] = {key: value for key, value in trial["settings"].items() if key in format_1_keys}
        (SWEEP_DIRECTORY / "sweep.json").write_text(json.dumps(sweep_record))
        run_path = SWEEP_DIRECTORY / sweep_record["trials"][1]["name"] / "run.json"
        run_record = read_json(run_path) | record_changes
        run_record["config"] |= config_changes
        run_path.write_text(json.dumps(run_record))

        assert [group["seeds"] for group in segcore.report(SWEEP_DIRECTORY)["groups"]] == [[0], [1]]

    def test_validation_leakage_adds_caveat(self):
        report = segcore.report(SWEEP_DIRECTORY)
        assert report["groups"][0]["trained_on_images"] == 1
        assert "trained on 1 validation image" in report["caveats"][0]

    def test_boundary_iou_is_not_computed_by_default(self):
        assert segcore.report(SWEEP_DIRECTORY)["groups"][0]["boundary_iou"] == []

    def test_boundary_iou_of_final_weights_is_stored(self):
        (group,) = run_cli_json("report", SWEEP_DIRECTORY, "--boundaries")["groups"]

        expected_ious = [segcore.evaluate(run, weights="latest")["mean_boundary_iou"] for run in group["runs"]]
        assert group["boundary_iou"] == pytest.approx(expected_ious, abs=1e-3)
        assert segcore.report(SWEEP_DIRECTORY)["groups"][0]["boundary_iou"] == group["boundary_iou"]
        assert "val boundary IoU" in (SWEEP_DIRECTORY / "report/report.html").read_text()

    def test_object_scores_of_final_weights_are_stored(self):
        (group,) = run_cli_json("report", SWEEP_DIRECTORY, "--objects")["groups"]

        expected_scores = [segcore.evaluate(run, weights="latest")["mean_object_f1"] for run in group["runs"]]
        assert group["object_f1"] == pytest.approx(expected_scores, abs=1e-3)
        assert segcore.report(SWEEP_DIRECTORY)["groups"][0]["object_f1"] == group["object_f1"]

    def test_trial_without_boundary_iou_adds_caveat(self):
        result_path = next(SWEEP_DIRECTORY.glob("*/result.json"))
        hidden_path = result_path.rename("hidden.json")
        segcore.report(SWEEP_DIRECTORY, boundaries=True)
        hidden_path.rename(result_path)

        report = segcore.report(SWEEP_DIRECTORY)

        assert len(report["groups"][0]["boundary_iou"]) == 1
        assert any("1 of 2 finished trials have no boundary IoU" in caveat for caveat in report["caveats"])

    def test_boundary_iou_on_changed_dataset_is_rejected(self):
        for path in SWEEP_DIRECTORY.glob("*/run.json"):
            path.write_text(json.dumps(read_json(path) | {"fingerprint": "outdated"}))
        with pytest.raises(UserError, match="has changed"):
            segcore.report(SWEEP_DIRECTORY, boundaries=True)


@pytest.mark.parametrize(
    "factories",
    [
        [partial(UNet, width=8), partial(UNet, width=16)],
        [lambda class_count: UNet(class_count, 8), lambda class_count: UNet(class_count, 16)],
        [lambda class_count, width=width: UNet(class_count, width) for width in (8, 16)],
    ],
    ids=["partial", "constant", "default_argument"],
)
def test_factories_with_different_arguments_are_separate_trials(factories):
    assert len(segcore.sweep(model=factories, dry_run=True)["trials"]) == 2


def test_changed_model_code_is_rejected(data):
    source_template = "import torch\ndef Net(n): return torch.nn.Conv2d(3, n, {})"
    settings = SWEEP_SETTINGS | {"data": data, "model": "net.py:Net", "model_args": {}}
    Path("net.py").write_text(source_template.format("1"))
    segcore.sweep(seed=0, **settings)

    Path("net.py").write_text(source_template.format("3, padding=1"))

    with pytest.raises(UserError, match=r"net\.py:Net has changed"):
        segcore.sweep(seed=1, **settings)
