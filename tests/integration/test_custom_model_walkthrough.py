"""The commands of ``docs/custom-model-on-cluster.md``, on simulated KubeRay clusters that start without workers."""

import json
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest

import segcore
from segcore.storage import parse_storage_path
from tests.fixtures.kubernetes import requires_kubernetes_tools
from tests.fixtures.ray_nodes import create_ray_home
from tests.fixtures.samples import find_mlflow_runs, make_block_mask, make_image_from_mask
from tests.fixtures.services import REPOSITORY_ROOT, ManagedProcess
from tests.integration.kuberay import DASHBOARD_URL, MLFLOW_URL, FakeKubeRayOperator, PodSimulator, call_kubernetes_api

pytestmark = [pytest.mark.slow, requires_kubernetes_tools, pytest.mark.usefixtures("isolated_model_imports")]

PAGE_PATH = REPOSITORY_ROOT / "docs/custom-model-on-cluster.md"
JOB_DIRECTORY = Path("k8s/jobs/custom-model")
SMALL_SWEEP_ARGS = "seed=0,1 steps=2 crop=32 batch_size=2 model_args.width=4 score_train=false cpus=2"
TRIAL_COUNT = 8

# Ray cannot pickle a module that is imported inside a method, so the workers need the file themselves.
NET_SOURCE = """
from torch import nn


class Net(nn.Conv2d):
    def __init__(self, num_classes, width):
        from net_constants import KERNEL_SIZE

        super().__init__(3, num_classes, KERNEL_SIZE, padding="same")
"""


def find_documented_command(prefix):
    """Return the only command on the page that starts with ``prefix``."""
    lines = PAGE_PATH.read_text().replace("\\\n", "").splitlines()
    (command,) = (line for line in lines if line.startswith(prefix))
    return command


def make_small_sweep(command, name):
    return command.replace("seed=0..4", SMALL_SWEEP_ARGS).replace("net-against-dssc", name)


def replace_in_file(path, old_text, new_text):
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))


@pytest.fixture
def run_on_laptop(pods: PodSimulator, raw, tmp_path):
    """Create the researcher's files, upload the dataset, and return a function that runs a shell command."""
    shutil.copytree(raw, "photos")
    Path("src").mkdir()
    Path("src/net.py").write_text(NET_SOURCE)
    Path("src/net_constants.py").write_text("KERNEL_SIZE = 3")
    env = create_ray_home(tmp_path / "home") | pods.auth_env
    env |= {"BUCKET": "segcore", "RAY_API_SERVER_ADDRESS": DASHBOARD_URL, "PYTHONPATH": REPOSITORY_ROOT}

    def run(command):
        Path("command.log").unlink(missing_ok=True)
        return ManagedProcess(["bash", "-c", command], "command.log", env).run_to_success(timeout=1500)

    run(find_documented_command("segcore prepare"))
    return run


def assert_sweep_is_reported(name):
    """Assert that all trials finished, and that MLflow has the report."""
    report = parse_storage_path(f"s3://segcore/runs/{name}/report/report.json").read_json()
    assert sum(len(group["seeds"]) for group in report["groups"]) == TRIAL_COUNT
    client, (sweep_run,) = find_mlflow_runs(MLFLOW_URL, name)
    assert "report/report.html" in [
        artifact.path for artifact in client.list_artifacts(sweep_run.info.run_id, "report")
    ]


def assert_custom_trial_has_mlflow_model(name, monkeypatch):
    """Assert that a trial's MLflow model predicts as the trial does with the laptop's source files."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", MLFLOW_URL)
    trial_filter = f"tags.sweep = '{name}' and params.model LIKE '%:Net'"
    trial, *_ = mlflow.search_runs(experiment_names=["segcore"], filter_string=trial_filter, output_format="list")
    image = make_image_from_mask(make_block_mask(0))

    (labels,) = mlflow.pyfunc.load_model(f"runs:/{trial.info.run_id}/model").predict(image[None])

    expected = segcore.load(trial.data.tags["segcore.run"], model="src/net.py:Net").predict(image)
    np.testing.assert_array_equal(labels, expected)


def test_sweep_is_submitted_with_ray_job_submit(pods: PodSimulator, run_on_laptop, monkeypatch):
    name = "through-ray"
    with FakeKubeRayOperator(pods, "persistent", pods.get_spec("RayCluster", "segcore")) as cluster:
        assert cluster.get_replica_counts() == {"cpu": 0}
        cluster.set_max_replicas(1)
        assert "Waiting for" in run_on_laptop(make_small_sweep(find_documented_command("ray job submit"), name))

    assert_sweep_is_reported(name)
    assert_custom_trial_has_mlflow_model(name, monkeypatch)
    assert "report.html" in run_on_laptop(make_small_sweep(find_documented_command("segcore report"), name))
    run_on_laptop(make_small_sweep(find_documented_command("segcore predict"), name))
    assert list(Path("masks").rglob("*.png"))


def test_sweep_is_submitted_with_kubectl_apply(pods: PodSimulator, run_on_laptop, monkeypatch):
    name = "through-kubectl"
    shutil.copytree(REPOSITORY_ROOT / "k8s", "k8s")
    replace_in_file(Path("k8s/jobs/site/kustomization.yaml"), "overlays/gpu", "overlays/cpu")
    replace_in_file(JOB_DIRECTORY / "kustomization.yaml", "- net.py", "- net.py\n      - net_constants.py")
    (JOB_DIRECTORY / "job.yaml").write_text(make_small_sweep((JOB_DIRECTORY / "job.yaml").read_text(), name))
    run_on_laptop(find_documented_command("cp src/"))
    run_on_laptop(find_documented_command("kubectl apply"))

    # The cluster is built only from what the API server now stores.
    job_spec = json.loads(call_kubernetes_api("get", "rayjob", "custom-model", "-ojson"))["spec"]
    for config_map in json.loads(call_kubernetes_api("get", "configmaps", "-ojson"))["items"]:
        pods.config_maps[config_map["metadata"]["name"]] = config_map["data"]
    with FakeKubeRayOperator(pods, "custom-model", job_spec["rayClusterSpec"]) as cluster:
        assert cluster.get_replica_counts() == {"cpu": 0}
        cluster.set_max_replicas(1)
        assert "Waiting for" in cluster.run_job(job_spec["entrypoint"])

    assert_sweep_is_reported(name)
    assert_custom_trial_has_mlflow_model(name, monkeypatch)
