"""``segcore.export``, which writes a trained model as an ONNX file."""

from segcore.api.load import load
from segcore.evaluation.exporter import export_model, resolve_precision
from segcore.inference.onnx_export import check_output_path
from segcore.inference.result_types import ExportResult
from segcore.models import ModelFactory
from segcore.storage import StoragePathLike, parse_storage_path


def export(
    run: StoragePathLike,
    out: StoragePathLike,
    *,
    precision: str = "fp32",
    allow_accuracy_loss: bool = False,
    data: StoragePathLike | None = None,
    classes: str | None = None,
    weights: str = "best",
    model: str | ModelFactory | None = None,
    device: str = "auto",
) -> ExportResult:
    """Export a model to ONNX, and measure the file's size, latency and val mIoU in ONNX Runtime.

    The graph maps ``image``, ``uint8`` RGB ``[N, H, W, 3]`` of any size, to ``logits`` ``[N, C, H, W]`` and ``labels``
    ``[N, H, W]``. A run that was trained on other images takes their unscaled values as ``float32 [N, H, W, bands]``.
    The graph includes normalization and resizing, and the metadata lists the classes.

    Args:
        run: A run directory, a checkpoint file or a sweep directory, local or ``s3://``.
        out: The output path, which must end in ``.onnx``.
        precision: ``fp32``, ``fp16``, or ``int8``, which is calibrated on training images. ``auto`` means ``fp32``.
        allow_accuracy_loss: Whether to write an fp16 or int8 file whose mIoU is over one point below that of fp32, or
            an fp16 file that cannot be scored.
        data: The dataset for scoring and calibration. The default is the run's dataset; a checkpoint file or a sweep
            has none. Without data, an fp32 file is written but not scored.
        classes: The class table, if ``data`` is a raw dataset that needs one.
        weights, model: See ``load``.
        device: This has no effect, because the graph is always traced and measured on the CPU.

    Returns:
        The dictionary that ``segcore export --json`` prints. ``miou`` is None if the file was not scored.

    Raises:
        UserError: The run or ``data`` cannot be loaded, ``out`` has another suffix or is a file that segcore did not
            write, or ``precision`` is invalid, needs data that is missing, or loses too much accuracy.
        Failure: The model cannot be exported or quantized, or its fp32 graph gives other logits than PyTorch.

    Example:
        >>> result = segcore.export("runs/first", "model.onnx", precision="int8")
        >>> print(result["size_bytes"], result["latency_ms"], result["miou"])
        >>> session = onnxruntime.InferenceSession("model.onnx")
        >>> logits, labels = session.run(None, {"image": rgb[None]})
    """
    precision = resolve_precision(precision)
    output_path = parse_storage_path(out)
    check_output_path(output_path)
    trained_model = load(run, weights=weights, model=model, device="cpu", precision="fp32")
    return export_model(
        trained_model,
        output_path,
        precision=precision,
        data=data,
        classes=classes,
        allow_accuracy_loss=allow_accuracy_loss,
    )
