"""The copy of a custom model's source that a run keeps: the files in ``code/``, and their index ``code.json``.

segcore's commands only copy these files. They are imported only when someone loads the run's MLflow model.
"""

from collections.abc import Callable
from pathlib import PurePosixPath

from pydantic import BaseModel, field_validator

from segcore.config.source_snapshot import SnapshotError, collect_source_snapshot
from segcore.storage import StoragePath

INDEX_FILENAME = "code.json"
CODE_DIRECTORY_NAME = "code"


class ModelCode(BaseModel):
    """``code.json``. ``files`` are relative to ``code/``, and ``SourceSnapshot`` documents the other fields."""

    import_path: str
    keywords: dict[str, str]
    files: list[str]
    local_modules: list[str]
    requirements: list[str]

    @field_validator("files")
    @classmethod
    def _check_relative_paths(cls, files: list[str]) -> list[str]:
        for path in map(PurePosixPath, files):
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"{path} is outside {CODE_DIRECTORY_NAME}/")
        return files


def read_model_code(directory: StoragePath) -> ModelCode | None:
    """Return the index of the code in ``directory``, or None if it has no code."""
    index_path = directory / INDEX_FILENAME
    return ModelCode(**index_path.read_json()) if index_path.is_file() else None


def write_model_code(directory: StoragePath, factory: Callable, import_path: str) -> str | None:
    """Replace the code in a run's ``directory`` with that of ``factory``, whose ``model`` setting is ``import_path``.

    Returns:
        None on success, or the reason why the model cannot be rebuilt from source. The run then has no code.
    """
    _delete_model_code(directory)
    try:
        snapshot = collect_source_snapshot(factory, import_path)
    except SnapshotError as error:
        return str(error)

    for relative_path, content in snapshot.files.items():
        (directory / CODE_DIRECTORY_NAME / relative_path).write(content)
    index = ModelCode(
        import_path=snapshot.import_path,
        keywords=snapshot.keywords,
        files=sorted(snapshot.files),
        local_modules=sorted(snapshot.local_modules),
        requirements=sorted(snapshot.requirements),
    )
    (directory / INDEX_FILENAME).write_json(index.model_dump())  # It is written last, so it never lists a missing file.
    return None


def copy_model_code(index: ModelCode, source: StoragePath, destination: StoragePath) -> None:
    """Copy the code that ``index`` lists from the directory ``source`` to the directory ``destination``."""
    paths = [f"{CODE_DIRECTORY_NAME}/{relative_path}" for relative_path in index.files]
    for path in (*paths, INDEX_FILENAME):
        (destination / path).write((source / path).read())


def _delete_model_code(directory: StoragePath) -> None:
    if index := read_model_code(directory):
        (directory / INDEX_FILENAME).delete()
        for relative_path in index.files:
            (directory / CODE_DIRECTORY_NAME / relative_path).delete()
