"""Reads the process environment, and sets default values of environment variables."""

import os
from pathlib import Path

# By default, Ray, MLflow, ONNX Runtime and the Hugging Face Hub client report usage or download catalogs.
TELEMETRY_OPT_OUT_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_GRAFANA_HOST": "DISABLED",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


def set_environment_defaults(defaults: dict[str, str]) -> None:
    """Set each environment variable in ``defaults`` that is not already set."""
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def disable_telemetry() -> None:
    set_environment_defaults(TELEMETRY_OPT_OUT_VARIABLES)


def get_cache_directory() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home).absolute() / "segcore"


def count_available_cpus() -> int:
    """Return the number of CPUs that this process is allowed to run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
