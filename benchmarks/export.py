"""Export a run in each precision, and compare the files with a plain fp32 PyTorch loop, from files to files.

OMP_NUM_THREADS=1 python benchmarks/export.py RUN IMAGE_DIRECTORY [DATA]
"""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch
from common import compare_measurements

import segcore
from segcore.inference.loading import read_weights
from segcore.inference.onnx_session import OnnxSession

TIMED_IMAGE_COUNT = 12

LabelPredictor = Callable[[np.ndarray], np.ndarray]


def create_pytorch_predictor(run: str, memory_format: torch.memory_format) -> LabelPredictor:
    spec, weights = read_weights(run)
    network = segcore.models.create(spec.model, len(spec.classes), download=False, **spec.model_args).eval()
    network.load_state_dict(weights)
    network.to(memory_format=memory_format)
    mean = torch.tensor(spec.mean).view(3, 1, 1)
    std = torch.tensor(spec.std).view(3, 1, 1)

    @torch.inference_mode()
    def predict_labels(image: np.ndarray) -> np.ndarray:
        pixels = torch.from_numpy(image[None]).permute(0, 3, 1, 2).contiguous(memory_format=memory_format)
        return network((pixels / 255 - mean) / std)[0].argmax(0).byte().numpy()

    return predict_labels


def create_onnx_predictor(path: Path) -> LabelPredictor:
    session = OnnxSession(path.read_bytes())
    return lambda image: session.compute_output("labels", image[None])[0]


def measure_cpu_ms(predict_labels: LabelPredictor, paths: Sequence[Path], output_directory: Path) -> float:
    """Return the mean CPU time of reading an image, predicting its labels and writing them as a PNG file."""
    start_time = time.process_time()
    for path in paths:
        labels = predict_labels(cv2.imread(path, cv2.IMREAD_COLOR_RGB))
        cv2.imwrite(output_directory / f"{path.stem}.png", labels)
    return 1000 * (time.process_time() - start_time) / len(paths)


def main(run: str, image_directory: str, data: str | None = None) -> None:
    paths = sorted(Path(image_directory).iterdir())[:TIMED_IMAGE_COUNT]
    predictors = {
        "PyTorch fp32": create_pytorch_predictor(run, torch.contiguous_format),
        "PyTorch fp32, channels-last": create_pytorch_predictor(run, torch.channels_last),
    }
    with TemporaryDirectory() as directory:
        for precision in ("int8", "fp16", "fp32"):
            path = Path(directory) / f"{precision}.onnx"
            result = segcore.export(run, path, precision=precision, data=data, allow_accuracy_loss=True)
            print(f"{precision}: {result['size_bytes'] / 1e6:.2f} MB, val mIoU {100 * result['miou']:.2f}", flush=True)
            predictors[f"ONNX Runtime {precision}"] = create_onnx_predictor(path)
        measurements = {
            name: partial(measure_cpu_ms, predictor, paths, Path(directory)) for name, predictor in predictors.items()
        }
        compare_measurements("CPU milliseconds per image, from files to files", measurements)


if __name__ == "__main__":
    main(*sys.argv[1:])
