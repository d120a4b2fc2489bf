import gc
import os
import shutil
import sys
import uuid

import pytest
import torch
from hypothesis import settings

import segcore
from segcore.cli import main
from segcore.runtime.environment import disable_telemetry
from tests.fixtures.samples import FAST_SETTINGS, write_raw_dataset
from tests.fixtures.services import MlflowServer, S3Server

disable_telemetry()  # Test modules import Ray and MLflow directly, before segcore would disable their telemetry.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# The test models are tiny, and bitwise comparisons need a fixed thread count.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("requires a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Hide the developer's AWS credentials, Ray cluster, MLflow server and segcore cache from the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
                patch.delenv(name)
        # The Hugging Face cache would otherwise follow XDG_CACHE_HOME, and every session would download its weights.
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def isolated_model_imports(monkeypatch):
    """Restore ``sys.path`` after a test that loads a custom model, and unload the model's ``net_constants`` module."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("net_constants", None)


@pytest.fixture(scope="session")
def raw(tmp_path_factory):
    """Return the directory of a raw dataset with 12 train images, 5 val images and 3 classes."""
    return write_raw_dataset(tmp_path_factory.mktemp("raw"))


@pytest.fixture(scope="session")
def data(raw, tmp_path_factory):
    """Return the path, as a string, of the shards that are prepared from ``raw``."""
    shard_directory = tmp_path_factory.mktemp("shards")
    segcore.prepare(raw, shard_directory)
    return str(shard_directory)


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """Return the result of ``segcore.train`` for a run that has converged on ``data``."""
    return segcore.train(data=data, storage=tmp_path_factory.mktemp("runs"), steps=120, lr=1e-2, **FAST_SETTINGS)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory, _isolated_environment):
    """Start an S3 server, and point the ``AWS_*`` variables at it."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (`weed`) is not on PATH; .ci/run installs it")
    with S3Server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.client_env.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(s3_server):
    """Return the URL of an empty prefix on the S3 server."""
    return f"s3://test/{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    with MlflowServer(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Give the test an empty segcore cache, and return its directory."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/segcore"


@pytest.fixture
def photos(tmp_path, cache):
    """Return the directory of a raw dataset with 20 images and no val split."""
    write_raw_dataset(tmp_path, {"photos": 20})
    return tmp_path / "photos"


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs the CLI in this process, and returns its exit code and its stdout plus stderr."""

    def run(*args):
        with pytest.raises(SystemExit) as exit_info:
            main([str(arg) for arg in args])
        return exit_info.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module", autouse=True)
def _freeze_heap():
    """Exclude the objects of imported libraries from garbage collection, which otherwise takes a second each time."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
