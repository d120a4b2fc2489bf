"""The commands and environment of the manifests, on simulated KubeRay clusters that start without workers."""

import copy
import json
from pathlib import Path

import pytest

import segcore
from tests.fixtures.kubernetes import render_manifests, requires_kubernetes_tools
from tests.fixtures.samples import SHARED_DIRECTORY, assert_tracked_once, copy_to_storage
from tests.fixtures.services import get_http_status, wait_until
from tests.integration.kuberay import DASHBOARD_URL, MLFLOW_URL, FakeKubeRayOperator, PodSimulator

pytestmark = [pytest.mark.slow, requires_kubernetes_tools]

CAMVID_DIRECTORY = SHARED_DIRECTORY / "data/camvid"
CAMVID_ARGS = "data=s3://$BUCKET/camvid storage=s3://$BUCKET/runs steps=40"
MIN_RANDOM_SECRET_LENGTH = 21  # Shorter values, such as the access key ID, are not random.


@pytest.fixture
def camvid_in_s3(pods):
    if not CAMVID_DIRECTORY.is_dir():
        pytest.skip("CamVid is not in ../shared/data")
    segcore.prepare(CAMVID_DIRECTORY, "s3://segcore/camvid")


def test_demo_job_runs_from_manifests(pods: PodSimulator, tmp_path):
    job_spec = pods.get_spec("RayJob", "demo")
    with FakeKubeRayOperator(pods, "demo", job_spec["rayClusterSpec"]) as cluster:
        assert cluster.get_replica_counts() == {"cpu": 0}
        assert "Waiting for 1 worker with 2 CPU" in cluster.run_job(job_spec["entrypoint"])
        assert cluster.get_replica_counts() == {"cpu": 1}

        # A retry finds the finished run, and starts no worker.
        retry_output = cluster.run_job(job_spec["entrypoint"])
        assert "already" in retry_output
        assert "On Ray" not in retry_output
        assert get_http_status(f"{DASHBOARD_URL}/api/jobs/") == 401

    sync_template = pods.get_spec("CronJob", "sync")["jobTemplate"]["spec"]["template"]
    pods.make_container_process("sync", sync_template).run_to_success()

    client, mlflow_run = assert_tracked_once(MLFLOW_URL, "demo", 500)
    assert mlflow_run.data.metrics["best_miou"] > 0.8
    figure_path = client.download_artifacts(mlflow_run.info.run_id, "predictions.png", str(tmp_path))
    assert Path(figure_path).stat().st_size > 0

    # The stored run is not readable without credentials, and no credential appears in a log or in MLflow.
    assert get_http_status("http://s3:8333/segcore/runs/demo/run.json") == 403
    logs = "".join(process.output for process in pods.processes)
    visible_text = logs + json.dumps(mlflow_run.to_dictionary(), default=str)
    secret_values = [value for secret in pods.secrets.values() for value in secret.values()]
    assert [value for value in secret_values if len(value) >= MIN_RANDOM_SECRET_LENGTH and value in visible_text] == []


@pytest.mark.usefixtures("pod_simulator")
@pytest.mark.parametrize("url", [MLFLOW_URL, "http://localhost:5000"])
def test_mlflow_requires_authentication(url):
    assert get_http_status(f"{url}/") == 401


@pytest.mark.usefixtures("camvid_in_s3")
def test_camvid_trains_from_s3_on_two_workers(pods: PodSimulator):
    settings = "name=train_dssc model=dssc-unet-small validate_every=40 workers=2 cpus=1"
    with FakeKubeRayOperator(pods, "train-dssc", pods.get_spec("RayCluster", "segcore")) as cluster:
        cluster.run_job(f"jobs/train_dssc.py {CAMVID_ARGS} {settings}")

    _, mlflow_run = assert_tracked_once(MLFLOW_URL, "train_dssc", 40)
    assert mlflow_run.data.metrics["best_miou"] > 0.15
    assert mlflow_run.data.tags["hardware"].startswith("2 ×")


@pytest.mark.usefixtures("camvid_in_s3")
def test_camvid_sweep_shares_one_worker_pod(pods: PodSimulator):
    settings = "name=sweep model=quick-unet lr=1e-3,1e-5 score_train=false cpus=1"
    with FakeKubeRayOperator(pods, "sweep", pods.get_spec("RayCluster", "segcore")) as cluster:
        cluster.run_job(f"jobs/sweep.py {CAMVID_ARGS} {settings}")
        assert cluster.get_replica_counts() == {"cpu": 1}

    _, high_lr_run = assert_tracked_once(MLFLOW_URL, "lr=0.001_seed=0", 40)
    _, low_lr_run = assert_tracked_once(MLFLOW_URL, "lr=1e-05_seed=0", 40)
    assert high_lr_run.data.metrics["best_miou"] > low_lr_run.data.metrics["best_miou"]


def test_only_gpu_jobs_start_gpu_pods(pods: PodSimulator, raw):
    spec = copy.deepcopy(pods.get_spec("RayCluster", "segcore"))
    (gpu_cluster,) = (resource for resource in render_manifests("overlays/gpu") if resource["kind"] == "RayCluster")
    cpu_group = spec["workerGroupSpecs"][0] | {"maxReplicas": 1}
    gpu_group = gpu_cluster["spec"]["workerGroupSpecs"][1]
    spec["workerGroupSpecs"] = [cpu_group, gpu_group]
    copy_to_storage(raw, "s3://segcore/raw")
    args = "data=s3://$BUCKET/shards storage=s3://$BUCKET/runs model=unet-small model_args.width=4 track=false"

    with FakeKubeRayOperator(pods, "mixed", spec) as cluster:
        cluster.run_job("jobs/prepare.py s3://$BUCKET/raw s3://$BUCKET/shards")

        # The sweep fills the CPU group, so the training job has to wait.
        with cluster.make_submit_process(f"jobs/sweep.py {args} device=cpu seed=0..3 steps=300") as sweep_job:
            wait_until(lambda: "4 trials" in sweep_job.output, description="the sweep")
            cluster.run_job(f"jobs/train_dssc.py {args} device=cpu steps=4")
            assert sweep_job.wait(timeout=600) == 0, sweep_job.output
        assert cluster.get_replica_counts() == {"cpu": 1, "gpu": 0}

        with cluster.make_submit_process(f"jobs/train_dssc.py {args} workers=2") as gpu_job:
            wait_until(lambda: cluster.get_replica_counts()["gpu"] == 2, description="GPU pods")
            wait_until(lambda: "2 workers with 6 CPU and 1 GPU each" in gpu_job.output)
