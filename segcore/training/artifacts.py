"""The figures, scores and sample predictions that are written when a run finishes."""

import io
from typing import NamedTuple

import numpy as np

from segcore.data.dataset import SplitDataset
from segcore.inference.segmenter import Segmenter
from segcore.metrics import compute_metrics
from segcore.render import visualization
from segcore.render.charts import plot_confusion_matrix, plot_learning_curve
from segcore.runs.checkpoint_format import ModelSpec, filter_by_prefix, load_checkpoint
from segcore.runs.run import Checkpoint, Run

PREVIEW_IMAGE_COUNT = 4
MAX_PREVIEW_SIDE = 640


class _Preview(NamedTuple):
    """A downscaled validation sample and its prediction. The field names are keys of ``samples.npz``."""

    name: str
    image: np.ndarray
    truth: np.ndarray
    prediction: np.ndarray


def write_artifacts(run: Run, segmenter: Segmenter, val: SplitDataset, final: Checkpoint, best: Checkpoint) -> None:
    """Write ``samples.npz`` for the final weights, and the files under ``artifacts/`` for the best weights.

    ``segmenter`` must hold the final weights. It holds the best weights afterwards.
    """
    previews = _predict_previews(segmenter, val)
    (run.directory / "samples.npz").write(_serialize_previews(previews))
    if best.step != final.step:
        _, tensors = load_checkpoint(run, best)
        segmenter.network.load_state_dict(filter_by_prefix("model.", tensors))
        previews = _predict_previews(segmenter, val)

    assert best.matrix
    spec = segmenter.spec
    info = run.read_info()
    scores = {
        "weights": "best",
        "step": best.step,
        "trained_on_images": info.val_trained_on,
        "split_faults": info.split_faults,
        **compute_metrics(spec.names, best.matrix, spec.positive_class),
    }
    (run.artifact_directory / "predictions.png").write(_render_previews(previews, spec))
    (run.artifact_directory / "confusion_matrix.png").write(plot_confusion_matrix(best.matrix, spec.names))
    (run.artifact_directory / "learning_curve.png").write(plot_learning_curve(run.read_state().history))
    (run.artifact_directory / "scores.json").write_json(scores)


def _predict_previews(segmenter: Segmenter, val: SplitDataset) -> list[_Preview]:
    """Predict a few images of ``val``. Every run on the same dataset selects the same images."""
    previews = []
    for index in val.sample_indices(PREVIEW_IMAGE_COUNT):
        name, image, truth = val[index]
        prediction = segmenter.predict_labels([image])[0].cpu().numpy()
        arrays = [visualization.convert_to_rgb8(image), truth, prediction]
        arrays = [visualization.resize_to_fit(array, MAX_PREVIEW_SIDE, allow_upscale=False) for array in arrays]
        previews.append(_Preview(name, *arrays))
    return previews


def _serialize_previews(previews: list[_Preview]) -> bytes:
    arrays = {}
    for index, preview in enumerate(previews):
        for field, value in preview._asdict().items():
            arrays[f"{index}/{field}"] = value
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def _render_previews(previews: list[_Preview], spec: ModelSpec) -> bytes:
    rows = [visualization.build_comparison_row(*preview, spec.classes, spec.positive_class) for preview in previews]
    return visualization.encode_pillow_png(visualization.render_contact_sheet(rows, spec.classes))
