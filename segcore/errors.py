"""Exception classes, and helpers that format their messages.

The CLI prints a ``SegcoreError`` as one message without a traceback, and exits with its ``exit_code``.
"""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

MAX_SUMMARY_LENGTH = 200


class SegcoreError(Exception):
    exit_code = 1


class UserError(SegcoreError):
    """A setting, an argument or an input is invalid. Retrying cannot succeed until the user corrects it."""

    exit_code = 2


class Failure(SegcoreError):
    """The operation failed at run time, although its settings and inputs were valid."""


class DivergenceError(Failure):
    """The loss or the weights became NaN or infinite."""


class DatasetReadError(Failure):
    """A prepared dataset is corrupt, or was removed or replaced while in use."""


class Interrupted(SegcoreError):
    """Training saved a checkpoint and stopped on request."""

    exit_code = 130


class ImageDecodeError(Exception):
    """One file cannot be used. The message is a lowercase clause, which the caller prefixes with the file's name."""


def summarize_error(error: BaseException) -> str:
    """Return the error's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:MAX_SUMMARY_LENGTH].rstrip('.')}"


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to ``value``, or lists all ``choices`` if none is close."""
    choices = list(choices)
    matches = get_close_matches(value, choices, n=1)
    if matches:
        return f"Did you mean {matches[0]}?"
    return f"Choose from: {', '.join(choices)}."


def format_count(count: int, noun: str) -> str:
    """Return ``count`` with the singular or the plural of ``noun``, such as ``1 mask`` or ``1,200 masks``."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_list(lines: Sequence[str], limit: int = 100) -> str:
    """Return the first ``limit`` lines, each indented and preceded by a newline, and a count of the omitted ones."""
    shown_lines = list(lines[:limit])
    if len(lines) > limit:
        shown_lines.append(f"... and {len(lines) - limit:,} more")
    return "".join(f"\n  {line}" for line in shown_lines)
