"""Jobs on a cluster that starts without workers, under Ray's real autoscaler.

The GPUs are fake resources, so a job that requests one can be observed only until its workers start.
"""

import pytest

import segcore
from tests.fixtures.ray_nodes import AutoscalingRayHead
from tests.fixtures.samples import FAST_CLI_ARGS, assert_tracked_once, write_raw_dataset
from tests.fixtures.services import wait_until

pytestmark = pytest.mark.slow

TRAIN_SCRIPT = "jobs/train_dssc.py"
CPU_NODE_TYPES = {"cpu": ({"CPU": 1}, 2)}
CPU_AND_GPU_NODE_TYPES = CPU_NODE_TYPES | {"gpu": ({"CPU": 4, "GPU": 1}, 2)}
AUTO_DEVICE_ARGS = [arg for arg in FAST_CLI_ARGS if arg != "device=cpu"]


@pytest.fixture
def head(tmp_path):
    with AutoscalingRayHead(tmp_path / "head", {}, CPU_AND_GPU_NODE_TYPES) as head:
        yield head


def test_infeasible_gpu_request_fails_without_starting_nodes(head: AutoscalingRayHead, data):
    with head.make_submit_process(TRAIN_SCRIPT, f"data={data}", "workers=3") as job:
        assert job.wait() != 0
    assert "needs 3 GPUs, but only 2 are available" in job.output
    assert head.list_worker_resources() == []


def test_only_gpu_jobs_start_gpu_nodes(mlflow_server, data, tmp_path):
    env = {"MLFLOW_TRACKING_URI": mlflow_server.url}
    cpu_args = [f"data={data}", *FAST_CLI_ARGS, "steps=12"]
    with AutoscalingRayHead(tmp_path / "head", env, CPU_AND_GPU_NODE_TYPES) as head:
        output = head.make_submit_process(TRAIN_SCRIPT, *cpu_args, "workers=2", "name=scaled").run_to_success()
        assert "Waiting for 2 workers with 1 CPU each" in output
        assert_tracked_once(mlflow_server.url, "scaled", 12)

        head.make_submit_process("jobs/sweep.py", *cpu_args, "lr=1e-3,1e-5", "seed=0,1", "track=false").run_to_success()
        assert len(head.list_worker_resources()) == 2
        assert head.count_gpu_nodes() == 0

        # device=auto must request a GPU although only CPU nodes are running.
        with head.make_submit_process(TRAIN_SCRIPT, f"data={data}", *AUTO_DEVICE_ARGS, "track=false") as job:
            wait_until(head.count_gpu_nodes, description="a GPU node")
            wait_until(lambda: "Waiting for 1 worker with 4 CPU and 1 GPU" in job.output)


def test_sweep_requests_gpu_fractions(head: AutoscalingRayHead, data):
    args = [f"data={data}", *AUTO_DEVICE_ARGS, "seed=0..7", "track=false"]
    with head.make_submit_process("jobs/sweep.py", *args) as job:
        wait_until(lambda: "Waiting for 1 worker with 2 CPU and 0.5 GPU" in job.output, description="a shared GPU")
    assert "2 trials share each GPU" in job.output


def test_cpu_jobs_wait_for_each_other_without_starting_gpu_nodes(head: AutoscalingRayHead, data, tmp_path):
    raw = write_raw_dataset(tmp_path / "raw", {"train": 600, "val": 5})
    output = head.make_submit_process("jobs/prepare.py", raw, tmp_path / "shards").run_to_success()
    assert "Waiting for 1 worker" in output
    assert segcore.inspect(tmp_path / "shards")["splits"]["train"]["images"] == 600

    args = [TRAIN_SCRIPT, f"data={data}", *FAST_CLI_ARGS, "track=false"]
    with head.make_submit_process(*args, "workers=2:4", "steps=1200", "validate_every=50") as first_job:
        wait_until(lambda: "val mIoU" in first_job.output, description="the first validation")
        second_output = head.make_submit_process(*args, "steps=4").run_to_success()
        assert "Waiting for other jobs" in second_output
        assert first_job.wait() == 0, first_job.output
    assert len(head.list_worker_resources()) == 2
    assert head.count_gpu_nodes() == 0


def test_unreadable_autoscaler_config_falls_back_to_cpus(data, tmp_path):
    args = [TRAIN_SCRIPT, f"data={data}", *AUTO_DEVICE_ARGS, "steps=4", "workers=2", "track=false"]
    with AutoscalingRayHead(tmp_path / "head", {}, CPU_NODE_TYPES, hide_config=True) as head:
        assert "2 workers with 1 CPU each" in head.make_submit_process(*args).run_to_success()

        with head.make_submit_process(*args, "device=cuda") as job:
            assert job.wait() != 0
        assert "needs 2 GPUs" in job.output


def test_unreadable_autoscaler_config_discovers_gpus(data, tmp_path):
    args = [TRAIN_SCRIPT, f"data={data}", *AUTO_DEVICE_ARGS, "steps=4", "workers=2", "track=false"]
    with (
        AutoscalingRayHead(tmp_path / "head", {}, CPU_AND_GPU_NODE_TYPES, hide_config=True) as head,
        head.make_submit_process(*args) as job,
    ):
        wait_until(lambda: "On Ray" in job.output or not job.is_running(), description="workers")
        assert "2 workers with 4 CPU and 1 GPU each" in job.output
        assert head.count_gpu_nodes() == 2


def test_autoscaler_v1_starts_only_cpu_nodes(data, tmp_path):
    args = [TRAIN_SCRIPT, f"data={data}", *FAST_CLI_ARGS, "steps=4", "workers=2:4", "track=false"]
    with AutoscalingRayHead(tmp_path / "head", {"RAY_enable_autoscaler_v2": 0}, CPU_AND_GPU_NODE_TYPES) as head:
        head.make_submit_process(*args).run_to_success()
        assert len(head.list_worker_resources()) >= 2  # Version 1 can start a third node, despite max_workers=2.
        assert head.count_gpu_nodes() == 0
