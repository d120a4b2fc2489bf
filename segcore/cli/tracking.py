"""The commands that work with MLflow."""

from typing import Annotated

import typer

from segcore.cli.options import StorageArgument

app = typer.Typer()


@app.command()
def ui(
    storage: Annotated[str, typer.Option(metavar="DIR", help="The directory that contains mlflow.db.")] = "runs",
    port: Annotated[int, typer.Option(metavar="N", help="The port to listen on.")] = 5000,
) -> None:
    """Start the MLflow UI for the local tracking database."""
    from segcore.storage import parse_storage_path
    from segcore.tracking.ui import serve_ui

    serve_ui(parse_storage_path(storage), port)


@app.command()
def sync(
    storage: StorageArgument = "runs",
    missing_ok: Annotated[
        bool, typer.Option("--missing-ok", help="Exit successfully if STORAGE contains no runs.")
    ] = False,
) -> None:
    """Update MLflow to match the stored runs and sweeps."""
    from segcore.storage import parse_storage_path
    from segcore.tracking.sync import sync_storage

    status_counts = sync_storage(parse_storage_path(storage), missing_ok)
    summary = ", ".join(f"{count:,} {status}" for status, count in status_counts.items())
    print(f"{summary}." if summary else "There are no runs.")
