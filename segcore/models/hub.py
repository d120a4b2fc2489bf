"""Temporary settings of the Hugging Face client and of timm, which apply only while segcore calls them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

# The hub's HTTP client fails on a timeout of more than 24 days, which some hosts set to mean "no timeout".
MAX_TIMEOUT_SECONDS = 7 * 24 * 3600


@contextmanager
def configure_hub() -> Iterator[None]:
    """Disable the client's telemetry, unless the user has set it, and limit its timeouts. Restore both on exit."""
    from huggingface_hub import constants

    timeout_names = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
    overrides = {name: min(getattr(constants, name), MAX_TIMEOUT_SECONDS) for name in timeout_names}
    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
        overrides["HF_HUB_DISABLE_TELEMETRY"] = True
    previous_values = {name: getattr(constants, name) for name in overrides}
    vars(constants).update(overrides)
    try:
        yield
    finally:
        vars(constants).update(previous_values)


@contextmanager
def suppress_log_warnings(*logger_names: str) -> Iterator[None]:
    """Set the named loggers to the ``ERROR`` level, and restore their levels on exit."""
    previous_levels = {name: logging.getLogger(name).level for name in logger_names}
    for name in logger_names:
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        yield
    finally:
        for name, level in previous_levels.items():
            logging.getLogger(name).setLevel(level)
