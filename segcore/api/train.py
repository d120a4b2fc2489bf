"""The public function ``segcore.train``."""

import os
import time
from typing import Any

from segcore.execution.train import run_training
from segcore.execution.train_result import TrainResult


def train(base: str | os.PathLike[str] | None = None, /, *, on_ray: bool = False, **settings: Any) -> TrainResult:
    """Train a model, or resume the run with the same ``name``.

    Args:
        base: A preset name or a YAML file, which ``settings`` override.
        on_ray: Whether to use Ray for a single worker. Ray is always used for several ``workers``, and when
            ``RAY_ADDRESS`` is set.
        **settings: The settings in docs/settings.md. A nested setting is a dict, such as
            ``optimizer={"name": "adam"}``. ``model``, ``loss`` and ``augment`` also accept callables.

    Returns:
        The validation scores of the best checkpoint and the run's metadata, as ``segcore train --json`` prints them.

    Raises:
        UserError: A setting or the dataset is invalid, or the settings conflict with the stored run of the same name.
        Failure: Training failed, for example because the loss diverged.
        Interrupted: The process received SIGINT or SIGTERM, and saved a checkpoint. The same call resumes the run.

    Example:
        >>> result = segcore.train(data="shards/", name="first", minutes=5)
        >>> model = segcore.load(result["run"])
    """
    return run_training(base, settings, on_ray=on_ray, start_time=time.time())
