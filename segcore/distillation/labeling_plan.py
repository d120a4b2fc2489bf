"""Chooses how many views of each image the teacher averages, and how many chunks it has time to label."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from segcore.data.subsampling import sample_evenly
from segcore.distillation.comparison import ValidationScores
from segcore.distillation.sources import Chunk
from segcore.errors import UserError
from segcore.inference.segmenter import InferenceOptions
from segcore.storage import StoragePath, check_format_version

FORMAT = 1
PLAN_FILENAME = "labeling.json"
MULTIPLE_SCALES = (0.75, 1.0, 1.25)
OPTIONS_BY_VIEW_COUNT = {
    1: InferenceOptions(),
    2: InferenceOptions(flip=True),
    3: InferenceOptions(scales=MULTIPLE_SCALES),
    6: InferenceOptions(flip=True, scales=MULTIPLE_SCALES),
}
LABELING_TIME_FRACTION = 0.35  # Labeling may take this fraction of `minutes`.
# Without `minutes`, the views are limited to this many pixels in total, so that the plan is independent of the load.
DEFAULT_CPU_BUDGET_PIXELS = 135e6
DEFAULT_GPU_BUDGET_PIXELS = 20e9
SIZE_SAMPLE_COUNT = 5


@dataclass(frozen=True)
class LabelingOptions:
    """The arguments of ``segcore.distill`` that determine the pseudo-labels."""

    views: int | None
    min_confidence: float
    frame_step: int | None

    def __post_init__(self) -> None:
        if self.views is not None and self.views not in OPTIONS_BY_VIEW_COUNT:
            raise UserError(f"views={self.views} is invalid: it must be 1, 2, 3 or 6.")
        if not 0 <= self.min_confidence <= 1:
            raise UserError(f"min_confidence={self.min_confidence:g} is out of range: it must be between 0 and 1.")
        if self.frame_step is not None and self.frame_step < 1:
            raise UserError(f"frame_step={self.frame_step} is out of range: it must be at least 1.")

    def get_view_counts(self, allows_flip: bool) -> list[int]:
        """Return the view counts that the plan may choose from, in ascending order."""
        view_counts = [count for count, options in OPTIONS_BY_VIEW_COUNT.items() if allows_flip or not options.flip]
        if self.views is None:
            return view_counts
        if self.views not in view_counts:
            raise UserError(
                f"views={self.views} includes flipped images, but the teacher was trained with augment.flip=false. "
                "Pass views=1 or views=3."
            )
        return [self.views]


class LabelingPlan(BaseModel):
    """The content of ``labeling.json``. It is stored before the first chunk, so a resumed command keeps its choices.

    Attributes:
        view_count: A key of ``OPTIONS_BY_VIEW_COUNT``.
        chunk_indices: The indices of the chunks to label.
        omitted_image_count: The number of images in the other chunks.
        problems: One message for each file that belongs to no chunk because it is unreadable.
        teacher_scores: The teacher's scores on the validation split.
    """

    format: int = FORMAT
    view_count: int
    chunk_indices: list[int]
    omitted_image_count: int
    problems: list[str] = []
    teacher_scores: ValidationScores

    @staticmethod
    def find(directory: StoragePath) -> "LabelingPlan | None":
        path = directory / PLAN_FILENAME
        if not path.is_file():
            return None
        document = path.read_json()
        check_format_version(path, document.get("format"), FORMAT)
        return LabelingPlan.model_validate(document)

    def write(self, directory: StoragePath) -> None:
        (directory / PLAN_FILENAME).write(self.model_dump_json().encode())


def compute_pixel_budget(teacher_scores: ValidationScores, minutes: float | None, worker_count: int) -> float:
    """Return the number of pixels, summed over all views, that the teacher has time to label."""
    if minutes:
        return LABELING_TIME_FRACTION * 60 * minutes * worker_count * teacher_scores.pixels_per_second
    return DEFAULT_GPU_BUDGET_PIXELS if teacher_scores.has_gpu else DEFAULT_CPU_BUDGET_PIXELS


def estimate_pixel_count(chunks: Sequence[Chunk], band_count: int) -> float:
    """Estimate the total pixel count of ``chunks`` from the sizes of a few images."""
    areas = []
    for chunk in sample_evenly(chunks, SIZE_SAMPLE_COUNT):
        if item := next(chunk.load(band_count, problems=[]), None):
            height, width, _ = item.image.pixels.shape
            areas.append(height * width)
    return sum(map(len, chunks)) * sum(areas) / max(len(areas), 1)


def choose_view_count(view_counts: Sequence[int], pixel_count: float, pixel_budget: float) -> int:
    """Return the largest of ``view_counts`` that fits in the budget, or the smallest if none does."""
    return max((count for count in view_counts if count * pixel_count <= pixel_budget), default=min(view_counts))


def choose_chunk_indices(chunk_count: int, pixel_count: float, pixel_budget: float) -> list[int]:
    """Return the indices of as many evenly spaced chunks as fit in the budget, and of at least one."""
    if pixel_count <= pixel_budget:
        return list(range(chunk_count))
    return sample_evenly(range(chunk_count), max(int(chunk_count * pixel_budget / pixel_count), 1))
