"""Select the MLflow tracking store, and maintain the default one: a SQLite file with an artifact directory."""

import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from filelock import FileLock

from segcore.runtime.environment import disable_telemetry, set_environment_defaults
from segcore.storage import LocalPath, StoragePath

MLFLOW_ENV_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # MLflow's retries block for minutes. Tracker retries in the background.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
}
DATABASE_FILENAME = "mlflow.db"
ARTIFACT_DIRECTORY_NAME = "mlflow-artifacts"
DATABASE_TIMEOUT_SECONDS = 60

_TEMPORARY_DIRECTORY_PREFIX = ".mlflow-"

# These columns of MLflow's tables hold absolute artifact URIs. MLflow has no API to change them.
_ARTIFACT_URI_COLUMNS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
}


def configure_mlflow_environment() -> None:
    """Disable MLflow's telemetry, retries and console output. Call this before MLflow is first imported."""
    disable_telemetry()
    set_environment_defaults(MLFLOW_ENV_DEFAULTS)


@dataclass(frozen=True)
class MlflowStore:
    """An MLflow tracking store.

    Attributes:
        uri: The tracking URI, which can contain credentials.
        directory: The directory of the database and the artifacts, or None if ``MLFLOW_TRACKING_URI`` set the store.
    """

    uri: str
    directory: Path | None

    @classmethod
    def from_storage(cls, storage: StoragePath) -> "MlflowStore":
        """Use ``MLFLOW_TRACKING_URI`` if it is set, or else ``mlflow.db`` in ``storage`` (in ``./runs`` for S3)."""
        if uri := os.environ.get("MLFLOW_TRACKING_URI"):
            return cls(uri, None)
        directory = storage.path if isinstance(storage, LocalPath) else Path("runs").absolute()
        return cls(_make_sqlite_uri(directory / DATABASE_FILENAME), directory)

    def __str__(self) -> str:
        """Return the URI without its credentials."""
        credentials = urlsplit(self.uri).netloc.rpartition("@")[0]
        return self.uri.replace(f"{credentials}@", "") if credentials else self.uri

    @property
    def is_server(self) -> bool:
        return self.uri.startswith("http")

    @property
    def artifact_uri(self) -> str | None:
        return (self.directory / ARTIFACT_DIRECTORY_NAME).as_uri() if self.directory else None

    def open_artifact_repository(self, artifact_uri: str) -> Any:
        """Open the artifacts at a URI. ``MlflowClient`` caches artifact URIs, which are stale after a store moves."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(artifact_uri, self.uri)

    def list_artifact_paths(self, artifact_uri: str) -> set[str]:
        """Return the names of the top-level files and directories at ``artifact_uri``."""
        return {artifact.path for artifact in self.open_artifact_repository(artifact_uri).list_artifacts()}

    def initialize(self) -> None:
        """Create the local database if it is missing, and update its paths if ``directory`` was moved or copied."""
        if not self.directory:
            return
        with FileLock(self.directory / ".mlflow.lock"):
            # A process that was killed in _create_database leaves its temporary directory behind.
            for stale_directory in self.directory.glob(f"{_TEMPORARY_DIRECTORY_PREFIX}*"):
                shutil.rmtree(stale_directory, ignore_errors=True)
            if not (self.directory / DATABASE_FILENAME).exists():
                _create_database(self.directory)
            _update_artifact_uris(self.directory)


def _make_sqlite_uri(path: Path) -> str:
    needs_quoting = any(character in str(path) for character in "%?#")
    return f"sqlite:///{quote(str(path)) if needs_quoting else path}"


def _create_database(directory: Path) -> None:
    """Create the database atomically. MLflow creates its tables one by one, and cannot open a partial database."""
    from mlflow import MlflowClient

    # The name is random because MLflow caches one connection per URI.
    temporary_directory = directory / f"{_TEMPORARY_DIRECTORY_PREFIX}{os.urandom(4).hex()}"
    temporary_directory.mkdir()
    temporary_database = temporary_directory / DATABASE_FILENAME
    MlflowClient(_make_sqlite_uri(temporary_database)).search_experiments(max_results=1)
    temporary_database.rename(directory / DATABASE_FILENAME)
    shutil.rmtree(temporary_directory)


def _update_artifact_uris(directory: Path) -> None:
    """Rewrite the artifact URIs and run paths that refer to a previous location of ``directory``."""
    new_uri = (directory / ARTIFACT_DIRECTORY_NAME).as_uri()
    connection = sqlite3.connect(directory / DATABASE_FILENAME, timeout=DATABASE_TIMEOUT_SECONDS)
    with closing(connection), connection:
        for (old_uri,) in connection.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall():
            if old_uri == new_uri:
                continue
            if not (old_uri.startswith("file:") and old_uri.endswith(f"/{ARTIFACT_DIRECTORY_NAME}")):
                continue  # segcore did not create this experiment.
            for table, columns in _ARTIFACT_URI_COLUMNS.items():
                for column in columns:
                    _replace_path_prefix(connection, table, column, old_uri, new_uri)
            old_directory = Path(unquote(urlsplit(old_uri).path)).parent
            is_path_tag = "key IN ('segcore.run', 'segcore.sweep')"
            _replace_path_prefix(connection, "tags", "value", str(old_directory), str(directory), is_path_tag)


def _replace_path_prefix(
    connection: sqlite3.Connection, table: str, column: str, old_prefix: str, new_prefix: str, row_filter: str = "1"
) -> None:
    """Replace the leading path components of ``column``, in the rows that match the SQL condition ``row_filter``."""
    statement = f"""
        UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1)
        WHERE ({column} = :old OR substr({column}, 1, length(:old) + 1) = :old || '/') AND {row_filter}
    """
    connection.execute(statement, {"old": old_prefix, "new": new_prefix})
