"""Encodes the CSV files that segcore writes."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]")


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Return ``rows`` as UTF-8 CSV, with an apostrophe before any text that a spreadsheet would run as a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue().encode(errors="replace")


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA_PATTERN.match(cell):
        return f"'{cell}"
    return cell
