"""Runs and times an exported model in ONNX Runtime, on the CPU."""

import statistics
import time

import numpy as np
import torch

from segcore.errors import Failure
from segcore.runtime.environment import disable_telemetry

ONNX_RUNTIME_FATAL_LOG_LEVEL = 4
MIN_TIMED_RUN_COUNT = 3
MAX_TIMED_RUN_COUNT = 20
TIMING_BUDGET_SECONDS = 2


class OnnxSession:
    """An ONNX Runtime session for the serialized model ``content``. It uses as many threads as PyTorch does.

    Raises:
        Failure: ONNX Runtime cannot load the model.
    """

    def __init__(self, content: bytes) -> None:
        disable_telemetry()  # ONNX Runtime reads ORT_DISABLE_TELEMETRY when it is imported.
        import onnxruntime

        self.thread_count = torch.get_num_threads()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = ONNX_RUNTIME_FATAL_LOG_LEVEL
        options.intra_op_num_threads = self.thread_count
        try:
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise Failure(f"ONNX Runtime cannot load the exported model: {error}") from error

    def compute_output(self, name: str, images: np.ndarray) -> np.ndarray:
        """Return the output ``name`` (``logits`` or ``labels``) for unscaled ``images`` ``[N, H, W, bands]``."""
        try:
            return np.asarray(self._session.run([name], {"image": np.ascontiguousarray(images)})[0])
        except Exception as error:
            raise Failure(f"The ONNX model fails on an input of shape {list(images.shape)}: {error}") from error

    def measure_latency_ms(self, image: np.ndarray) -> float:
        """Return the median wall time of predicting the labels of one ``image``, after one warmup run."""
        self.compute_output("labels", image[None])
        durations: list[float] = []
        for _ in range(MAX_TIMED_RUN_COUNT):
            start_time = time.perf_counter()
            self.compute_output("labels", image[None])
            durations.append(time.perf_counter() - start_time)
            if len(durations) >= MIN_TIMED_RUN_COUNT and sum(durations) > TIMING_BUDGET_SECONDS:
                break
        return 1000 * statistics.median(durations)
