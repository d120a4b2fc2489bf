"""Connect to the cluster at ``RAY_ADDRESS``, or start a local Ray instance that lasts for one command."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray

from segcore.cluster.nodes import Cluster, discover_cluster, list_live_nodes
from segcore.cluster.ray_private_api import get_container_cpu_count
from segcore.errors import Failure, UserError, summarize_error
from segcore.runtime.environment import count_available_cpus, set_environment_defaults
from segcore.storage import mark_s3_reachable

LOCAL_OBJECT_STORE_BYTES = 200 * 2**20

_USER_HOME_ENV_VAR = "SEGCORE_USERS_HOME"
_RAY_LOGGING_OPTIONS = {"logging_level": logging.ERROR, "log_to_driver": False}
# At Ray's default niceness, a worker that competes with one other busy process gets only 1/30 of a core.
_NICENESS_ENV_VAR = "RAY_worker_niceness"


def has_cluster() -> bool:
    """Return whether Ray is already initialized or ``RAY_ADDRESS`` is set, so that no local instance is needed."""
    return ray.is_initialized() or bool(os.environ.get("RAY_ADDRESS"))


@contextmanager
def connect_to_ray(check_local_resources: Callable[[], object] = lambda: None) -> Iterator[Cluster]:
    """Connect to Ray for the duration of the block, and yield a description of the cluster.

    Args:
        check_local_resources: Called before a local instance starts, so that an impossible request fails immediately.
    """
    with ExitStack() as stack:
        is_local = not has_cluster()
        if is_local:
            check_local_resources()
            temporary_home = tempfile.TemporaryDirectory(prefix="segcore-home-", ignore_cleanup_errors=True)
            _start_local_ray(Path(stack.enter_context(temporary_home)))
            stack.callback(ray.shutdown)
        elif not ray.is_initialized():
            _join_cluster(os.environ["RAY_ADDRESS"])
            stack.callback(ray.shutdown)
        for logger_name in ("ray", "ray.train", "ray.tune"):
            logging.getLogger(logger_name).setLevel(logging.CRITICAL)
        yield Cluster(list_live_nodes()) if is_local else discover_cluster()


def initialize_worker() -> None:
    """Prepare a Ray worker process to access the cache and S3."""
    # Workers of a local instance inherit the temporary HOME, but the cache and the AWS profiles are in the user's.
    os.environ["HOME"] = os.environ.get(_USER_HOME_ENV_VAR) or str(Path.home())
    # The driver has already reached S3, so a connection error here is an outage rather than a wrong endpoint.
    mark_s3_reachable()


def _join_cluster(address: str) -> None:
    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS={address} is a job submission address. "
            "Use `ray job submit jobs/...`, or unset RAY_ADDRESS to run on this machine."
        )
    worker_env = {_NICENESS_ENV_VAR: os.environ.get(_NICENESS_ENV_VAR, "0")}
    try:
        ray.init(address, runtime_env={"env_vars": worker_env}, **_RAY_LOGGING_OPTIONS)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"Cannot connect to the Ray cluster at RAY_ADDRESS={address}: {error}") from error


def _start_local_ray(temporary_home: Path) -> None:
    # Ray queries cloud metadata addresses to identify its provider unless this file exists in HOME. No option disables
    # the query, so Ray is started with a temporary HOME.
    (temporary_home / "ray_bootstrap_config.yaml").write_text("{}")
    set_environment_defaults({"RAY_AUTH_TOKEN": secrets.token_hex(32), _NICENESS_ENV_VAR: "0"})
    user_home = str(Path.home())
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    os.environ[_USER_HOME_ENV_VAR] = user_home
    os.environ["HOME"] = str(temporary_home)
    try:
        # Ray's CPU count ignores the affinity mask that taskset or Slurm sets.
        cpu_count = min(count_available_cpus(), get_container_cpu_count())
        ray.init(
            "local",
            num_cpus=cpu_count,
            include_dashboard=False,
            object_store_memory=LOCAL_OBJECT_STORE_BYTES,
            **_RAY_LOGGING_OPTIONS,
        )
    except Exception as error:  # Ray raises a plain Exception when its startup times out.
        raise Failure(f"Ray failed to start, which can happen under high load: {summarize_error(error)}.") from error
    finally:
        os.environ["HOME"] = user_home
        del os.environ[_USER_HOME_ENV_VAR]
