"""Reads CSV text as spreadsheets export it: with any common delimiter, and possibly with a "Total" row."""

import csv
import io
import re
from collections.abc import Callable, Iterator

DEFAULT_DELIMITERS = ",;\t"
DETECTION_LINE_COUNT = 5

_TOTAL_ROW_PATTERN = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)


def iter_csv_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the 1-based line number and the cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield reader.line_num, cells


def detect_delimiter(
    text: str, delimiters: str = DEFAULT_DELIMITERS, is_header: Callable[[list[str]], bool] | None = None
) -> str:
    """Return the delimiter that is most frequent in the first lines of ``text``.

    Args:
        text: The content of a CSV file.
        delimiters: The candidate characters. The earlier one wins a tie.
        is_header: Tests whether a row's cells are the expected header. A candidate that yields such a row takes
            precedence over more frequent ones, which may occur inside cells, as in ``road;128,64,128``.

    Raises:
        csv.Error: If ``is_header`` is set and ``text`` cannot be parsed.
    """
    first_lines = "".join(text.splitlines()[:DETECTION_LINE_COUNT])
    candidates = sorted(delimiters, key=first_lines.count, reverse=True)
    if is_header:
        for delimiter in candidates:
            if any(is_header(cells) for _, cells in iter_csv_rows(text, delimiter)):
                return delimiter
    return candidates[0]


def parse_csv_rows(text: str) -> list[list[str]]:
    """Return the rows of ``text`` that are not blank, without Excel's leading ``sep=`` line.

    Raises:
        csv.Error: If ``text`` cannot be parsed.
    """
    text = text.lstrip()
    if text.lower().startswith("sep="):
        text = text.partition("\n")[2]
    return [cells for _, cells in iter_csv_rows(text, detect_delimiter(text))]


def is_total_row_name(name: str) -> bool:
    """Return whether ``name`` is how a spreadsheet labels its sum row, such as "Total" or "Grand total:"."""
    return bool(_TOTAL_ROW_PATTERN.fullmatch(name))
