"""Distributed execution on Ray. No other package imports Ray.

Ray reads the environment variables below when it is imported, so they are set here, before any submodule runs.
A variable that the user has set keeps its value.
"""

import os

from segcore.runtime.environment import disable_telemetry, set_environment_defaults

disable_telemetry()
set_environment_defaults(
    {
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would build a new environment for each worker.
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        "RAY_TRAIN_METRICS_ENABLED": "0",
        "RAY_AIR_NEW_OUTPUT": "0",
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    }
)

# A local Ray instance has one node, so it is restricted to the loopback interface. The workers of a cluster also
# import this package without RAY_ADDRESS, and are recognized by RAY_RAYLET_PID.
if not os.environ.get("RAY_ADDRESS") and "RAY_RAYLET_PID" not in os.environ:
    set_environment_defaults({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
