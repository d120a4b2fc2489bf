import json
import subprocess
import sys
from pathlib import Path

import pytest

from segcore.cli import convert_to_cli_options
from tests.fixtures.samples import (
    FAST_CLI_ARGS,
    make_block_mask,
    make_image_from_mask,
    run_cli_json,
    run_cli_process,
    save_image,
)
from tests.fixtures.services import find_free_port

HELP_SCRIPT = """
import sys
from segcore.cli import main
try:
    main(["--help"])
finally:
    print(sorted({"torch", "numpy", "ray", "mlflow", "pydantic"} & sys.modules.keys()))
"""
DOCUMENTED_TRAIN_KEYS = (
    "miou",
    "pixel_accuracy",
    "per_class_iou",
    "parameters",
    "run",
    "steps",
    "train_seconds",
    "images_per_second",
    "mlflow_run_id",
)


@pytest.fixture(scope="module")
def train_process(data, tmp_path_factory):
    """The completed process of a short ``segcore train --json``."""
    arguments = ["train", f"data={data}", "steps=8", *FAST_CLI_ARGS, "--json"]
    process = run_cli_process(*arguments, cwd=tmp_path_factory.mktemp("cli"))
    assert process.returncode == 0, process.stderr
    return process


def test_help_does_not_import_heavy_packages():
    output = subprocess.check_output([sys.executable, "-c", HELP_SCRIPT], text=True)
    assert output.splitlines()[-1] == "[]"


def test_train_json_has_documented_keys(train_process):
    result = json.loads(train_process.stdout)
    assert [key for key in DOCUMENTED_TRAIN_KEYS if result[key] is None] == []


def test_train_reports_no_leaks_at_exit(train_process):
    assert "leaked" not in train_process.stderr


def test_evaluate_json_matches_train_json(train_process):
    result = json.loads(train_process.stdout)
    assert run_cli_json("evaluate", result["run"])["miou"] == result["miou"]


def test_inspect_prints_json(data):
    assert run_cli_json("inspect", data)["splits"]["train"]["images"] == 12


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train lrr=1", "Did you mean lr"),
        ("train no-such-preset", "neither a preset nor a file"),
        ("train data=nowhere", "nowhere does not exist"),
        ("train data={data} model=nothing", "There is no model"),
        ("train data={data} device=cuda:99", "GPUs"),
        ("train data={data} device=cuda workers=99 batch_size=99", "needs 99 GPUs"),
        ("train data={data} storage=/proc/nowhere", "/proc/nowhere"),
        ("train data={data} storage=gs://bucket", "neither a local path nor"),
        ("train data={data} model=missing.py:Net", "does not exist"),
        ("evaluate nowhere", "is not a run"),
        ("evaluate {run} --split test", "no test split"),
        ("evaluate {run} --scales large", "--scales large is invalid"),
        ("predict {run} nowhere --out out", "does not exist"),
        ("export {run} --out model.txt", ".onnx"),
        ("report {run}", "is not a sweep"),
        ("prepare {data} out --resize big", "HEIGHTxWIDTH"),
        ("ui", "no mlflow.db"),
    ],
)
def test_user_error_exits_2_with_one_message(run_cli, data, trained, command, message):
    exit_code, output = run_cli(*command.format(data=data, run=trained["run"]).split())
    assert exit_code == 2
    assert message in output
    assert output.count("Error:") == 1


@pytest.mark.parametrize(
    ("variable", "message"), [("AWS_SECRET_ACCESS_KEY", "S3 rejected"), ("AWS_ENDPOINT_URL", "Cannot reach S3")]
)
def test_invalid_s3_configuration_exits_2_with_one_line(bucket, monkeypatch, variable, message):
    monkeypatch.setenv(variable, f"http://127.0.0.1:{find_free_port()}")
    process = run_cli_process("inspect", f"{bucket}/shards")
    assert process.returncode == 2
    assert message in process.stderr
    assert len(process.stderr.splitlines()) == 1


def test_predict_continues_after_unreadable_file_and_exits_1(run_cli, trained):
    save_image(Path("in/good.png"), make_image_from_mask(make_block_mask(0)))
    Path("in/bad.png").touch()

    exit_code, output = run_cli("predict", trained["run"], "in", "--out", "out")

    assert exit_code == 1
    assert Path("out/good.png").exists()
    assert "bad.png: the file is empty" in output
    assert "Wrote 1 mask to out" in output
    assert "1 file could not be processed" in output


@pytest.mark.parametrize(
    ("command", "expected_text"),
    [
        ("evaluate {run}", "at the labels' resolution: 40x48"),
        ("inspect {data}", "train: 12 images of 40x48"),
        ("models", "18,156,275  18,156,275"),
    ],
)
def test_command_prints_text_result(run_cli, data, trained, command, expected_text):
    _, output = run_cli(*command.format(data=data, run=trained["run"]).split())
    assert expected_text in output


def test_job_arguments_convert_to_options():
    arguments = ["run", "a=b.png", "out=masks", "label_ids=true", "overlays=false", "flip=false"]
    expected = ["run", "a=b.png", "--out=masks", "--label-ids", "--no-overlays"]
    assert convert_to_cli_options("predict", arguments) == expected
