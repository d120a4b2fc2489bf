"""Resolve the storage directory of a run or a sweep."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from segcore.config.parsing import build_config
from segcore.storage import parse_storage_path

logger = logging.getLogger(__name__)

# `ray job submit --working-dir` runs the job in a copy below this directory, and deletes the copy afterwards.
RAY_WORKING_DIRECTORY_MARKER = "/runtime_resources/working_dir_files/"


def resolve_storage_and_name(settings: Mapping[str, Any]) -> tuple[str, str | None]:
    """Return the validated ``storage`` and ``name`` settings. ``name`` is None if it is not set.

    A ``storage`` inside a Ray job's temporary working directory is redirected to ``~/segcore``.
    """
    config = build_config({key: settings[key] for key in ("name", "storage") if key in settings})
    if RAY_WORKING_DIRECTORY_MARKER not in str(parse_storage_path(config.storage)):
        return config.storage, config.name

    persistent_storage = str(Path.home() / "segcore" / Path(config.storage).name)
    logger.info(
        f"Ray deletes this job's working directory, so storage={config.storage} is redirected to "
        f"{persistent_storage} on this node."
    )
    return persistent_storage, config.name
