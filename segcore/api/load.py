"""``segcore.load``, which loads a trained model for use in Python."""

from segcore.inference import trained_model
from segcore.inference.trained_model import TrainedModel
from segcore.models import ModelFactory
from segcore.storage import StoragePathLike


def load(
    run: StoragePathLike,
    *,
    weights: str = "best",
    model: str | ModelFactory | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> TrainedModel:
    """Load a trained model. This downloads no pretrained weights, and imports no code that a checkpoint names.

    Args:
        run: A run directory, a checkpoint file or a sweep directory, local or ``s3://``. A sweep loads the runs of its
            best group as an ensemble that averages their probabilities.
        weights: ``best`` for the checkpoint with the highest validation score, or ``latest``.
        model: The class or ``file.py:Name`` of the network. It is required if the run used a custom model.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
        precision: ``auto``, ``fp32``, ``bf16`` or ``fp16``. ``auto`` selects the fastest precision of the device, and
            ``fp32`` matches the ONNX export.

    Returns:
        A model with the methods ``predict``, ``probabilities`` and ``confidence``.

    Raises:
        UserError: ``run`` has no checkpoint, an argument is invalid, or a custom model is missing or does not match.
        Failure: The checkpoint is corrupt.

    Example:
        >>> model = segcore.load("runs/first")
        >>> labels = model.predict("street.jpg")
    """
    return trained_model.load(run, weights=weights, model=model, device=device, precision=precision)
