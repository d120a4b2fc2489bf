"""The types of the results of prediction and export."""

from typing import TypedDict


class VideoResult(TypedDict):
    """The outputs of one video."""

    frames: int
    kept: int  # The number of frames whose outputs were already up to date.
    overlay: str | None


class PredictResult(TypedDict):
    """The result of ``segcore.predict``."""

    masks: dict[str, str]  # The output path of each input that succeeded. For a video, it is a directory.
    failed: dict[str, str]  # The error message of each input that failed.
    kept: int  # The number of outputs in `masks` that were already up to date.
    videos: dict[str, VideoResult]  # This has an entry for each video in `masks`.


class ExportResult(TypedDict):
    """The result of ``segcore.export``."""

    file: str
    precision: str
    size_bytes: int
    bytes: int  # The same as `size_bytes`.
    largest_difference: float  # The largest difference from PyTorch's logits, relative to the largest logit.
    latency_ms: float  # The median time that ONNX Runtime takes for one image on this machine's CPU.
    latency_image_size: list[int]  # The height and width of that image.
    thread_count: int
    miou: float | None  # The file's mIoU on the val split, or None if it was not scored.
    fp32_miou: float | None  # The mIoU of the fp32 graph on the same images.
    images: int  # The number of scored images.
    notes: list[str]  # The caveats of the scores, or the reason why there are none.
