"""``segcore.prepare``: converts raw images and labels into shards."""

import logging
import os

from segcore.config.parsing import build_config
from segcore.data.manifest import MANIFEST_FILENAME, Manifest
from segcore.data.prepare.builder import DatasetBuilder
from segcore.data.prepare.builtin_datasets import BUILTIN_DATASETS, resolve_sources
from segcore.data.prepare.dataset_summary import log_dataset_summary
from segcore.data.prepare.options import PrepareOptions
from segcore.errors import UserError
from segcore.runtime.threads import TaskRunner, map_in_threads
from segcore.storage import StoragePathLike, parse_storage_path

logger = logging.getLogger(__name__)


def prepare(
    source: StoragePathLike | list[StoragePathLike] | tuple[StoragePathLike, ...],
    dest: StoragePathLike,
    *,
    classes: str | os.PathLike[str] | None = None,
    resize: str | tuple[int, int] | None = None,
    images: str | None = None,
    masks: str | None = None,
    unlabelled: str | None = None,
    val_share: float | None = None,
    group_by: str | None = None,
    resplit: bool = False,
    overwrite: bool = False,
    run_tasks: TaskRunner = map_in_threads,
) -> Manifest:
    """Convert raw images and labels into shards for training. After an interruption, the same call resumes.

    Args:
        source: A directory, an ``s3://`` prefix or an archive; a list of those; or ``"camvid"`` or ``"demo"``. If a
            list includes prepared data, the other sources are added to it.
        dest: The directory or ``s3://`` prefix to write the shards and the manifest to.
        classes: The path of a class table, or the name of a built-in one. By default, the source's table is used.
        resize: The size to resize the training images to, as ``"HxW"`` or ``(height, width)``.
        images: A glob that selects the image files, if the layout is ambiguous.
        masks: A glob that selects the mask or annotation files, if the layout is ambiguous.
        unlabelled: ``"skip"`` to exclude images without labels, or ``"background"`` to label them as all background.
        val_share: The fraction of the images to hold out if the source has no val split. The default is 0.2.
        group_by: Keeps related images in one split: ``"folder"``, ``"file"``, or a regular expression whose match in
            an image's path names its group.
        resplit: Whether to merge the source's splits and draw a new val split.
        overwrite: Whether to replace a different data set at ``dest``.
        run_tasks: Runs functions and yields their results in order. By default, it uses threads on this machine.

    Returns:
        The manifest of the data set. If ``dest`` already holds the same data, nothing is written.

    Raises:
        UserError: If a file is invalid, the source is ambiguous, or ``dest`` holds a different data set.

    Example:
        >>> manifest = segcore.prepare("photos/", "shards/", val_share=0.25)
        >>> manifest.names
        ['background', 'foreground']
        >>> manifest.splits["train"].images
        75
    """
    output_directory = parse_storage_path(dest)
    sources = list(source) if isinstance(source, list | tuple) else [source]
    options = PrepareOptions(
        classes=os.fspath(classes) if classes else None,
        resize=build_config({"resize": resize}).resize,
        images=images,
        masks=masks,
        unlabelled=unlabelled,
        val_share=val_share,
        group_by=group_by,
        resplit=resplit,
    )
    existing_manifest = Manifest.find(output_directory)
    if not existing_manifest and (output_directory / MANIFEST_FILENAME).is_file():
        raise UserError(
            f"{output_directory} has a {MANIFEST_FILENAME} that segcore did not write. Choose another destination."
        )
    if sources[0] in BUILTIN_DATASETS:  # Its raw files are created on this machine, where other nodes cannot read them.
        run_tasks = map_in_threads

    with resolve_sources(sources) as source_paths:
        builder = DatasetBuilder(source_paths, options, run_tasks)
        if not existing_manifest or overwrite:
            manifest = builder.write(output_directory)
            log_dataset_summary(manifest)
            return manifest
        is_same_data = builder.matches(existing_manifest)
        builder.remove_temporary_files()
    if not is_same_data:
        raise UserError(
            f"{output_directory} holds a different data set: the source's content or the options differ. "
            "Choose another destination, or pass --overwrite."
        )
    logger.info(f"{output_directory} already holds this data.")
    return existing_manifest
