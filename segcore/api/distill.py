"""The public function ``segcore.distill``."""

import os
import time
from collections.abc import Sequence
from typing import Any

from segcore.distillation.distill import DistillResult, run_distillation
from segcore.distillation.labeling_plan import LabelingOptions
from segcore.models import ModelFactory
from segcore.storage import StoragePath, StoragePathLike


def distill(
    run: StoragePathLike,
    images: StoragePathLike | Sequence[StoragePathLike],
    *,
    views: int | None = None,
    min_confidence: float = 0.8,
    frame_step: int | None = None,
    teacher_model: str | ModelFactory | None = None,
    on_ray: bool = False,
    **settings: Any,
) -> DistillResult:
    """Train a student on the labeled data of ``run``, and on ``images`` as ``run`` labels them.

    Images that are in the val or test split, and copies of them, are left out. Repeating an interrupted call resumes
    its labeling, and also its training if ``name`` is set.

    Args:
        run: The teacher's run directory. A checkpoint file or a sweep also needs the setting ``data``.
        images: Unlabeled image files, video files, directories, archives or ``s3://`` prefixes.
        views: The number of views over which the teacher's probabilities are averaged: 1, 2 (with a flip), 3 (three
            scales) or 6 (both). The default is the most that the teacher's flips and the time budget allow.
        min_confidence: A pixel whose highest probability is below this is ignored. In each image, the more confident
            half of each class is always kept.
        frame_step: The distance between the frames that are taken from a video. The default takes up to 1,000 frames.
        teacher_model: The class or ``file.py:Name`` of the teacher's network, if it is a custom model.
        on_ray: Whether to use Ray for a single worker, as in ``train``. The labeling then runs on Ray Data.
        **settings: The student's settings, as in ``train``. ``model`` defaults to ``mobile-unet``, and
            ``model="auto"`` is self-training. ``minutes`` includes the labeling. ``data`` defaults to the teacher's.

    Returns:
        The result of ``train`` for the student, as ``segcore distill --json`` prints it. ``pseudo_labels`` has the
        counts of labeled and excluded images, and ``comparison`` has the mIoU, size and latency of both models.

    Raises:
        UserError: The teacher cannot be loaded, a setting is invalid, no image can be labeled, or a run with the same
            name has another teacher or other images.
        Failure: Labeling or training failed.
        Interrupted: The process received SIGINT or SIGTERM during training, and saved a checkpoint.

    Example:
        >>> result = segcore.distill("runs/first", "unlabeled/", name="small", minutes=30)
        >>> model = segcore.load(result["run"])
    """
    start_time = time.time()
    if isinstance(images, str | os.PathLike | StoragePath):
        images = [images]
    options = LabelingOptions(views, min_confidence, frame_step)
    return run_distillation(
        run, images, settings, options, teacher_model=teacher_model, on_ray=on_ray, start_time=start_time
    )
