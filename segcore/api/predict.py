"""``segcore.predict``, which writes masks or polygons for images and videos, locally or on Ray."""

from collections.abc import Sequence

from segcore.api.load import load
from segcore.config.parsing import build_config
from segcore.errors import UserError
from segcore.inference.output_paths import PredictOptions
from segcore.inference.prediction_job import PredictionJob
from segcore.inference.result_types import PredictResult
from segcore.inference.segmenter import InferenceOptions
from segcore.models import ModelFactory
from segcore.storage import StoragePathLike


def predict(
    run: StoragePathLike,
    inputs: StoragePathLike | Sequence[StoragePathLike],
    out: StoragePathLike,
    *,
    tile: int | None = None,
    flip: bool = False,
    scales: Sequence[float] = (1.0,),
    overlays: bool = True,
    label_ids: bool = False,
    probabilities: bool = False,
    threshold: float | None = None,
    min_area: int = 0,
    format: str = "png",
    overwrite: bool = False,
    workers: int | None = None,
    cpus: float | None = None,
    gpus: float = 1,
    weights: str = "best",
    model: str | ModelFactory | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> PredictResult:
    """Write ``<out>/<stem>.png`` for each image, and its pixel counts, object counts and confidence to ``areas.csv``.

    A video gets ``<out>/<stem>/000000.png`` and a row for each frame, and the overlay ``overlays/<stem>.mp4``.
    Outputs that are up to date are not computed again, so repeating an interrupted call resumes it.

    Args:
        run: A run directory, a checkpoint file, or a sweep directory whose best group's runs are averaged.
        inputs: Image and video files, directories or ``s3://`` prefixes.
        out: The output directory, local or ``s3://``.
        tile, flip, scales: See ``evaluate``.
        overlays: Whether to also write ``overlays/<stem>.jpg``, the image with its prediction and a legend.
        label_ids: Whether to write the source dataset's label values, such as Cityscapes' ``labelIds``, as a
            grayscale PNG instead of class indices.
        probabilities: Whether to also write the class probabilities and the confidence.
        threshold: With two classes, the minimum probability at which a pixel is the positive class. With more
            classes, a pixel whose highest probability is below it becomes 255. By default, the argmax is used.
        min_area: After ``threshold``, each 8-connected component with fewer pixels becomes the background class:
            with two classes the negative class, and 255 if no class is named as the background.
        format: ``png`` for masks, or ``labelme``, ``coco`` or ``geojson`` for polygons with a copy of each image.
        overwrite: Whether to also replace files in ``out`` that segcore did not write, or that changed afterward.
        workers: The number of Ray workers, each with a copy of the model. By default, Ray is not used.
        cpus: The number of CPU cores per worker. By default, the cores are divided evenly.
        gpus: The fraction of a GPU per worker.
        weights, model, device, precision: See ``load``.

    Returns:
        The dictionary that ``segcore predict --json`` prints. A file that cannot be predicted raises no exception,
        and is listed in ``failed``.

    Raises:
        UserError: The run cannot be loaded, an option is invalid, an input contains no images, or an output would
            replace an input or a file that segcore did not write.
        Failure: The checkpoint is corrupt, or a Ray worker failed repeatedly.

    Example:
        >>> result = segcore.predict("runs/first", "photos/", "predictions/")
        >>> for image_path, reason in result["failed"].items():
        ...     print(image_path, reason)
    """
    options = PredictOptions(
        inference_options=InferenceOptions(tile, flip, scales),
        overlays=overlays,
        label_ids=label_ids,
        probabilities=probabilities,
        threshold=threshold,
        min_area=min_area,
        format=format,
        overwrite=overwrite,
    )
    if workers is not None and workers < 1:
        raise UserError(f"workers={workers} is out of range: it must be at least 1.")
    job = PredictionJob(inputs, out, options, is_distributed=bool(workers))
    local_device = "cpu" if workers else device
    segmenter = load(run, weights=weights, model=model, device=local_device, precision=precision).segmenter
    predictor = job.create_predictor(segmenter, precision)  # This also validates the options before Ray starts.
    if not workers or not job.items:
        return job.collect_results(predictor(job.items), segmenter.spec.classes, predictor.prediction_key)

    from segcore.cluster.predict import predict_on_ray

    worker_config = build_config({"device": device, "cpus": cpus, "gpus": gpus, "precision": precision})
    with predict_on_ray(
        segmenter, job.output_directory, options, predictor.prediction_key, job.items, worker_config, workers
    ) as results:
        return job.collect_results(results, segmenter.spec.classes, predictor.prediction_key)
