"""Log a run's best weights as an MLflow model, whose interface is in ``serving``."""

import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, LoggedModelStatus
from mlflow.models import Model

import segcore
from segcore.config.source_snapshot import format_requirement
from segcore.config.user_code import is_import_path
from segcore.inference.trained_model import load
from segcore.runs.model_code import CODE_DIRECTORY_NAME, copy_model_code, read_model_code
from segcore.runs.run import Checkpoint, Run, RunInfo
from segcore.storage import LocalPath
from segcore.tracking.bundled_code import BundledCode
from segcore.tracking.run_lookup import TrackedRun
from segcore.tracking.segcore_model_loader import ARCHIVE_FILENAME
from segcore.tracking.serving import PyfuncModel, build_signature, get_input_dtype
from segcore.tracking.store import MlflowStore

LOADER_FILENAME = "segcore_model_loader.py"
WEIGHTS_FILENAME = "best.safetensors"
WEIGHTS_CHECKSUM_TAG = "segcore.weights"

# MLflow resolves `runs:/RUN_ID/model` by this name, so it is the same for all runs. The Models page identifies the run
# in its column "Logged from" instead, which shows SOURCE_NAME_TAG.
MODEL_NAME = "model"
SOURCE_NAME_TAG = "mlflow.source.name"

# segcore is not on a package index, so its source is bundled with the model instead of being listed here.
REQUIREMENTS = (
    "mlflow",
    "torch",
    "numpy",
    "opencv-python-headless",
    "pillow",
    "pydantic",
    "pyyaml",
    "rich",
    "safetensors",
    "tenacity",
)
REQUIREMENTS_BY_MODEL_FAMILY = {
    "dino-unet": ["timm"],
    "mobile-unet": ["timm"],
    "smp": ["segmentation-models-pytorch", "timm"],
}


def can_log_model(run: Run) -> bool:
    """Return whether the run's model is built in, or is a custom model whose code the run has stored."""
    return not is_import_path(run.read_info().config["model"]) or read_model_code(run.directory) is not None


def has_model(store: MlflowStore, experiment_id: str, run_id: str, checksum: str) -> bool:
    """Return whether the MLflow run has a completely uploaded model whose weights have this SHA-256 ``checksum``."""
    model = _find_logged_model(MlflowClient(store.uri), experiment_id, run_id, checksum)
    return model is not None and _is_model_complete(store, model)


def log_model(store: MlflowStore, tracked_run: TrackedRun, run: Run, checkpoint: Checkpoint, step: int) -> str:
    """Log ``checkpoint`` as an output of ``tracked_run`` at ``step``, unless it is already logged. Return the model ID.

    Different weights become a new model, so that versions registered from earlier weights do not change.
    """
    client = MlflowClient(store.uri)
    info = run.read_info()
    model = _find_logged_model(client, tracked_run.experiment_id, tracked_run.id, checkpoint.sha256)
    if model is None:
        model = client.create_logged_model(
            tracked_run.experiment_id,
            name=MODEL_NAME,
            source_run_id=tracked_run.id,
            tags={WEIGHTS_CHECKSUM_TAG: checkpoint.sha256, SOURCE_NAME_TAG: _format_source_name(run, info)},
            params=_build_model_params(info, checkpoint),
        )
    if _is_model_complete(store, model):
        return model.model_id

    with tempfile.TemporaryDirectory() as temporary_directory:
        mlflow_model = Model(run_id=tracked_run.id, model_id=model.model_id)
        model_directory = _save_pyfunc_model(run, checkpoint, Path(temporary_directory), mlflow_model)
        store.open_artifact_repository(model.artifact_location).log_artifacts(str(model_directory))

    model_outputs = client.get_run(tracked_run.id).outputs.model_outputs
    if all(output.model_id != model.model_id for output in model_outputs):
        client.log_outputs(tracked_run.id, [LoggedModelOutput(model.model_id, step)])
    client.finalize_logged_model(model.model_id, "READY")
    return model.model_id


def _find_logged_model(client: MlflowClient, experiment_id: str, run_id: str, checksum: str) -> Any:
    for model in client.search_logged_models([experiment_id], f"source_run_id = '{run_id}'"):
        if model.tags.get(WEIGHTS_CHECKSUM_TAG) == checksum:
            return model
    return None


def _is_model_complete(store: MlflowStore, model: Any) -> bool:
    return model.status == LoggedModelStatus.READY and "MLmodel" in store.list_artifact_paths(model.artifact_location)


def _format_source_name(run: Run, info: RunInfo) -> str:
    """Return the run's name. Trials of different sweeps can have equal names, so a trial's includes its sweep's."""
    directory = run.directory
    return directory.name if info.group is None else f"{directory.name} ({directory.parent.name})"


def _build_model_params(info: RunInfo, checkpoint: Checkpoint) -> dict[str, str]:
    band_count = len(info.bands.low) if info.bands else 3
    return {
        "model": info.config["model"],
        "step": str(checkpoint.step),
        "parameters": str(info.parameters),
        "input": f"{get_input_dtype(info.bands)} [N, H, W, {band_count}], or PNG or JPEG files",
        "output": "uint8 [N, H, W], or PNG files",
    }


def _save_pyfunc_model(run: Run, checkpoint: Checkpoint, temporary_directory: Path, mlflow_model: Model) -> Path:
    """Save the model below ``temporary_directory``, and return its directory. This imports none of the run's code."""
    model_name = run.read_info().config["model"]
    bundle_directory = LocalPath(temporary_directory / "bundle")
    (bundle_directory / WEIGHTS_FILENAME).write(run.read_checkpoint_bytes(checkpoint))
    data_path = bundle_directory / WEIGHTS_FILENAME
    packages = [*REQUIREMENTS, *REQUIREMENTS_BY_MODEL_FAMILY.get(model_name.partition("/")[0], [])]
    requirements = {package: format_requirement(package) for package in packages}

    if is_import_path(model_name) and (code := read_model_code(run.directory)):
        copy_model_code(code, run.directory, bundle_directory)
        data_path = bundle_directory
        for requirement in code.requirements:
            package = requirement.partition("==")[0].lower().replace("_", "-")
            requirements.setdefault(package, requirement)

    loader_path = Path(__file__).with_name(LOADER_FILENAME)
    archive_path = temporary_directory / ARCHIVE_FILENAME
    _write_package_archive(archive_path)

    # An input example would make MLflow load and run the model.
    warnings.filterwarnings("ignore", ".*An input example was not provided")
    output_directory = temporary_directory / "model"
    mlflow.pyfunc.save_model(
        str(output_directory),
        mlflow_model=mlflow_model,
        loader_module=loader_path.stem,
        data_path=str(data_path),
        code_paths=[str(loader_path), str(archive_path)],
        signature=build_signature(),
        pip_requirements=list(requirements.values()),
    )
    return output_directory


def _write_package_archive(archive_path: Path) -> None:
    package_directory = Path(segcore.__file__).parent
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(package_directory.rglob("*")):
            if "__pycache__" not in path.relative_to(package_directory).parts:
                archive.write(path, path.relative_to(package_directory.parent))


def _load_pyfunc(data_path: str) -> PyfuncModel:
    """Load a weights file, or a directory with a custom model's weights and code.

    The models of segcore 0.4.0 and earlier name this module as ``loader_module``, so MLflow looks this name up.
    """
    path = Path(data_path)
    if path.is_file():
        return PyfuncModel(load(path))

    index = read_model_code(LocalPath(path))
    assert index
    code = BundledCode(path / CODE_DIRECTORY_NAME, index)
    with code.activate():
        model = load(path / WEIGHTS_FILENAME, model=code.import_factory())
    return PyfuncModel(model, code.activate)
