"""``segcore.compare``, which tests whether one trained model is better than another on the same images."""

import os
from collections.abc import Sequence

from segcore.api.load import load
from segcore.errors import UserError
from segcore.evaluation.comparison import compare_models
from segcore.evaluation.result_types import CompareResult
from segcore.models import ModelFactory
from segcore.storage import StoragePathLike


def compare(
    runs: Sequence[StoragePathLike],
    *,
    data: StoragePathLike | None = None,
    classes: str | None = None,
    split: str | None = None,
    threshold: float | None = None,
    min_area: int | None = None,
    weights: str = "best",
    model: str | ModelFactory | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> CompareResult:
    """Score several runs on the same images, and compare each pair with a paired bootstrap.

    Each pair has differences in IoU, in object scores and in image detection rates.
    The intervals cover the sampling of images. They do not cover variation between seeds, which ``sweep`` measures.

    Args:
        runs: Two or more run directories or checkpoint files, local or ``s3://``.
        data, classes, split: These select the images as ``evaluate`` does for the first run. Images that any of the
            runs was trained on are excluded, unless ``split`` is ``train`` or ``all``.
        threshold, min_area: These are applied to each run's predictions as in ``predict``, before they are scored.
        weights, model, device, precision: See ``load``. They apply to every run.

    Returns:
        The dictionary that ``segcore compare --json`` prints, with one entry in ``comparisons`` for each pair.

    Raises:
        UserError: There are fewer than two runs, a run or the data cannot be loaded, the data does not match a model,
            ``threshold`` or ``min_area`` is out of range, or all selected images are training images.
        Failure: A checkpoint or the prepared data is corrupt.

    Example:
        >>> (pair,) = segcore.compare(["runs/first", "runs/second"])["comparisons"]
        >>> print(pair["difference"], pair["interval"])
    """
    if isinstance(runs, str | os.PathLike) or len(runs) < 2:
        raise UserError(f"runs={runs} is invalid: compare needs a list of at least two runs.")
    trained_models = [load(run, weights=weights, model=model, device=device, precision=precision) for run in runs]
    run_names = [str(run) for run in runs]
    return compare_models(
        trained_models, run_names, data=data, classes=classes, split=split, threshold=threshold, min_area=min_area
    )
