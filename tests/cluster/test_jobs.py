"""The scripts in ``jobs/``, run with ``ray job submit`` on a real Ray head with real S3 and MLflow servers."""

import json
import re
import uuid

import pytest

import segcore
from segcore.storage import parse_storage_path
from tests.fixtures.ray_nodes import RayHead
from tests.fixtures.samples import FAST_CLI_ARGS, assert_tracked_once, copy_to_storage
from tests.fixtures.services import REPOSITORY_ROOT

S3_ROOT = f"s3://test/{uuid.uuid4().hex[:8]}"
RUN_URL = f"{S3_ROOT}/runs/job"
STEPS = 25


@pytest.fixture(scope="module")
def head(s3_server, mlflow_server, tmp_path_factory):
    with RayHead(tmp_path_factory.mktemp("head"), {"MLFLOW_TRACKING_URI": mlflow_server.url}) as head:
        yield head


@pytest.fixture(scope="module")
def shards_url(head: RayHead, raw):
    """Run the prepare job on a copy of ``raw`` in S3, and return the URL of its output."""
    copy_to_storage(raw, f"{S3_ROOT}/raw")
    head.make_submit_process("jobs/prepare.py", f"{S3_ROOT}/raw", f"{S3_ROOT}/shards", "resize=32x40").run_to_success()
    return f"{S3_ROOT}/shards"


@pytest.fixture(scope="module")
def train_output(head: RayHead, shards_url):
    """Train the run at ``RUN_URL`` on two workers, and return the job's log."""
    args = [f"data={shards_url}", f"storage={S3_ROOT}/runs", "name=job", "workers=2", f"steps={STEPS}"]
    return head.make_submit_process("jobs/train_dssc.py", *args, *FAST_CLI_ARGS).run_to_success()


@pytest.fixture(scope="module")
def tracked(mlflow_server, train_output):
    """Return the MLflow client and the MLflow run of the training job."""
    return assert_tracked_once(mlflow_server.url, "job", STEPS)


def test_prepare_job_accepts_options_as_key_value_pairs(shards_url):
    assert segcore.inspect(shards_url)["resize"] == [32, 40]


def test_train_job_logs_scores_without_ray_messages(train_output):
    assert "Val mIoU" in train_output
    assert not re.search(r"\(RayTrainWorker|TrainController|Warning", train_output)


def test_train_job_tracks_scores_and_settings(tracked):
    _, mlflow_run = tracked
    expected_params = {"parameters", "parameters_with_statistics", "data_fingerprint", "lr", "optimizer.name"}
    assert mlflow_run.data.metrics["best_miou"] == segcore.evaluate(RUN_URL)["miou"]
    assert expected_params <= mlflow_run.data.params.keys()
    assert mlflow_run.data.tags["code_version"].startswith(segcore.__version__)


def test_train_job_uploads_model_and_artifacts(tracked):
    client, mlflow_run = tracked
    run_id = mlflow_run.info.run_id
    models = client.search_logged_models([mlflow_run.info.experiment_id], f"source_run_id = '{run_id}'")
    artifact_paths = {artifact.path for artifact in client.list_artifacts(run_id)}
    assert [model.name for model in models] == ["model"]
    assert {"predictions.png", "confusion_matrix.png"} <= artifact_paths


def test_train_job_does_not_leak_s3_secret(s3_server, train_output, tracked):
    _, mlflow_run = tracked
    secret = s3_server.client_env["AWS_SECRET_ACCESS_KEY"]
    assert secret not in train_output
    assert secret not in json.dumps(mlflow_run.to_dictionary(), default=str)
    assert secret not in parse_storage_path(f"{RUN_URL}/run.json").read().decode()


@pytest.mark.usefixtures("train_output")
def test_predict_job_skips_unreadable_image(head: RayHead):
    images_url = f"{S3_ROOT}/raw/val/images"
    output_url = f"{S3_ROOT}/out"
    parse_storage_path(f"{images_url}/broken.png").write(b"broken")

    args = [RUN_URL, images_url, f"out={output_url}", "workers=2", "overlays=false"]
    with head.make_submit_process("jobs/predict.py", *args) as job:
        assert job.wait() != 0, job.output

    assert "5 masks" in job.output
    assert b"broken.png" in parse_storage_path(f"{output_url}/failed.csv").read()
    # A local prediction recognizes the workers' outputs as up to date.
    assert segcore.predict(RUN_URL, images_url, output_url, overlays=False)["kept"] == 5


def test_job_fails_immediately_without_enough_gpus(head: RayHead, data):
    with head.make_submit_process("jobs/train_dssc.py", f"data={data}", "device=cuda", "workers=8") as job:
        assert job.wait(timeout=60) != 0
    assert "needs 8 GPUs" in job.output
    assert "Traceback" not in job.output


@pytest.mark.slow
def test_run_is_stored_outside_uploaded_working_directory(head: RayHead, data):
    entrypoint = ["python", "train_dssc.py", f"data={data}", *FAST_CLI_ARGS, "steps=4", "name=uploaded", "track=false"]
    head.make_submit_process("--working-dir", REPOSITORY_ROOT / "jobs", "--", *entrypoint).run_to_success()
    assert (head.directory / "segcore/runs/uploaded/result.json").exists()
