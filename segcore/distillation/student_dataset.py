"""Builds the student's dataset: a copy of the labeled dataset, with the teacher's pseudo-labels.

It is a prepared dataset in ``<storage>/.data/``, so the student needs neither the node cache nor the original images.
Its name identifies everything that determines the labels, so other students of the same teacher reuse it.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypedDict

import numpy as np

from segcore.config.schema import Config
from segcore.data.io.files import SourceFile
from segcore.data.manifest import PSEUDO_LABEL_FORMAT, Manifest, PseudoLabels, Shard, Split
from segcore.data.prepare.hashing import hash_values
from segcore.data.resolve import PreparedDataset
from segcore.distillation import labeling_plan
from segcore.distillation.comparison import score_model
from segcore.distillation.image_filter import ImageFilter
from segcore.distillation.labeler import ChunkLabeler, ChunkReceipt, get_receipt_name
from segcore.distillation.labeling_plan import OPTIONS_BY_VIEW_COUNT, LabelingOptions, LabelingPlan
from segcore.distillation.model_runner import ModelRunner
from segcore.distillation.sources import Chunk, create_chunks
from segcore.errors import UserError, format_count, format_list
from segcore.evaluation.sample_selection import read_model_train_ids
from segcore.inference.trained_model import TrainedModel
from segcore.render import terminal
from segcore.runs.checkpoint_format import hash_tensors
from segcore.runs.lease import acquire_lease
from segcore.runtime.threads import map_in_threads
from segcore.storage import StoragePath

logger = logging.getLogger(__name__)

SUMMARY_FILENAME = "summary.json"
MAX_LISTED_PROBLEMS = 20


class LabelingSummary(TypedDict):
    """The number of images that were pseudo-labeled, and of those that were left out for each reason."""

    images: int
    views: int
    ignored_fraction: float  # This is the fraction of their pixels that have low confidence or no data.
    held_out: int  # These are val or test images, or copies of them.
    already_labeled: int  # These are training images, whose true labels are used.
    no_data: int  # These have only no-data pixels.
    over_budget: int  # `minutes` was too short for these.
    failed: list[str]  # This has one message for each unreadable or incompatible file.


def compute_source_key(teacher: TrainedModel, files: Sequence[SourceFile], options: LabelingOptions) -> str:
    """Return a hash of the teacher's weights, the listing of the unlabeled files, and ``options``."""
    weights_hash = hash_tensors(teacher.segmenter.network.state_dict())
    entries = [tuple(file.entry) for file in files]
    return hash_values(weights_hash, entries, options.views, float(options.min_confidence), options.frame_step)


def matches_source_key(directory: StoragePath, source_key: str) -> bool:
    return directory.name.startswith(f"distill-{source_key}-")


def get_directory_prefix(source_key: str, labeled_manifest: Manifest, config: Config) -> str:
    """Return the start of the dataset's name, which also identifies the labeled data and the subset of ``config``."""
    subset = config.folds, config.fold, config.stratify_folds, config.train_images
    return f"distill-{source_key}-{hash_values(labeled_manifest.fingerprint, subset)[:8]}"


def read_summary(directory: StoragePath) -> LabelingSummary:
    return (directory / SUMMARY_FILENAME).read_json()


def log_summary(summary: LabelingSummary) -> None:
    logger.info(
        f"The teacher has labeled {format_count(summary['images'], 'image')} from "
        f"{format_count(summary['views'], 'view')} each. {summary['ignored_fraction']:.1%} of their pixels are ignored."
    )
    for message in _describe_exclusions(summary):
        logger.warning(message)


@dataclass(frozen=True)
class StudentDatasetBuilder:
    """Labels ``files`` with ``teacher``, and resumes an interrupted attempt.

    Attributes:
        teacher: The teacher, on the CPU.
        labeled_dataset: The dataset with true labels, without a fold or ``train_images`` applied.
        files: The unlabeled image and video files.
        options: The user's labeling options.
        source_key: The result of ``compute_source_key``.
        runner: The runner for the student's config, which also has its time budget and its fold.
        storage: The directory that contains the student's run.
    """

    teacher: TrainedModel
    labeled_dataset: PreparedDataset
    files: Sequence[SourceFile]
    options: LabelingOptions
    source_key: str
    runner: ModelRunner
    storage: StoragePath

    def build(self) -> StoragePath:
        """Return the directory of the complete dataset.

        Raises:
            UserError: If no image can be pseudo-labeled, or another job is writing the same dataset.
        """
        directory = self._choose_directory()
        if Manifest.find(directory):
            logger.info(f"Reusing the pseudo-labels in {directory}.")
            return directory
        with acquire_lease(directory):
            self._copy_labeled_shards(directory)
            dataset = PreparedDataset(directory, self.labeled_dataset.manifest).select_subset(self.runner.config)
            plan = LabelingPlan.find(directory) or self._create_plan(dataset)
            plan.write(directory)
            self._label_remaining_chunks(dataset, plan)
            self._write_manifest(directory, plan)
        return directory

    @cached_property
    def _chunks_and_problems(self) -> tuple[list[Chunk], list[str]]:
        return create_chunks(self.files, self.options.frame_step)

    def _choose_directory(self) -> StoragePath:
        """Prefer an existing dataset that covers all images. One that omits images is specific to its ``minutes``."""
        config = self.runner.config
        prefix = get_directory_prefix(self.source_key, self.labeled_dataset.manifest, config)
        parent = self.storage / ".data"
        for name in sorted(parent.list_directories()):
            plan = LabelingPlan.find(parent / name) if name.startswith(prefix) else None
            if plan and not plan.omitted_image_count:
                return parent / name
        return parent / (f"{prefix}-{config.minutes:g}min" if config.minutes else prefix)

    def _copy_labeled_shards(self, directory: StoragePath) -> None:
        def copy_shard(shard: Shard) -> None:
            if not (directory / shard.file).is_file():
                (directory / shard.file).write(shard.fetch(self.labeled_dataset.path))

        shards = [shard for split in self.labeled_dataset.manifest.splits.values() for shard in split.shards]
        list(map_in_threads(partial(copy_shard, shard) for shard in shards))

    def _create_plan(self, dataset: PreparedDataset) -> LabelingPlan:
        """Score the teacher, which also measures its speed, and choose the views and the chunks."""
        config = self.runner.config
        chunks, problems = self._chunks_and_problems
        pixel_count = labeling_plan.estimate_pixel_count(chunks, self.teacher.spec.scaler.band_count)
        teacher_scores = score_model(self.teacher, dataset, self.runner, "Scoring the teacher")
        pixel_budget = labeling_plan.compute_pixel_budget(teacher_scores, config.minutes, config.worker_range[0])
        view_counts = self.options.get_view_counts(self.teacher.spec.allows_flip)
        view_count = labeling_plan.choose_view_count(view_counts, pixel_count, pixel_budget)
        chunk_indices = list(range(len(chunks)))
        if config.minutes:
            chunk_indices = labeling_plan.choose_chunk_indices(len(chunks), view_count * pixel_count, pixel_budget)
        return LabelingPlan(
            view_count=view_count,
            chunk_indices=chunk_indices,
            omitted_image_count=sum(map(len, chunks)) - sum(len(chunks[index]) for index in chunk_indices),
            problems=problems,
            teacher_scores=teacher_scores,
        )

    def _label_remaining_chunks(self, dataset: PreparedDataset, plan: LabelingPlan) -> None:
        chunks, problems = self._chunks_and_problems
        if len(problems) != len(plan.problems):  # The stored indices would refer to other chunks.
            raise UserError(
                f"{format_count(len(problems), 'file')} cannot be opened, and {len(plan.problems):,} could not when "
                f"the labeling started. Restore access to them, or delete {dataset.path} to start again."
                f"{format_list(problems, MAX_LISTED_PROBLEMS)}"
            )
        receipt_names = {entry.path for entry in (dataset.path / "receipts").walk()}
        remaining = [
            (index, chunks[index]) for index in plan.chunk_indices if get_receipt_name(index) not in receipt_names
        ]
        image_count = sum(len(chunks[index]) for index in plan.chunk_indices)
        completed_count = image_count - sum(len(chunk) for _, chunk in remaining)
        message = f"Labeling {format_count(image_count, 'image')} from {format_count(plan.view_count, 'view')} each"
        logger.info(f"{message}, of which {completed_count:,} are done." if completed_count else f"{message}.")

        labeler = ChunkLabeler(
            directory=dataset.path,
            image_filter=ImageFilter(dataset),
            inference_options=OPTIONS_BY_VIEW_COUNT[plan.view_count],
            min_confidence=self.options.min_confidence,
            resize=dataset.manifest.resize,
        )
        with terminal.show_progress("Labeling", image_count) as update_progress:
            for chunk_size in self.runner.map(self.teacher.segmenter, labeler, remaining):
                completed_count += chunk_size
                update_progress(completed_count)

    def _write_manifest(self, directory: StoragePath, plan: LabelingPlan) -> None:
        receipt_paths = [directory / "receipts" / get_receipt_name(index) for index in plan.chunk_indices]
        contents = map_in_threads(path.read for path in receipt_paths)
        receipts = [ChunkReceipt.model_validate_json(content) for content in contents]
        manifest = self.labeled_dataset.manifest
        split = _concatenate_splits([receipt.split for receipt in receipts if receipt.split], len(manifest.classes))
        summary = _summarize_receipts(receipts, split, plan)
        if not split.images:
            for path in receipt_paths:  # A file may only be unreachable, so the next attempt reads it again.
                path.delete()
            raise UserError("\n".join(["No image can be pseudo-labeled.", *_describe_exclusions(summary)]))

        (directory / SUMMARY_FILENAME).write_json(summary)
        pseudo_labels = PseudoLabels(
            split=split,
            teacher=str(self.teacher.source_path),
            teacher_image_ids=read_model_train_ids(self.teacher).astype("<i8").tobytes(),
        )
        pseudo_keys = [key for shard in split.shards for key in shard.sample_keys]
        fields = {
            "format": PSEUDO_LABEL_FORMAT,
            "fingerprint": hash_values(manifest.fingerprint, sorted(pseudo_keys)),
            "plan": directory.name,
            "pseudo_labels": pseudo_labels,
        }
        manifest.model_copy(update=fields).write(directory)


def _concatenate_splits(splits: Sequence[Split], class_count: int) -> Split:
    zeros = np.zeros(class_count, np.int64)
    return Split(
        shards=[shard for split in splits for shard in split.shards],
        pixels=sum((np.array(split.pixels) for split in splits), zeros).tolist(),
        pixels_where_present=sum((np.array(split.pixels_where_present) for split in splits), zeros).tolist(),
        ignored=sum(split.ignored for split in splits),
        sizes=sum((Counter(split.sizes) for split in splits), Counter()),
    )


def _summarize_receipts(receipts: Sequence[ChunkReceipt], split: Split, plan: LabelingPlan) -> LabelingSummary:
    excluded_counts = sum((Counter(receipt.excluded_counts) for receipt in receipts), Counter())
    return LabelingSummary(
        images=split.images,
        views=plan.view_count,
        ignored_fraction=split.ignored / max(split.ignored + sum(split.pixels), 1),
        held_out=excluded_counts["held_out"],
        already_labeled=excluded_counts["already_labeled"],
        no_data=excluded_counts["no_data"],
        over_budget=plan.omitted_image_count,
        failed=plan.problems + [problem for receipt in receipts for problem in receipt.problems],
    )


def _describe_exclusions(summary: LabelingSummary) -> list[str]:
    counts_by_reason = {
        "in the val or test split, or a copy of such an image": summary["held_out"],
        "already in the train split, with true labels": summary["already_labeled"],
        "only no-data pixels": summary["no_data"],
        "minutes is too short to label them all": summary["over_budget"],
    }
    messages = [
        f"Left out {format_count(count, 'image')}: {reason}." for reason, count in counts_by_reason.items() if count
    ]
    if failed := summary["failed"]:
        messages.append(f"Skipped {format_count(len(failed), 'file')}:{format_list(failed, MAX_LISTED_PROBLEMS)}")
    return messages
