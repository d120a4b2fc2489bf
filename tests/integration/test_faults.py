"""Fault injection on a Ray cluster of two nodes without a shared disk, with real S3 and MLflow servers.

Each training test must end with a finished run, and with one MLflow run that has one value per step. If the worker
count stayed the same, the weights must also equal those of an uninterrupted run.
"""

import re
import shutil
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from huggingface_hub import try_to_load_from_cache

import segcore
from segcore.data.prepare import builder
from segcore.runs.run import Run, RunResult
from segcore.storage import parse_storage_path
from tests.fixtures import custom_models
from tests.fixtures.ray_nodes import RayHead, RayWorker
from tests.fixtures.samples import (
    FAST_CLI_ARGS,
    assert_tracked_once,
    find_mlflow_runs,
    has_same_weights,
    run_cli_process,
)
from tests.fixtures.services import BIN_DIRECTORY, ManagedProcess, MlflowServer, S3Server, wait_until

pytestmark = pytest.mark.slow

STEPS = 400
OUTAGE_SECONDS = 60
REFERENCE_RUN_NAME = "uninterrupted"
TRAIN_SCRIPT = "jobs/train_dssc.py"
DINOV2_REPOSITORY = "timm/vit_small_patch14_dinov2.lvd142m"
WORKER_PROCESS_PATTERN = "^ray::RayTrainWorker"
WORKER_FAILURE_MESSAGE = "A worker failed"


class ClusterHarness:
    """A Ray cluster with its servers, and helpers to submit and inspect runs by name."""

    def __init__(self, head: RayHead, s3_server: S3Server, mlflow_server: MlflowServer, directory: Path):
        self.head = head
        self.s3_server = s3_server
        self.mlflow_server = mlflow_server
        self.directory = directory
        self.nodes: list[RayWorker] = []
        self.s3_root = f"s3://test/{uuid.uuid4().hex[:8]}"
        self._submission_ids: dict[ManagedProcess, str] = {}

    def add_node(self):
        index = len(self.nodes)
        node = RayWorker(self.head, f"127.0.0.{10 + index}", self.directory / f"node-{index}.log")
        self.nodes.append(node.start())

    def replace_last_node(self):
        self.nodes[-1].kill()
        self.add_node()

    def make_location_args(self, name):
        return [f"data={self.s3_root}/shards", f"storage={self.s3_root}/runs", f"name={name}"]

    def make_train_args(self, name, *overrides):
        defaults = [*FAST_CLI_ARGS, f"steps={STEPS}", "workers=2", "cpus=1", "checkpoint_seconds=1"]
        return [*self.make_location_args(name), *defaults, *overrides]

    def submit_job(self, script, *args) -> ManagedProcess:
        submission_id = uuid.uuid4().hex
        job = self.head.make_submit_process(f"--submission-id={submission_id}", script, *args)
        self._submission_ids[job] = submission_id
        return job.start()

    def submit_run(self, name, *overrides) -> ManagedProcess:
        return self.submit_job(TRAIN_SCRIPT, *self.make_train_args(name, *overrides))

    def submit_custom_model_run(self, name, class_name, *overrides) -> ManagedProcess:
        """Submit a run with a model of ``custom_models``, from a file that only the head has."""
        shutil.copy(custom_models.__file__, self.head.directory / "user_models.py")
        args = self.make_train_args(name, f"model=user_models.py:{class_name}", *overrides)
        return self.submit_job(TRAIN_SCRIPT, *(arg for arg in args if not arg.startswith("model_args.")))

    def submit_and_wait_for_checkpoint(self, name, *overrides) -> ManagedProcess:
        """Submit a run, and return while it is training, after it has saved at least 20 further steps."""
        initial_step = self.read_saved_step(name)
        job = self.submit_run(name, *overrides)
        wait_until(
            lambda: self.read_saved_step(name) > initial_step + 20 or not job.is_running(), description="a checkpoint"
        )
        assert initial_step < self.read_saved_step(name) < STEPS, job.output
        return job

    def start_local_run(self, name) -> ManagedProcess:
        """Start a single-worker run without Ray, on the cluster's storage."""
        command = [BIN_DIRECTORY / "segcore", "train", *self.make_train_args(name, "workers=1")]
        return ManagedProcess(command, self.directory / f"{name}.log", {"OMP_NUM_THREADS": 1}).start()

    def stop_job(self, job: ManagedProcess):
        self.head.make_job_process("stop", self._submission_ids[job]).run_to_success()
        job.wait()

    def simulate_s3_outage(self):
        self.s3_server.kill()
        time.sleep(OUTAGE_SECONDS)
        self.s3_server.start()

    def get_run(self, name) -> Run:
        return Run(parse_storage_path(f"{self.s3_root}/runs/{name}"))

    def read_saved_step(self, name) -> int:
        return max((checkpoint.step for checkpoint in self.get_run(name).read_state().checkpoints), default=0)

    def assert_run_finishes(self, job: ManagedProcess, name, reference_name=REFERENCE_RUN_NAME) -> RunResult:
        """Wait for ``job`` and check its run. If ``reference_name`` is set, the two runs must have equal weights."""
        assert job.wait() == 0, job.output
        run = self.get_run(name)
        result = run.read_result()
        assert result is not None
        assert result.status == "finished"
        assert self.read_saved_step(name) == STEPS
        assert_tracked_once(self.mlflow_server.url, name, STEPS)
        if reference_name:
            assert has_same_weights(run.directory, self.get_run(reference_name).directory)
        return result


def find_child_processes(node: ManagedProcess, pattern) -> list[psutil.Process]:
    """Return the descendants of a Ray node whose command line matches ``pattern``."""
    matches = []
    for process in psutil.Process(node.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if re.search(pattern, " ".join(process.cmdline())):
                matches.append(process)
    return matches


@pytest.fixture(scope="module")
def cluster(s3_server, mlflow_server, raw, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    env = {"MLFLOW_TRACKING_URI": mlflow_server.url, "RAY_JOB_STOP_WAIT_TIME_S": 100}
    with RayHead(directory / "head", env, cpus=1, address="127.0.0.2") as head, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
        patch.setattr(builder, "SHARD_ROWS", 4)
        cluster = ClusterHarness(head, s3_server, mlflow_server, directory)
        try:
            cluster.add_node()
            segcore.prepare(raw, f"{cluster.s3_root}/shards")
            cluster.assert_run_finishes(cluster.submit_run(REFERENCE_RUN_NAME), REFERENCE_RUN_NAME)
            yield cluster
        finally:
            for node in cluster.nodes:
                node.kill()


@pytest.fixture
def small_disk(tmp_path):
    """Yield the mount point of an empty 20 MB file system."""
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "none", mount_point], check=True)
    yield mount_point
    subprocess.run(["umount", mount_point], check=True)


def test_run_survives_killed_worker(cluster: ClusterHarness):
    job = cluster.submit_and_wait_for_checkpoint("worker")
    (worker,) = find_child_processes(cluster.nodes[-1], WORKER_PROCESS_PATTERN)
    worker.kill()
    cluster.assert_run_finishes(job, "worker")
    assert WORKER_FAILURE_MESSAGE in job.output


def test_run_survives_lost_node(cluster: ClusterHarness):
    job = cluster.submit_and_wait_for_checkpoint("node")
    cluster.replace_last_node()
    cluster.assert_run_finishes(job, "node")


def test_drained_node_saves_checkpoint(cluster: ClusterHarness):
    def has_logged_metrics():
        _, mlflow_runs = find_mlflow_runs(cluster.mlflow_server.url, "drain")
        return any(mlflow_run.data.metrics for mlflow_run in mlflow_runs)

    # Periodic checkpoints are disabled, so the run can resume only from the checkpoint that the drain triggers.
    job = cluster.submit_run("drain", "checkpoint_seconds=9999", "validate_every=9999")
    wait_until(has_logged_metrics, description="training")
    cluster.nodes[-1].terminate()
    cluster.add_node()

    cluster.assert_run_finishes(job, "drain")
    assert "being drained" in job.output
    assert "Resuming from step" in job.output
    assert WORKER_FAILURE_MESSAGE not in job.output


def test_run_resumes_after_lease_of_killed_driver_expires(cluster: ClusterHarness):
    job = cluster.submit_and_wait_for_checkpoint("driver")
    for driver in find_child_processes(cluster.head, r"python.*train_dssc\.py"):
        driver.kill()
    assert job.wait() != 0
    cluster.assert_run_finishes(cluster.submit_run("driver"), "driver")


def test_ray_job_stop_saves_checkpoint(cluster: ClusterHarness):
    job = cluster.submit_and_wait_for_checkpoint("stopped")
    cluster.stop_job(job)
    assert re.search(rf"Stopped.* step {cluster.read_saved_step('stopped')}\b", job.output), job.output
    cluster.assert_run_finishes(cluster.submit_run("stopped"), "stopped")


def test_concurrent_submission_is_rejected(cluster: ClusterHarness):
    first_job = cluster.submit_and_wait_for_checkpoint("twice")
    worker = find_child_processes(cluster.head, WORKER_PROCESS_PATTERN)[0]
    worker.suspend()  # This keeps the first job from finishing while the second one starts.

    second_job = cluster.submit_run("twice")
    assert second_job.wait() != 0
    assert "another job" in second_job.output

    worker.resume()
    cluster.assert_run_finishes(first_job, "twice")


def test_run_moves_from_local_process_to_ray_and_back(cluster: ClusterHarness):
    assert cluster.start_local_run("local").wait() == 0

    local_process = cluster.start_local_run("moved")
    wait_until(lambda: cluster.read_saved_step("moved"), description="a checkpoint")
    assert local_process.terminate() == segcore.Interrupted.exit_code
    cluster.stop_job(cluster.submit_and_wait_for_checkpoint("moved", "workers=1"))

    cluster.assert_run_finishes(cluster.start_local_run("moved"), "moved", reference_name="local")


def test_run_resumes_with_different_worker_count(cluster: ClusterHarness):
    cluster.stop_job(cluster.submit_and_wait_for_checkpoint("rescaled", "workers=1"))
    result = cluster.assert_run_finishes(cluster.submit_run("rescaled"), "rescaled", reference_name=None)
    assert result.hardware.startswith("2 ×")


def test_elastic_run_continues_with_fewer_workers(cluster: ClusterHarness):
    job = cluster.submit_and_wait_for_checkpoint("elastic", "workers=1:2")
    cluster.nodes[-1].kill()
    try:
        result = cluster.assert_run_finishes(job, "elastic", reference_name=None)
    finally:
        cluster.add_node()
    assert result.hardware.startswith("1 ×")


def test_run_survives_s3_outage_during_shard_read(cluster: ClusterHarness):
    # Without a cache, every sample is read from S3.
    job = cluster.submit_and_wait_for_checkpoint("s3-reads", "cache_gb=0")
    cluster.simulate_s3_outage()
    cluster.assert_run_finishes(job, "s3-reads")
    assert re.search(r"S3 .*s3://\S+parquet", job.output), job.output
    assert WORKER_FAILURE_MESSAGE not in job.output


def test_run_survives_s3_outage_during_checkpoint(cluster: ClusterHarness):
    job = cluster.submit_and_wait_for_checkpoint("s3-writes")
    cluster.simulate_s3_outage()
    cluster.assert_run_finishes(job, "s3-writes")
    assert re.search(r"S3 .*s3://\S+(checkpoints|state|lease)", job.output), job.output
    assert WORKER_FAILURE_MESSAGE not in job.output


def test_sync_sends_run_that_ended_during_mlflow_outage(cluster: ClusterHarness):
    job = cluster.submit_and_wait_for_checkpoint("untracked")
    cluster.mlflow_server.kill()
    try:
        assert job.wait() == 0, job.output
    finally:
        cluster.mlflow_server.start()
    assert "segcore sync" in job.output

    sync_process = run_cli_process("sync", f"{cluster.s3_root}/runs")
    assert sync_process.returncode == 0, sync_process.stderr
    cluster.assert_run_finishes(job, "untracked")


def test_tracking_recovers_from_mlflow_outage(cluster: ClusterHarness):
    job = cluster.submit_and_wait_for_checkpoint("gap")
    cluster.mlflow_server.kill()
    try:
        initial_step = cluster.read_saved_step("gap")
        wait_until(lambda: cluster.read_saved_step("gap") > initial_step + 40, description="further training steps")
        (worker,) = find_child_processes(cluster.head, WORKER_PROCESS_PATTERN)
        worker.suspend()  # The run would otherwise finish before the outage ends.
        time.sleep(OUTAGE_SECONDS)
    finally:
        cluster.mlflow_server.start()
    worker.resume()

    cluster.assert_run_finishes(job, "gap")
    assert "MLflow is reachable again" in job.output


def test_resume_falls_back_from_corrupt_checkpoint(cluster: ClusterHarness):
    run = cluster.get_run("truncated")
    job = cluster.submit_and_wait_for_checkpoint("truncated")
    wait_until(lambda: len(run.read_state().checkpoints) == 2, description="a second checkpoint")
    cluster.stop_job(job)
    latest_path = run.directory / run.read_state().checkpoints[0].file
    latest_path.write(latest_path.read()[:1000])

    job = cluster.submit_run("truncated")

    cluster.assert_run_finishes(job, "truncated")
    assert re.search(rf"{re.escape(str(latest_path))} is .*previous checkpoint", job.output), job.output


def test_run_resumes_after_full_disk(cluster: ClusterHarness, small_disk, tmp_path):
    args = ["train", *cluster.make_train_args("full", "workers=1", f"storage={small_disk}")]
    run = Run(parse_storage_path(small_disk / "full"))
    filler_path = small_disk / "filler"
    with ManagedProcess([BIN_DIRECTORY / "segcore", *args], tmp_path / "log") as process:
        wait_until(lambda: run.read_state().checkpoints, description="a checkpoint")
        with filler_path.open("wb", buffering=0) as filler:
            while process.is_running():
                with suppress(OSError):
                    filler.write(bytes(2**16))
        assert process.wait() == 1, process.output
    assert "No space left" in process.output
    assert "Traceback" not in process.output

    filler_path.unlink()
    assert run_cli_process(*args).returncode == 0
    assert run_cli_process(*args, "name=reference").returncode == 0
    assert has_same_weights(small_disk / "full", small_disk / "reference")
    assert_tracked_once(cluster.mlflow_server.url, "full", STEPS)


def test_out_of_memory_is_not_retried_and_suggested_setting_works(cluster: ClusterHarness):
    job = cluster.submit_custom_model_run("memory", "RunsOutOfMemory", "batch_size=8")
    assert job.wait() != 0
    assert "accumulate=2" in job.output
    assert WORKER_FAILURE_MESSAGE not in job.output

    job = cluster.submit_custom_model_run("memory", "RunsOutOfMemory", "batch_size=8", "accumulate=2")
    cluster.assert_run_finishes(job, "memory", reference_name=None)


def test_error_in_custom_model_is_not_retried(cluster: ClusterHarness):
    job = cluster.submit_custom_model_run("raises", "RaisesInTraining", "batch_size=8")
    assert job.wait() != 0
    assert "KeyError" in job.output
    assert WORKER_FAILURE_MESSAGE not in job.output


def test_compilation_failure_falls_back_to_eager_mode(cluster: ClusterHarness):
    job = cluster.submit_custom_model_run("eager", "TriggersCompilationError")
    cluster.assert_run_finishes(job, "eager", reference_name=None)
    assert job.output.count("torch.compile failed") == 1
    assert WORKER_FAILURE_MESSAGE not in job.output


def test_prediction_survives_lost_node(cluster: ClusterHarness, raw):
    image_count = 1500
    input_directory = parse_storage_path(f"{cluster.s3_root}/images")
    output_directory = parse_storage_path(f"{cluster.s3_root}/out")
    image_bytes = (raw / "val/images/000.png").read_bytes()
    for index in range(image_count):
        (input_directory / f"{index}.png").write(image_bytes)

    args = [cluster.get_run(REFERENCE_RUN_NAME).directory, input_directory, f"out={output_directory}"]
    job = cluster.submit_job("jobs/predict.py", *args, "workers=2", "cpus=1", "overlays=false")
    wait_until(lambda: len(list(output_directory.walk())) > 200, description="predictions")
    assert not (output_directory / "areas.csv").is_file()  # The job has not finished yet.
    cluster.replace_last_node()

    assert job.wait() == 0, job.output
    _, *rows = (output_directory / "areas.csv").read().splitlines()
    assert len(rows) == image_count


@pytest.mark.skipif(
    not try_to_load_from_cache(DINOV2_REPOSITORY, "model.safetensors"), reason="`make test` downloads the weights"
)
def test_time_budget_with_pretrained_encoder_and_custom_loss(cluster: ClusterHarness):
    """Only the driver fetches the pretrained weights and loads the file of the loss, so it must send both."""
    settings = ["model=auto", "model_args.zoom=1", f"loss={custom_models.__file__}:compute_class_one_loss"]
    settings += ["minutes=0.5", "workers=2", "cpus=1"]
    job = cluster.submit_job(TRAIN_SCRIPT, *cluster.make_location_args("auto"), *settings)

    assert job.wait() == 0, job.output
    info = cluster.get_run("auto").read_info()
    assert info.pretrained_checksum
    assert cluster.read_saved_step("auto") == info.config["steps"]


def test_sweep_survives_lost_node(cluster: ClusterHarness):
    trial_names = [f"unet-small_seed={seed}" for seed in range(3)]
    job = cluster.submit_job("jobs/sweep.py", *cluster.make_train_args("study", "workers=1", "seed=0..2", "steps=600"))
    wait_until(
        lambda: all(cluster.read_saved_step(f"study/{name}") for name in trial_names[:2]),
        description="a checkpoint on each node",
    )
    cluster.replace_last_node()

    assert job.wait() == 0, job.output
    for name in trial_names:
        assert_tracked_once(cluster.mlflow_server.url, name, 600)
