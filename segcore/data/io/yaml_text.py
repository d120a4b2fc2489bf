"""Parses the YAML files of a source, such as Ultralytics' ``data.yaml``."""

from typing import Any

import yaml

from segcore.errors import UserError

MAX_REASON_LENGTH = 200


def parse_yaml(text: str, origin: str) -> Any:
    """Parse ``text`` with every scalar as a string, so that a class named ``no`` does not become ``False``.

    Raises:
        UserError: If ``text`` is not valid YAML. The message starts with ``origin``.
    """
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())[:MAX_REASON_LENGTH]
        raise UserError(f"{origin} is not valid YAML: {reason}") from error
