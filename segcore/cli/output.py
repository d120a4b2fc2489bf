"""Prints the result of a command."""

import json
import sys
from collections.abc import Callable, Mapping
from typing import Any


def print_result(result: Mapping[str, Any], as_json: bool, print_text: Callable[[Any], None] | None = None) -> None:
    """Print ``result`` as JSON, or else with ``print_text`` if the command has not logged it already."""
    if as_json:
        print(json.dumps(result), file=sys.__stdout__)  # With --json, `main` redirects sys.stdout to stderr.
    elif print_text:
        print_text(result)
