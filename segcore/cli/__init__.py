"""The ``segcore`` command, with one module for each group of subcommands.

Each subcommand imports its dependencies when it runs, so that ``--help`` does not wait for PyTorch.
"""

import atexit
import gc
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from typing import Annotated, Any

import typer

import segcore
from segcore.cli import data, distill, evaluation, export, prediction, tracking, training
from segcore.errors import Interrupted, SegcoreError
from segcore.runtime.environment import disable_telemetry

FULL_COLLECTION_THRESHOLD = 1000

app = typer.Typer(
    help="Train and compare semantic segmentation models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in (data, training, distill, evaluation, prediction, export, tracking):
    app.add_typer(_module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(segcore.__version__)
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def get_commands() -> Mapping[str, Any]:
    """Return Typer's command objects by name, in the order of ``--help``."""
    return typer.main.get_group(app).commands


def convert_to_cli_options(command_name: str, arguments: Sequence[str]) -> list[str]:
    """Convert each ``key=value`` that names an option of the command to ``--key=value``, or to a flag.

    The scripts in jobs/ accept this form because ``ray job submit`` parses ``--options`` as its own.
    """
    options = {flag: parameter for parameter in get_commands()[command_name].params for flag in parameter.opts}
    converted = []
    for argument in arguments:
        key, separator, value = argument.partition("=")
        option = options.get(f"--{key.replace('_', '-')}") if separator else None
        if not option:
            converted.append(argument)
        elif not option.is_flag:
            converted.append(f"{option.opts[0]}={value}")
        elif value == "true":
            converted.append(option.opts[0])
        elif value == "false":
            converted += option.secondary_opts  # This is empty if the flag has no --no- form.
        else:
            raise SystemExit(f"Error: {key}={value} is invalid: it must be true or false.")
    return converted


def _skip_final_collection() -> None:
    """Skip the garbage collection at exit, which takes seconds for PyTorch's objects."""
    if "triton" not in sys.modules:  # Triton would report its uncollected objects as leaks.
        gc.freeze()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command given by ``arguments``, or by ``sys.argv``, and exit with its exit code."""
    disable_telemetry()
    if arguments is None:
        arguments = sys.argv[1:]
    # Frequent full collections would slow the imports of PyTorch and MLflow.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_THRESHOLD)
    atexit.register(_skip_final_collection)
    try:
        # With --json, stdout must contain only the result, even if a library prints to it.
        with redirect_stdout(sys.stderr) if "--json" in arguments else nullcontext():
            app(arguments, prog_name="segcore")
    except SegcoreError as error:
        print(error if isinstance(error, Interrupted) else f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
