"""``segcore.evaluate``, which scores a trained model on labeled images."""

from collections.abc import Sequence

from segcore.api.load import load
from segcore.evaluation.evaluator import evaluate_model
from segcore.evaluation.result_types import EvaluateResult
from segcore.inference.segmenter import InferenceOptions
from segcore.models import ModelFactory
from segcore.storage import StoragePathLike


def evaluate(
    run: StoragePathLike,
    *,
    data: StoragePathLike | None = None,
    classes: str | None = None,
    split: str | None = None,
    threshold: float | None = None,
    min_area: int | None = None,
    max_false_alarm_rate: float | None = None,
    tile: int | None = None,
    flip: bool = False,
    scales: Sequence[float] = (1.0,),
    out: StoragePathLike | bool = False,
    weights: str = "best",
    model: str | ModelFactory | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> EvaluateResult:
    """Score every image of a split once, at the resolution of its labels: by pixel, by object and by image.

    Args:
        run: A run directory, a checkpoint file or a sweep directory, local or ``s3://``.
        data: A prepared or raw dataset. The default is the run's dataset; a checkpoint file or a sweep has none.
        classes: The class table, if ``data`` is a raw dataset that needs one.
        split: ``train``, ``val``, ``test`` or ``all``. The default is ``val``. If ``data`` came without a val split,
            the default is every image that the run was not trained on, excluding any test split.
        threshold, min_area: These are applied to each prediction as in ``predict``, before it is scored.
        max_false_alarm_rate: The highest acceptable fraction of the images without objects that have a predicted
            object. The ``threshold`` and ``min_area`` that detect the most images within this limit are selected on
            val, applied to ``split``, and returned in ``operating_point``. If one of them is given, it is held fixed.
        tile: The size of overlapping tiles in pixels. By default, only images above 2.2 megapixels are tiled.
        flip: Whether to average with the prediction for the horizontally flipped image.
        scales: The resize factors over which predictions are averaged.
        out: A directory for the HTML page, its figures, ``images.csv`` and ``scores.json``. ``True`` creates a new
            directory under the run's ``evaluations``, and ``False`` writes nothing.
        weights, model, device, precision: See ``load``.

    Returns:
        The dictionary that ``segcore evaluate --json`` prints. A notebook displays it with figures.

    Raises:
        UserError: The run or the data cannot be loaded, the data does not match the model, an option is invalid, or
            ``out`` contains a file of the same name that segcore did not write.
        Failure: The checkpoint or the prepared data is corrupt.

    Example:
        >>> result = segcore.evaluate("runs/first", split="test", out="evaluation/")
        >>> print(result["miou"], result["miou_interval"])
        >>> point = segcore.evaluate("runs/parts", max_false_alarm_rate=0.02)["operating_point"]
        >>> print(point["threshold"], point["min_area"], point["test"])
    """
    options = InferenceOptions(tile, flip, scales)
    trained_model = load(run, weights=weights, model=model, device=device, precision=precision)
    return evaluate_model(
        trained_model,
        options,
        data=data,
        classes=classes,
        split=split,
        out=out,
        threshold=threshold,
        min_area=min_area,
        max_false_alarm_rate=max_false_alarm_rate,
    )
