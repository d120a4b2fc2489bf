"""A table of formatted cells, and its Markdown and LaTeX forms. Both escape the names that the user chose."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "±": r"$\pm$",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "\n": " ",
    }
)


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # The number of leading columns that are left-aligned.
    marked: frozenset[tuple[int, int]] = frozenset()  # The (row, column) indices of the highlighted cells.

    @property
    def numeric_column_count(self) -> int:
        return len(self.header) - self.text_columns


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(text.split()))


def format_markdown_table(table: Table) -> str:
    def format_row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escape_markdown, cells))} |\n"

    alignments = ["---"] * table.text_columns + ["--:"] * table.numeric_column_count
    body = "".join(map(format_row, [table.header, alignments, *table.rows]))
    return f"{escape_markdown(table.caption)}\n\n{body}"


def format_latex_table(table: Table) -> str:
    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\"

    alignments = "l" * table.text_columns + "r" * table.numeric_column_count
    lines = [
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\hline",
        format_row(table.header),
        r"\hline",
        *map(format_row, table.rows),
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
