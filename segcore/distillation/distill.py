"""Runs ``distill``: builds the student's dataset, trains an ordinary run on it, and compares the two models."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, cast

from segcore.config.parsing import build_config, read_settings
from segcore.data.io.files import SourceFile
from segcore.data.manifest import Manifest
from segcore.data.resolve import PreparedDataset, resolve_dataset
from segcore.distillation import student_dataset
from segcore.distillation.comparison import Comparison, compare_models, log_comparison
from segcore.distillation.labeling_plan import LabelingOptions, LabelingPlan
from segcore.distillation.model_runner import ModelRunner
from segcore.distillation.sources import list_unlabeled_files
from segcore.distillation.student_dataset import LabelingSummary, StudentDatasetBuilder
from segcore.errors import UserError
from segcore.execution.executor import MAX_LAUNCH_SECONDS, should_use_ray
from segcore.execution.storage_path import resolve_storage_and_name
from segcore.execution.train import plan_training, run_training
from segcore.execution.train_result import TrainResult
from segcore.inference.trained_model import TrainedModel, load
from segcore.models import ModelFactory
from segcore.runs import provenance
from segcore.runs.run import Run
from segcore.storage import StoragePath, StoragePathLike, parse_storage_path

DEFAULT_STUDENT = "mobile-unet"
# The student inherits these settings from the teacher, so that it has the same splits and the same symmetries.
INHERITED_SETTINGS = (
    "folds",
    "fold",
    "stratify_folds",
    "train_images",
    "augment.flip",
    "augment.flip_vertical",
    "augment.turn",
)
RESOLUTION_SETTINGS = ("resize", "shrink")
RESOURCE_SETTINGS = (
    "device",
    "workers",
    "cpus",
    "gpus",
    "precision",
)  # A finished run does not store changes to these.

# These estimate the time of the final comparison, which counts toward `minutes`.
COMPARISON_FIXED_SECONDS = 3
TEACHER_LATENCY_PASS_COUNT = 2
SMALL_STUDENT_TIME_FRACTION = 0.1  # This is the default student's inference time, relative to the teacher's.


class DistillResult(TrainResult):
    """The result of ``segcore.distill``: that of ``segcore.train`` for the student, with two more entries."""

    pseudo_labels: LabelingSummary
    comparison: Comparison


def run_distillation(
    teacher_path: StoragePathLike,
    images: Sequence[StoragePathLike],
    settings: Mapping[str, Any],
    options: LabelingOptions,
    *,
    teacher_model: str | ModelFactory | None,
    on_ray: bool,
    start_time: float,
) -> DistillResult:
    """Start or resume a distillation. ``segcore.distill`` documents the arguments.

    Args:
        start_time: The Unix time from which the setting ``minutes`` counts.
    """
    settings = read_settings(None, settings)
    settings["storage"], name = resolve_storage_and_name(settings)
    storage = parse_storage_path(settings["storage"])
    files = list_unlabeled_files([parse_storage_path(path) for path in images], storage)
    teacher = load(teacher_path, model=teacher_model, device="cpu")
    options.get_view_counts(teacher.spec.allows_flip)  # This raises if `views` needs flips that the teacher forbids.
    source_key = student_dataset.compute_source_key(teacher, files, options)

    data_settings: dict[str, Any] = {key: settings.pop(key) for key in ("data", "classes") if key in settings}
    if name and Run(storage / name).exists():
        directory = _find_student_dataset(Run(storage / name), source_key)
        if data_settings:
            labeled_dataset = _resolve_labeled_dataset(teacher, data_settings, settings.get("cache_gb"))
            _check_same_labeled_data(Run(storage / name), directory, source_key, labeled_dataset.manifest)
    else:
        settings = _get_inherited_settings(teacher, settings) | settings
        labeled_dataset = _resolve_labeled_dataset(teacher, data_settings, settings.get("cache_gb"))
        directory = _build_student_dataset(teacher, labeled_dataset, files, options, source_key, settings, on_ray)
        settings["data"] = str(directory)
    summary = student_dataset.read_summary(directory)
    student_dataset.log_summary(summary)

    plan = LabelingPlan.find(directory)
    assert plan
    training_start_time = time.time()
    comparison_seconds = _estimate_comparison_seconds(plan, settings.get("model", DEFAULT_STUDENT))
    resource_settings = {key: settings[key] for key in RESOURCE_SETTINGS if key in settings}
    if should_use_ray(build_config(resource_settings), on_ray):
        comparison_seconds += MAX_LAUNCH_SECONDS
    result = run_training(
        None,
        settings,
        on_ray=on_ray,
        start_time=training_start_time,
        default_model=DEFAULT_STUDENT,
        reserved_seconds=training_start_time - start_time + comparison_seconds,
    )

    run = Run(parse_storage_path(result["run"]))
    student = load(run.directory, model=settings.get("model"), device="cpu")
    dataset = provenance.find_training_data(run)
    assert dataset
    runner = ModelRunner(build_config(run.read_info().config | resource_settings), on_ray)
    comparison = compare_models(teacher, plan.teacher_scores, student, dataset, runner)
    log_comparison(comparison)
    distill_result = cast(DistillResult, result)
    distill_result["pseudo_labels"] = summary
    distill_result["comparison"] = comparison
    return distill_result


def _find_student_dataset(run: Run, source_key: str) -> StoragePath:
    if not run.read_info().teacher:
        raise UserError(f"{run} exists, and was not created by distill. Choose another name.")
    dataset = provenance.find_training_data(run)
    if not dataset:
        raise UserError(f"Cannot find {run.read_info().data}, the dataset of {run}. Choose another name.")
    if not student_dataset.matches_source_key(dataset.path, source_key):
        raise UserError(
            f"{run} exists with another teacher, other images or other labeling options. Choose another name. "
            f"To resume it on its stored pseudo-labels, use `segcore train` with name={run.directory.name}."
        )
    return dataset.path


def _check_same_labeled_data(run: Run, directory: StoragePath, source_key: str, manifest: Manifest) -> None:
    prefix = student_dataset.get_directory_prefix(source_key, manifest, run.read_info().get_config())
    if not directory.name.startswith(prefix):
        raise UserError(f"{run} exists with other labeled data than data= has now. Choose another name.")


def _get_inherited_settings(teacher: TrainedModel, settings: Mapping[str, Any]) -> dict[str, Any]:
    keys = list(INHERITED_SETTINGS)
    if not any(key in settings for key in ("init", *RESOLUTION_SETTINGS)):
        keys += RESOLUTION_SETTINGS
    run = Run(teacher.source_path)
    is_run = not teacher.source_path.is_file() and run.exists()
    if is_run and any(reason.startswith("train_images=") for reason in run.read_info().plan):
        keys.remove("train_images")  # The automatic plan chose this subset only to save the teacher's time.
    return {key: teacher.spec.config[key] for key in keys if teacher.spec.config.get(key) is not None}


def _resolve_labeled_dataset(
    teacher: TrainedModel, data_settings: Mapping[str, Any], cache_gb: float | None
) -> PreparedDataset:
    """Return the dataset that ``data`` names, or else the teacher's, without a subset and without pseudo-labels."""
    run = Run(teacher.source_path)
    if "data" in data_settings:
        path = resolve_dataset(data_settings["data"], data_settings.get("classes"), cache_gb).path
    elif "classes" in data_settings:
        raise UserError(f"classes={data_settings['classes']} applies only together with data=.")
    elif teacher.source_path.is_file() or not run.exists():
        raise UserError(f"{run} is a checkpoint file or a sweep, so pass its labeled dataset as data=.")
    elif dataset := provenance.find_training_data(run):
        path = dataset.path
    else:
        raise UserError(f"Cannot find {run.read_info().config['data']}, the dataset of {run}. Pass its path as data=.")

    manifest = Manifest.find(path)
    assert manifest
    if manifest.names != teacher.classes:
        raise UserError(
            f"The teacher has the classes {', '.join(teacher.classes)}, but data has {', '.join(manifest.names)}."
        )
    return PreparedDataset(path, manifest.model_copy(update={"pseudo_labels": None}))


def _build_student_dataset(
    teacher: TrainedModel,
    labeled_dataset: PreparedDataset,
    files: Sequence[SourceFile],
    options: LabelingOptions,
    source_key: str,
    settings: Mapping[str, Any],
    on_ray: bool,
) -> StoragePath:
    # Planning the student on the true labels reports any invalid setting before the labeling starts.
    job = plan_training(None, {**settings, "data": str(labeled_dataset.path)}, on_ray, DEFAULT_STUDENT)
    user_values = {"precision": settings.get("precision", "auto"), "train_images": settings.get("train_images")}
    runner = ModelRunner(job.config.model_copy(update=user_values), on_ray)
    storage = job.run.directory.parent
    return StudentDatasetBuilder(teacher, labeled_dataset, files, options, source_key, runner, storage).build()


def _estimate_comparison_seconds(plan: LabelingPlan, student_model: object) -> float:
    scores = plan.teacher_scores
    student_seconds = scores.seconds * (SMALL_STUDENT_TIME_FRACTION if student_model == DEFAULT_STUDENT else 1)
    return (
        COMPARISON_FIXED_SECONDS + student_seconds + TEACHER_LATENCY_PASS_COUNT * scores.seconds / len(scores.overlaps)
    )
