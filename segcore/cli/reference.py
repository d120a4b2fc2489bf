"""Generates docs/commands.md from the definitions of the commands. ``make docs`` runs this module."""

import inspect
from typing import Any

import typer.core

from segcore.cli import get_commands

INTRODUCTION = """\
# Commands

`make docs` generates this page from the code. `segcore COMMAND --help` prints the same information, and
`segcore --version` prints the version. [Settings](settings.md) lists the `key=value` settings of `train` and `sweep`.

The exit code is 0 on success, 1 for a failure, 2 for a user error, and 130 if training was interrupted and saved.
"""
PREFORMATTED_MARKER = "\b\n"  # Typer does not rewrap a paragraph of help text that starts with this line.


def render_commands_markdown() -> str:
    commands = get_commands()
    overview = "| Command | Description |\n|---|---|\n"
    for name, command in commands.items():
        overview += f"| [`{name}`](#{name}) | {_split_help_paragraphs(command)[0]} |\n"
    return "\n".join([INTRODUCTION, overview, *map(_render_command, commands.values())])


def _split_help_paragraphs(command: Any) -> list[str]:
    return inspect.cleandoc(command.help).split("\n\n")


def _render_command(command: Any) -> str:
    parameters = [parameter for parameter in command.params if not parameter.hidden]
    blocks = [f"## {command.name}", f"```text\n{_format_usage(command.name, parameters)}\n```"]
    for paragraph in _split_help_paragraphs(command):
        if paragraph.startswith(PREFORMATTED_MARKER):
            paragraph = f"```sh\n{paragraph.removeprefix(PREFORMATTED_MARKER)}\n```"
        blocks.append(paragraph)
    table_header = ["| Parameter | Default | Description |", "|---|---|---|"]
    blocks.append("\n".join([*table_header, *map(_render_parameter_row, parameters)]))
    return "\n\n".join(blocks) + "\n"


def _format_usage(command_name: str, parameters: list[Any]) -> str:
    parts = ["segcore", command_name]
    for parameter in parameters:
        if parameter.required:
            parts.append(_format_signature(parameter))
        elif isinstance(parameter, typer.core.TyperArgument):
            parts.append(f"[{_format_signature(parameter)}]")
    return " ".join([*parts, "[OPTIONS]"])


def _format_signature(parameter: Any) -> str:
    if isinstance(parameter, typer.core.TyperArgument):
        return f"{parameter.metavar}{'' if parameter.nargs == 1 else '...'}"
    flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {parameter.metavar}"


def _format_default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if parameter.default is None or parameter.default is False:
        return ""
    return f"`{parameter.opts[0] if parameter.default is True else parameter.default}`"


def _render_parameter_row(parameter: Any) -> str:
    cells = [f"`{_format_signature(parameter)}`", _format_default(parameter), parameter.help]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(render_commands_markdown(), end="")
