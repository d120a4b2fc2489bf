"""Accumulates the results of shard tasks into a manifest."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from segcore.data.input_record import UNKNOWN_INPUT
from segcore.data.manifest import ORDER_VERSION, SPLITS, Manifest, Split
from segcore.data.prepare.band_statistics import StatisticsAccumulator
from segcore.data.prepare.dataset_summary import format_held_out_note
from segcore.data.prepare.inputs import format_size
from segcore.data.prepare.masks.encoding import MaskEncoding
from segcore.data.prepare.options import PrepareOptionError, PrepareOptions
from segcore.data.prepare.receipts import SampleMetadata, ShardTaskResult
from segcore.data.prepare.source import Source
from segcore.data.prepare.validation_split import DEFAULT_VAL_FRACTION, SampleSummary
from segcore.errors import ImageDecodeError, UserError, format_count, format_list
from segcore.labels import IGNORE_INDEX

MAX_LISTED_DUPLICATES = 5
MAX_LISTED_COPIES = 4  # Per duplicate image.
MAX_LISTED_CLASSES = 20
MAX_LISTED_BANDS = 8
_DTYPE_DESCRIPTIONS = {"uint8": "8-bit", "uint16": "16-bit", "float32": "floating-point or signed"}


class ManifestBuilder:
    """Takes task results one at a time, so that they need not all be held in memory."""

    def __init__(self, encoding: MaskEncoding) -> None:
        self.encoding = encoding
        self.input_record = UNKNOWN_INPUT
        self.image_keys: set[str] = set()
        self.train_and_val_samples: list[SampleSummary] = []
        self._splits: dict[str, Split] = {}
        # By split, one string per sample, from which the fingerprint is computed.
        self._sample_signatures: dict[str, list[str]] = defaultdict(list)
        # By image digest, the (split, name) of each sample with those pixels.
        self._occurrences: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._statistics = StatisticsAccumulator()
        self._occluded_pixel_counts: Counter[int] = Counter()
        self._reoriented_count = 0
        self._empty_tile_count = 0
        self._nodata_pixel_count = 0

    def add_result(self, result: ShardTaskResult) -> None:
        self._empty_tile_count += result.empty_tile_count
        for part in result.parts:
            if part.split not in self._splits:
                zeros = [0] * len(self.encoding.classes)
                self._splits[part.split] = Split(
                    shards=[], pixels=zeros, pixels_where_present=zeros.copy(), ignored=0, sizes={}
                )
            if part.shard:
                self._splits[part.split].shards.append(part.shard)
            for sample in part.rows:
                _add_pixel_counts(self._splits[part.split], sample)
                self._add_sample(part.split, sample)

    def _add_sample(self, split_name: str, sample: SampleMetadata) -> None:
        signature = repr((split_name, sample.size, sample.image_digest, sample.label_digest))
        self._sample_signatures[split_name].append(signature)
        self._occurrences[sample.image_digest].append((split_name, sample.name))
        self.image_keys.add(sample.image_key)
        if split_name != "test":
            summary = SampleSummary(split_name, sample.image_digest, sample.group, sample.statistics)
            self.train_and_val_samples.append(summary)
        try:
            self.input_record = self.input_record.merge(sample.input_record)
        except ImageDecodeError as error:
            raise UserError(f"{sample.name} is unlike the other images: {error}.") from error
        self._statistics.add(sample.image_statistics, sample.name, is_train=split_name == "train")
        self._occluded_pixel_counts.update(sample.occluded_pixel_counts)
        self._reoriented_count += sample.is_reoriented
        if sample.is_new:  # In shards, a no-data pixel is indistinguishable from any other ignored black pixel.
            height, width = sample.size
            self._nodata_pixel_count += height * width - sample.image_statistics.pixel_count

    def build_manifest(
        self, content_id: str, source: Source, options: PrepareOptions, val_fraction: float | None
    ) -> Manifest:
        """Return the manifest of all results so far. ``val_fraction`` is None unless the val split was drawn.

        Raises:
            UserError: If a split has no labeled pixel, or the train split has only one class.
        """
        splits = {name: self._splits[name] for name in SPLITS if name in self._splits}
        self._check_splits(splits, is_val_drawn=bool(val_fraction))
        duplicates = self._find_duplicates()
        notes = [*self.encoding.notes, *source.notes]
        if val_fraction and (held_out_note := format_held_out_note(splits)):
            notes.append(held_out_note)
        notes += self._iter_notes(options.resize, duplicates)
        mean, std = self._statistics.compute_mean_and_std()
        return Manifest(
            fingerprint=self._compute_fingerprint(),
            plan=content_id,
            layout=source.layout,
            classes=list(self.encoding.classes),
            mean=mean,
            std=std,
            white_level=self._statistics.white_level,
            bands=self._statistics.compute_band_ranges(),
            resize=options.resize,
            splits=splits,
            duplicates=duplicates,
            notes=notes,
            order_version=ORDER_VERSION,
            held_out=bool(val_fraction),
            val_share=val_fraction or DEFAULT_VAL_FRACTION,
            group_by=options.group_by,
            table=list(self.encoding.rows),
            input_record=self.input_record,
        )

    def _check_splits(self, splits: dict[str, Split], is_val_drawn: bool) -> None:
        unlabeled_splits = [name for name, split in splits.items() if not any(split.pixels)] if splits else ["train"]
        if unlabeled_splits:
            encoding_note = self.encoding.notes[0] if self.encoding.notes else ""
            raise UserError(f"Every pixel of the {unlabeled_splits[0]} split is ignored. {encoding_note}")
        if is_val_drawn or "train" not in splits:
            return
        if np.count_nonzero(splits["train"].pixels) < 2 <= np.count_nonzero(self._count_class_pixels()):
            raise PrepareOptionError(
                "The train split has only one class, so there is nothing to learn from it. To merge the source's "
                "splits and draw new ones, pass --resplit."
            )

    def _count_class_pixels(self) -> list[int]:
        """Return the pixel count of each class over all splits."""
        return np.sum([split.pixels for split in self._splits.values()], axis=0).tolist()

    def _find_duplicates(self) -> list[list[str]]:
        """Return a list of ``"split: name"`` strings for each image that occurs in several splits."""
        return [
            [f"{split}: {name}" for split, name in occurrences]
            for occurrences in self._occurrences.values()
            if len({split for split, _ in occurrences}) > 1
        ]

    def _compute_fingerprint(self) -> str:
        """Hash the classes, pixels, labels and splits. File names and the order of samples have no effect."""
        digest = hashlib.sha256(repr([class_info.name for class_info in self.encoding.classes]).encode())
        digest.update(b"by content")  # This salt distinguishes older data sets, which are ordered by path.
        if self._statistics.compute_band_ranges():
            digest.update(b"by band")  # This salt distinguishes data sets that are scaled by a single white level.
        for split in SPLITS:
            digest.update("".join(sorted(self._sample_signatures[split])).encode())
        return digest.hexdigest()[:16]

    def _iter_notes(self, resize: tuple[int, int] | None, duplicates: list[list[str]]) -> Iterator[str]:
        if self._occluded_pixel_counts:
            yield self._format_occlusion_note()
        yield from self._iter_scaling_notes()
        if self._nodata_pixel_count:
            yield f"{self._nodata_pixel_count:,} pixels have no data. Statistics, losses and scores exclude them."
        if self._empty_tile_count:
            yield f"Left out {format_count(self._empty_tile_count, 'tile')} with no data or no labels."
        if self._reoriented_count:
            images = format_count(self._reoriented_count, "image")
            yield f"Applied the EXIF orientation of {images}. A mask must match its image in that orientation."
        if resize:
            yield f"Training images are resized to {format_size(resize)}. Val and test images keep their full size."
        if duplicates:
            lines = [" = ".join(names[:MAX_LISTED_COPIES]) for names in duplicates]
            examples = format_list(lines, MAX_LISTED_DUPLICATES)
            yield f"{len(duplicates):,} images are duplicates across splits, which inflates the scores:{examples}"

    def _format_occlusion_note(self) -> str:
        visible_counts = self._count_class_pixels()
        fractions = {
            self.encoding.classes[label].name: count / (count + visible_counts[label])
            for label, count in self._occluded_pixel_counts.items()
        }
        names = sorted(fractions, key=lambda name: fractions[name], reverse=True)[:MAX_LISTED_CLASSES]
        listing = ", ".join(f"{name} {fractions[name]:.1%}" for name in names)
        return f"Where shapes overlap, these fractions of a class are covered by other classes: {listing}."

    def _iter_scaling_notes(self) -> Iterator[str]:
        band_count, dtype = self._statistics.pixel_format
        white_level = self._statistics.white_level
        max_value = self._statistics.max_value
        band_ranges = self._statistics.compute_band_ranges()
        if not band_ranges:
            if white_level:
                yield f"16-bit images reach {max_value:g}, so they are scaled with {white_level} as white."
            return
        ranges = [f"{low:g} to {high:g}" for low, high in zip(band_ranges.low, band_ranges.high, strict=True)]
        listing = ", ".join(ranges[:MAX_LISTED_BANDS]) if len(set(ranges)) > 1 else ranges[0]
        if len(ranges) > MAX_LISTED_BANDS:
            listing += " ..."
        yield (
            f"The images have {band_count} bands of {_DTYPE_DESCRIPTIONS[dtype]} values, which are all kept. "
            f"They are scaled from {listing}."
        )
        if white_level and max_value > white_level:
            yield f"A few outlier pixels reach {max_value:g}. They do not affect the scaling."


def _add_pixel_counts(split: Split, sample: SampleMetadata) -> None:
    """Add the size and the per-class pixel counts of ``sample`` to the totals of ``split``."""
    height, width = sample.size
    size_key = f"{height}x{width}"
    split.sizes[size_key] = split.sizes.get(size_key, 0) + 1
    ignored_count = sample.pixel_counts.get(IGNORE_INDEX, 0)
    split.ignored += ignored_count
    for label, count in sample.pixel_counts.items():
        if label != IGNORE_INDEX:
            split.pixels[label] += count
            split.pixels_where_present[label] += height * width - ignored_count
