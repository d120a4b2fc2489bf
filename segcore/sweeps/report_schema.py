"""The schema of ``report.json``, from which the other formats of the report are rendered. Scores are fractions."""

from typing import Any, NotRequired, TypedDict

REPORT_FORMAT_VERSION = 1


class SummaryStatistics(TypedDict):
    """Statistics of one metric over a group's ``n`` seeds or folds. A value is None if ``n`` is too small for it."""

    n: int
    mean: float | None
    std: float | None
    min: float | None
    max: float | None
    ci: list[float] | None  # Student's 95% confidence interval of the mean.
    shapiro_p: float | None  # The p-value of the Shapiro-Wilk test for normality.


class HypothesisTestResult(TypedDict):
    """A two-sided test of the difference between two groups' scores, the first minus the second."""

    test: str
    p: float
    mann_whitney_u: float | None  # This and `mann_whitney_p` are None under cross-validation.
    mann_whitney_p: float | None
    difference: float
    ci: list[float] | None  # Welch's 95% confidence interval, or the corrected one under cross-validation.
    cliffs_delta: float


class Comparison(HypothesisTestResult):
    """A test between the groups named ``a`` and ``b``, adjusted for multiple comparisons."""

    a: str
    b: str
    metric: str
    differs_in: list[str]  # The settings in which the groups differ.
    n: list[int]  # The number of observations in `a` and in `b`.
    holm_p: float
    holm_p_with_diverged: float  # The adjusted p-value if diverged trials count as the lowest scores.
    significant: bool
    winner: str | None
    smallest_possible_p: float  # The lower bound of the unadjusted p-value for these sample sizes.
    too_few_seeds: bool
    seeds_needed: int  # The minimum number of seeds per group that allows a significant result.


class GroupSummary(TypedDict):
    """The results of one group. The lists from ``seeds`` to ``train_pixel_accuracy`` describe its finished trials."""

    name: str
    rank: int | None  # The best mean validation mIoU has rank 1. Equal means have the same rank.
    config: dict[str, Any]
    seeds: list[int]
    folds: list[int | None]
    runs: list[str]
    miou: list[float]
    pixel_accuracy: list[float]
    boundary_iou: list[float]
    object_f1: list[float]
    detection_rate: list[float]
    false_alarm_rate: list[float]
    train_miou: list[float]
    train_pixel_accuracy: list[float]
    statistics: dict[str, SummaryStatistics]  # The keys are metric names.
    per_class_iou: dict[str, float | None]
    parameters: int | None
    trained_on_images: int | None  # The number of validation images that were also used for training.
    train_seconds: float | None
    images_per_second: float | None
    peak_memory_gb: float | None
    # These lists have the seeds of the trials with each of the other statuses.
    diverged: list[int]
    stopped: list[int]
    failed: list[int]
    unfinished: list[int]


class SweepReport(TypedDict):
    """The content of ``report.json``, and the result of ``segcore.sweep`` and ``segcore.report``."""

    format: int
    sweep: str  # The sweep's directory.
    html: str  # The path of report.html.
    verdict: str
    caveats: list[str]
    search: bool
    leader: str | None
    runner_up: str | None
    beats_runner_up: bool
    groups: list[GroupSummary]
    comparisons: list[Comparison]  # These compare the validation mIoU.
    other_comparisons: list[Comparison]
    mlflow_run_id: NotRequired[str | None]  # Only `segcore.sweep` returns this key.
