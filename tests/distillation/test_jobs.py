"""``jobs/distill.py``, run with ``ray job submit`` on a real Ray head with real S3 and MLflow servers."""

import pytest

import segcore
from tests.distillation.conftest import UNLABELED_COUNT
from tests.fixtures.ray_nodes import RayHead
from tests.fixtures.samples import FAST_CLI_ARGS, assert_tracked_once, copy_to_storage


@pytest.mark.slow
def test_distill_job_labels_on_ray_data_and_trains_on_s3(trained, unlabeled, bucket, mlflow_server, tmp_path):
    copy_to_storage(unlabeled, f"{bucket}/images")
    arguments = [trained["run"], f"{bucket}/images", f"storage={bucket}/runs", "name=student", "views=2", "steps=25"]
    with RayHead(tmp_path, {"MLFLOW_TRACKING_URI": mlflow_server.url}) as head:
        output = head.make_submit_process("jobs/distill.py", *arguments, *FAST_CLI_ARGS).run_to_success()
    _, mlflow_run = assert_tracked_once(mlflow_server.url, "student", 25)
    assert "On Ray Data" in output
    assert f"labeled {UNLABELED_COUNT} images from 2 views" in output
    assert mlflow_run.data.metrics["best_miou"] == segcore.evaluate(f"{bucket}/runs/student")["miou"]
