"""The types of the results that contain scores. Scores are fractions, and None where they are undefined."""

from typing import Any, NotRequired, TypedDict

PerClassScores = dict[str, float | None]  # The keys are class names.
Interval = list[float] | None  # The lower and upper bound of a 95% confidence interval.


class Scores(TypedDict):
    """The metrics that are computed from one confusion matrix."""

    miou: float
    pixel_accuracy: float
    mean_accuracy: float
    mean_precision: float
    mean_recall: float
    mean_f1: float
    per_class_iou: PerClassScores
    per_class_precision: PerClassScores
    per_class_recall: PerClassScores
    per_class_f1: PerClassScores
    per_class_area_ratio: PerClassScores
    object: str | None  # The positive class of a two-class dataset.
    confusion_matrix: list[list[int]]  # Rows are the true classes.


class ResampledUnits(TypedDict):
    """The units that the bootstrap resampled, which are images or groups of images."""

    what: str
    count: int


class ImageSummary(TypedDict):
    name: str
    miou: float
    pixel_accuracy: float
    dispute: float


class SizeRecall(TypedDict):
    """The recall of the true objects whose area in pixels is within the inclusive bounds."""

    min_area: int
    max_area: int | None
    true_objects: int
    recall: float | None
    recall_interval: Interval


class ObjectScores(TypedDict):
    """The scores of one class's connected components, which are matched one to one."""

    precision: float | None
    precision_interval: Interval
    recall: float | None
    recall_interval: Interval
    f1: float | None
    f1_interval: Interval
    true_objects: int
    predicted_objects: int
    matched_objects: int
    recall_by_size: list[SizeRecall]


class DetectionRates(TypedDict):
    """The fractions of the images with a true object (positive) and without one that have a predicted object."""

    detection_rate: float | None
    detection_rate_interval: Interval
    false_alarm_rate: float | None
    false_alarm_rate_interval: Interval
    positive_images: int
    negative_images: int


class ObjectSummary(TypedDict):
    """The scores by object and by image. The dictionaries have a key for each class but the background."""

    objects: dict[str, ObjectScores]
    mean_object_f1: float | None
    object_match_iou: float  # The minimum IoU of a match.
    image_detection: dict[str, DetectionRates]
    images_without_objects: int


class CurvePoint(TypedDict):
    threshold: float
    min_area: int
    detection_rate: float
    false_alarm_rate: float


class OperatingPoint(TypedDict):
    """The result of ``max_false_alarm_rate``. Its rates count an object of any class."""

    threshold: float
    min_area: int
    max_false_alarm_rate: float
    selected_on: str  # The name of the images that `val` and `curve` describe.
    val: DetectionRates
    test: DetectionRates | None
    curve: list[CurvePoint]
    predict_options: str


class EvaluateResult(Scores, ObjectSummary):
    """The result of ``segcore.evaluate``."""

    miou_interval: Interval
    per_class_iou_interval: dict[str, Interval]
    resampled: ResampledUnits
    mean_boundary_iou: float | None
    per_class_boundary_iou: PerClassScores
    mean_hd95: float | None  # HD95 is in pixels.
    per_class_hd95: PerClassScores
    per_class_images_without_hd95: dict[str, int]
    parameters: int
    split: str
    images: int
    trained_on_images: int | None  # The number of scored images that were also used for training.
    data_changed: bool
    split_faults: list[str]
    notes: list[str]
    resolution: dict[str, int]  # The image count for each "HxW".
    step: int
    precision: str
    views: dict[str, Any]  # The arguments `tile`, `flip` and `scales`.
    threshold: float | None
    min_area: int
    unassigned_pixels: int  # The labeled pixels to which `threshold` or `min_area` left no class.
    operating_point: NotRequired[OperatingPoint]
    worst: list[ImageSummary]
    disputed: list[ImageSummary]
    dispute_cutoff: float | None  # This is None if the model is too inaccurate to assess the labels.
    pictures: NotRequired[str]  # The output directory, if files were written.
    page: NotRequired[str]  # The path of the HTML page, if files were written.


class ScoreDifference(TypedDict):
    """The score of run ``a`` minus that of run ``b``."""

    difference: float | None
    interval: Interval


class ImageDifference(TypedDict):
    """The mIoU of the runs ``a`` and ``b`` on one image."""

    image: str
    a: float
    b: float
    difference: float


class RunComparison(ScoreDifference):
    a: str
    b: str
    verdict: str
    detection_verdict: str
    per_class: dict[str, ScoreDifference]
    objects: dict[str, dict[str, ScoreDifference]]  # The keys are a class name, and then a score name.
    image_detection: dict[str, dict[str, ScoreDifference]]
    most_different: list[ImageDifference]


class RunScore(ObjectSummary):
    run: str
    miou: float | None


class CompareResult(TypedDict):
    """The result of ``segcore.compare``."""

    runs: list[RunScore]
    split: str
    images: int
    threshold: float | None
    min_area: int
    resampled: ResampledUnits
    comparisons: list[RunComparison]
    split_faults: list[str]
    notes: list[str]
