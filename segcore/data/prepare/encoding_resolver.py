"""Determines the classes of a data set from its layout, its class table, its masks and any prepared data."""

from collections.abc import Sequence
from functools import partial

from segcore.data.prepare.chunked_map import map_in_chunks
from segcore.data.prepare.existing_dataset import ExistingDatasets
from segcore.data.prepare.formats import directories
from segcore.data.prepare.inputs import MaskFile
from segcore.data.prepare.masks.class_merging import build_name_encoding, merge_existing_classes
from segcore.data.prepare.masks.class_table_parser import ClassTable
from segcore.data.prepare.masks.decoding import MaskMode
from segcore.data.prepare.masks.encoding import MaskEncoding, build_value_encoding
from segcore.data.prepare.masks.encoding_selection import choose_encoding
from segcore.data.prepare.masks.heuristics import detect_mask_mode
from segcore.data.prepare.masks.value_statistics import MaskStatistics, compute_mask_statistics
from segcore.data.prepare.source import Source
from segcore.errors import UserError
from segcore.labels import ClassRow
from segcore.runtime.threads import TaskRunner


def resolve_encoding(source: Source, existing: ExistingDatasets, run_tasks: TaskRunner) -> MaskEncoding:
    """Return the encoding of the labels in ``source``, in which the classes of ``existing`` keep their indices."""
    masks = [pair.mask for pair in source.pairs if isinstance(pair.mask, MaskFile)]
    if not source.pairs:
        encoding = MaskEncoding()
    elif not masks:
        rows = [ClassRow(class_info.name, class_info.colour) for class_info in existing.classes]
        existing_names = {row.name for row in rows}
        rows += [row for row in source.annotation_classes if row.name not in existing_names]
        encoding = build_name_encoding(rows, source.custom_table, add_background=not existing.classes)
    elif source.layout_table and not source.custom_table:
        encoding = build_value_encoding(source.layout_table)
    else:
        encoding = _infer_mask_encoding(source, masks, source.custom_table or existing.table, run_tasks)
    return merge_existing_classes(existing.classes, encoding) if existing.classes else encoding


def _infer_mask_encoding(
    source: Source, masks: Sequence[MaskFile], table: ClassTable | None, run_tasks: TaskRunner
) -> MaskEncoding:
    statistics = _collect_statistics(masks, "raw", run_tasks)
    mode = detect_mask_mode(statistics, masks, table)
    try:
        if mode != "raw":
            statistics = _collect_statistics(masks, mode, run_tasks)
        return choose_encoding(table, statistics, masks, mode)
    except UserError as error:
        # If the images and the masks were swapped, that is the more useful error.
        directories.check_roles_not_swapped([pair for pair in source.pairs if isinstance(pair.mask, MaskFile)])
        if not source.problems:
            raise
        raise source.build_problem_error(f"{error}\n\nThese files have problems too:", source.problems) from None


def _collect_statistics(masks: Sequence[MaskFile], mode: MaskMode, run_tasks: TaskRunner) -> MaskStatistics:
    statistics = MaskStatistics()
    for chunk_statistics in map_in_chunks(partial(compute_mask_statistics, mode), masks, run_tasks, "Reading masks"):
        statistics.merge(chunk_statistics)
    return statistics
