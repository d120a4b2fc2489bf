"""Builds the result of ``segcore.train`` from the files of a run that has ended."""

from typing import cast

from segcore.errors import DivergenceError, UserError
from segcore.evaluation.result_types import Scores
from segcore.metrics import describe_empty_prediction
from segcore.runs.run import Run


class TrainResult(Scores):
    """The result of ``segcore.train``. Scores are fractions, from the best checkpoint on the validation split."""

    split_faults: list[str]
    notes: list[str]
    final_miou: float
    parameters: int
    parameters_with_statistics: int
    run: str  # The run's directory.
    steps: int
    best_step: int
    train_seconds: float
    images_per_second: float
    peak_memory_gb: float | None
    hardware: str
    model: str
    pretrained: str | None  # The hash of the pretrained weights, if any were used.
    plan: list[str]  # The choices of the automatic plan, each with its reason.
    trained_on_images: int | None  # The number of validation images that were also used for training.
    mlflow_run_id: str | None


def read_train_result(run: Run) -> TrainResult:
    """Return the scores of the best checkpoint, which is the one that ``segcore.load`` uses by default.

    Raises:
        DivergenceError: The run diverged.
        UserError: The run is a trial that a search stopped early.
    """
    info = run.read_info()
    state = run.read_state()
    result = run.read_result()
    assert result
    if result.status == "diverged":
        raise DivergenceError(result.message)
    if result.status == "stopped":
        raise UserError(
            f"{run} was stopped early by a search. To train it to completion, use its config.yaml with a new name."
        )

    assert state.best
    final_checkpoint = state.checkpoints[0]
    scores = info.compute_scores(state.best.matrix)
    notes = []
    if empty_prediction_warning := describe_empty_prediction(scores):
        notes.append(empty_prediction_warning)
    if state.best.step == 0:
        notes.append(
            f"No validation improved on the weights of init={info.config['init']}, so they are still the best weights, "
            "which evaluate, predict and export use. To use the trained weights, pass --weights latest."
        )
    summary = {
        **scores,
        "split_faults": info.split_faults,
        "notes": notes,
        "final_miou": info.compute_scores(final_checkpoint.matrix)["miou"],
        "parameters": info.parameters,
        "parameters_with_statistics": info.parameters_with_statistics,
        "run": str(run),
        "steps": final_checkpoint.step,
        "best_step": state.best.step,
        **info.compute_resource_usage(final_checkpoint),
        "hardware": result.hardware,
        "model": info.config["model"],
        "pretrained": info.pretrained_checksum,
        "plan": info.plan,
        "trained_on_images": info.val_trained_on,
        "mlflow_run_id": None,  # The caller sets it, because the run does not store it.
    }
    return cast(TrainResult, summary)
