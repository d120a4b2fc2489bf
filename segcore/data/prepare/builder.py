"""Coordinates the conversion of sources into shards, and publishes their manifest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from segcore.data.io.files import SourceFile, list_source_files, remove_extracted_archives
from segcore.data.manifest import FORMAT, SPLITS, Manifest
from segcore.data.prepare import validation_split
from segcore.data.prepare.alpha import detect_band_count_with_alpha
from segcore.data.prepare.chunked_map import map_in_chunks
from segcore.data.prepare.discovery.source_reader import read_source
from segcore.data.prepare.encoding_resolver import resolve_encoding
from segcore.data.prepare.existing_dataset import ExistingDatasets, StoredImage
from segcore.data.prepare.grouping import assign_groups
from segcore.data.prepare.hashing import hash_values
from segcore.data.prepare.inputs import SampleInput
from segcore.data.prepare.manifest_builder import ManifestBuilder
from segcore.data.prepare.masks.encoding import MaskEncoding
from segcore.data.prepare.options import PrepareOptionError, PrepareOptions
from segcore.data.prepare.receipts import RECEIPT_SUFFIX
from segcore.data.prepare.shard_writer import ShardTask
from segcore.data.prepare.source import SamplePair, Source
from segcore.data.shards import SHARD_SUFFIX
from segcore.data.split_validity import find_split_faults
from segcore.errors import ImageDecodeError, UserError, format_count, format_list
from segcore.render.terminal import show_progress
from segcore.runtime.threads import TaskRunner, map_in_threads
from segcore.storage import TEMPORARY_SUFFIX, StoragePath

# A shard is closed when it reaches either limit.
TARGET_SHARD_BYTES = 32 << 20
SHARD_ROWS = 256
MAX_LISTED_REASONS = 20
READER_VERSION = 2  # Part of the cache key of raw data. Increment it when the same files are read or split differently.


class DatasetBuilder:
    """Prepares one data set. The constructor lists, pairs and hashes the files, and ``write`` converts them.

    Args:
        sources: Directories or archives of raw data, and any prepared data sets to add them to.
        options: The options of ``prepare``.
        run_tasks: Runs picklable functions in parallel, and yields their results in order.

    Attributes:
        content_id: A hash of everything that can change the pixels, labels or splits.
        cache_key: A hash that also covers the file names and notes, which are stored with the data.
    """

    def __init__(
        self, sources: Sequence[StoragePath], options: PrepareOptions, run_tasks: TaskRunner = map_in_threads
    ) -> None:
        self._run_tasks = run_tasks
        self._existing = ExistingDatasets(sources)
        self._options = self._existing.inherit_options(options)
        self._image_keys_by_task: dict[str, list[str]] = {}

        raw_sources = [source for source in sources if source not in self._existing.manifests]
        self._files = list_source_files(raw_sources)
        self._source = self._read_source() if raw_sources else Source("prepared data")
        self._band_count = self._existing.band_count
        if not self._band_count and not options.drop_alpha:
            self._band_count = detect_band_count_with_alpha(self._source)

        checksums = self._compute_checksums()
        self._val_fraction = self._resolve_val_fraction()
        pairs = assign_groups(self._source.pairs, self._options.group_by, checksums, bool(self._val_fraction))
        self._source.pairs = self._assign_splits(pairs)

        pair_hashes = [_hash_pair(pair, checksums) for pair in self._source.pairs]
        image_names = [str(pair.image) for pair in self._source.pairs]
        self.content_id = self._compute_content_id(pair_hashes)
        self.cache_key = hash_values(self.content_id, pair_hashes, image_names, self._source.notes)

    def write(self, directory: StoragePath) -> Manifest:
        """Write the shards to ``directory``, publish the manifest, and then delete any obsolete shards."""
        previous_manifest = Manifest.find(directory)
        manifest = self._convert_dataset(directory)
        for split in manifest.splits:
            if split != "train":
                manifest.split_faults[split] = find_split_faults(directory, manifest, split)

        expected_files = {shard.file for split in manifest.splits.values() for shard in split.shards}
        stored_files = {f"shards/{entry.path}" for entry in (directory / "shards").walk()}
        if expected_files - stored_files:
            raise UserError(
                f"The workers wrote shards that are missing from {directory} on this machine. "
                "With several machines, the destination must be on s3:// or a shared disk."
            )
        if Manifest.find(directory) not in (previous_manifest, manifest):
            raise UserError(f"Another job published a different data set at {directory} while this one was running.")
        manifest.write(directory)
        for file in stored_files - expected_files:
            if file.endswith((SHARD_SUFFIX, RECEIPT_SUFFIX, TEMPORARY_SUFFIX)):
                (directory / file).delete()
        self.remove_temporary_files()
        return manifest

    def matches(self, manifest: Manifest) -> bool:
        """Return whether ``write`` would publish the same data as ``manifest`` describes.

        Files that differ may still decode to the same pixels, so this may have to convert every sample.
        """
        if manifest.plan == self.content_id:
            return True
        if manifest.resize != self._options.resize:
            return False
        image_count = sum(split.images for split in manifest.splits.values())
        if image_count != len(self._source.pairs) and not self._existing.manifests:
            return False
        return self._convert_dataset(None).fingerprint == manifest.fingerprint

    def remove_temporary_files(self) -> None:
        remove_extracted_archives(self._files)

    def _read_source(self) -> Source:
        source = read_source(self._files, self._options)
        if source.pairs:
            return source
        reasons = format_list(source.problems or source.notes, MAX_LISTED_REASONS)
        # The note on images that were skipped by default advises --unlabelled.
        advises_option = not source.problems and source.should_skip_unlabeled and source.unlabeled_images
        error_class = PrepareOptionError if advises_option else UserError
        raise error_class(f"No image could be paired with labels:{reasons}")

    def _compute_checksums(self) -> dict[SourceFile, str]:
        files = list(dict.fromkeys(file for pair in self._source.pairs for file in pair.files))
        chunks = map_in_chunks(_compute_chunk_checksums, files, self._run_tasks, "Reading files")
        return dict(zip(files, chain.from_iterable(chunks), strict=True))

    def _compute_content_id(self, pair_hashes: list[str]) -> str:
        table = self._source.custom_table or self._source.layout_table
        settings = [
            FORMAT,
            READER_VERSION,
            self._options.resize,
            self._band_count,
            self._val_fraction,
            table.rows if table else None,
            self._source.annotation_classes,
            self._source.problems,
            [manifest.fingerprint for manifest in self._existing.manifests.values()],
        ]
        groups = [str(pair.group) for pair in self._source.pairs]
        return hash_values(settings, sorted(zip(pair_hashes, groups, strict=True)))

    def _resolve_val_fraction(self) -> float | None:
        """Return the fraction of the non-test images to hold out, or None if no val split is drawn."""
        splits = [pair.split for pair in self._source.pairs]
        requested_fraction = self._options.val_share
        if "val" in splits:
            if requested_fraction:
                raise PrepareOptionError(
                    f"The source already has a val split. To merge its splits and hold out --val-share "
                    f"{requested_fraction:g}, add --resplit."
                )
            return None
        if self._existing.has_val:
            return requested_fraction or self._existing.val_fraction
        if len(splits) - splits.count("test") < 2:
            return None
        return requested_fraction or validation_split.DEFAULT_VAL_FRACTION

    def _assign_splits(self, pairs: list[SamplePair]) -> list[SamplePair]:
        """Assign the splits that are known before decoding. ``ShardTask`` assigns the rest by their pixels."""
        group_splits = self._existing.group_splits
        if not self._val_fraction:
            pairs = validation_split.split_by_group(pairs, 0, group_splits, require_both_splits=False)
            return [pair if pair.split else replace(pair, split="train") for pair in pairs]
        pairs = [replace(pair, split=None) if pair.split == "train" else pair for pair in pairs]
        return validation_split.split_by_group(
            pairs, self._val_fraction, group_splits, require_both_splits=not self._existing.has_val
        )

    def _convert_dataset(self, directory: StoragePath | None) -> Manifest:
        """Convert all samples, and return their manifest. If ``directory`` is None, nothing is written."""
        encoding = resolve_encoding(self._source, self._existing, self._run_tasks)
        manifest_builder = self._convert_samples(directory, encoding, reassignments={})
        if self._val_fraction:
            reassignments = validation_split.find_split_reassignments(
                manifest_builder.train_and_val_samples,
                self._existing.image_splits,
                self._val_fraction,
                len(encoding.classes),
            )
            if reassignments:
                manifest_builder = self._convert_samples(directory, encoding, reassignments)
        for manifest in self._existing.manifests.values():
            try:
                manifest_builder.input_record = manifest.input_record.merge(manifest_builder.input_record)
            except ImageDecodeError as error:
                raise UserError(f"A new image is unlike the prepared images: {error}.") from error
        val_fraction = self._val_fraction or self._existing.val_fraction
        return manifest_builder.build_manifest(self.content_id, self._source, self._options, val_fraction)

    def _convert_samples(
        self, directory: StoragePath | None, encoding: MaskEncoding, reassignments: Mapping[str, str]
    ) -> ManifestBuilder:
        """Convert the new samples, and then the prepared samples that they do not replace.

        ``reassignments`` overrides the splits of some images, by image key.
        """
        manifest_builder = ManifestBuilder(encoding)
        tasks = self._create_tasks(self._source.pairs, directory, encoding, is_new=True)
        self._execute_tasks([self._apply_reassignments(task, reassignments) for task in tasks], manifest_builder)

        stored_pairs = self._existing.list_pairs()
        if stored_pairs:
            retained_pairs = [
                pair
                for pair in stored_pairs
                if not (isinstance(pair.image, StoredImage) and pair.image.image_key in manifest_builder.image_keys)
            ]
            self._execute_tasks(self._create_tasks(retained_pairs, directory, encoding, is_new=False), manifest_builder)
            note = _format_retention_note(len(retained_pairs), len(stored_pairs) - len(retained_pairs))
            if note not in self._source.notes:  # It is already there if this is the second pass.
                self._source.notes.insert(0, note)
        return manifest_builder

    def _create_tasks(
        self, pairs: Sequence[SamplePair], directory: StoragePath | None, encoding: MaskEncoding, is_new: bool
    ) -> list[ShardTask]:
        """Divide ``pairs`` into tasks. Their names are deterministic, so that a restart finds their receipts."""
        val_fraction = self._val_fraction if is_new and self._val_fraction else 0
        tasks = []
        for split in (None, *SPLITS):
            split_hash = hash_values(self.cache_key, val_fraction, split, is_new)
            split_pairs = [pair for pair in pairs if pair.split == split]
            for index, shard_pairs in enumerate(_partition_into_shards(split_pairs)):
                task = ShardTask(
                    pairs=shard_pairs,
                    encoding=encoding,
                    resize=self._options.resize,
                    val_fraction=val_fraction,
                    output_directory=None if self._source.problems else directory,
                    name=f"{index:05}-{split_hash}",
                    band_count=self._band_count,
                    assigned_splits=self._existing.image_splits,
                )
                tasks.append(task)
        return tasks

    def _apply_reassignments(self, task: ShardTask, reassignments: Mapping[str, str]) -> ShardTask:
        """Rename a task that has reassigned images, so that it runs again. Other tasks only read their receipts."""
        image_keys = self._image_keys_by_task.get(task.name, ())
        task_reassignments = {key: reassignments[key] for key in image_keys if key in reassignments}
        if not task_reassignments:
            return task
        index_prefix = task.name.partition("-")[0]
        name = f"{index_prefix}-{hash_values(task.name, task_reassignments)}"
        return replace(task, name=name, assigned_splits={**task.assigned_splits, **task_reassignments})

    def _execute_tasks(self, tasks: Sequence[ShardTask], manifest_builder: ManifestBuilder) -> None:
        """Add the result of every task to ``manifest_builder``, and then report all problems at once."""
        problems = list(self._source.problems)
        completed_count = 0
        with show_progress("Preparing", sum(len(task.pairs) for task in tasks)) as update_progress:
            for task, result in zip(tasks, self._run_tasks(tasks), strict=True):
                problems += result.problems
                self._image_keys_by_task[task.name] = [row.image_key for part in result.parts for row in part.rows]
                manifest_builder.add_result(result)
                completed_count += len(task.pairs)
                update_progress(completed_count)
        if problems:
            heading = f"Nothing was published, because of problems in {format_count(len(problems), 'file')}:"
            raise self._source.build_problem_error(heading, problems)


def _compute_chunk_checksums(files: Sequence[SourceFile]) -> list[str]:
    return [file.compute_checksum() for file in files]


def _hash_pair(pair: SamplePair, checksums: Mapping[SourceFile, str]) -> str:
    """Hash the content and the split of ``pair``, but not its file names."""
    inputs: tuple[SampleInput, ...] = (pair.image, pair.mask)
    contents = [([checksums[file] for file in item.files], item.content_tag) for item in inputs]
    return hash_values(contents, pair.split)


def _partition_into_shards(pairs: Sequence[SamplePair]) -> Iterator[Sequence[SamplePair]]:
    start = 0
    size_bytes = 0.0
    for stop, pair in enumerate(pairs, 1):
        size_bytes += pair.image.size_bytes + pair.mask.size_bytes
        if size_bytes >= TARGET_SHARD_BYTES or stop - start >= SHARD_ROWS or stop == len(pairs):
            yield pairs[start:stop]
            start = stop
            size_bytes = 0


def _format_retention_note(retained_count: int, replaced_count: int) -> str:
    note = f"{retained_count:,} prepared images keep their labels and their splits."
    if replaced_count:
        note += f" Another {replaced_count:,} are also in the new source: they keep their splits, with the new labels."
    return note
