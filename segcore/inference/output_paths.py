"""Assigns output paths to input images and videos, and checks that writing them overwrites none of the user's files."""

import logging
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import batched
from pathlib import PurePosixPath
from typing import NamedTuple

from segcore.data.io.files import SourceFile, list_visible_files
from segcore.data.io.tiff import TIFF_SUFFIXES
from segcore.data.io.video import is_video
from segcore.errors import UserError, format_count, format_list
from segcore.inference.segmenter import DEFAULT_INFERENCE_OPTIONS, InferenceOptions
from segcore.inference.tiff_predictor import needs_tiff_output
from segcore.runtime.threads import map_in_threads
from segcore.storage import LocalPath, StoragePath, count_common_directories, output_signature

logger = logging.getLogger(__name__)

OUTPUT_FORMATS = ("png", "labelme", "coco", "geojson")
ITEMS_PER_CONFLICT_TASK = 8
LOCAL_THREAD_COUNT = 4
S3_THREAD_COUNT = 16
TIFF_HEADER_THREAD_COUNT = 8
MAX_LISTED_CONFLICTS = 5
MAX_LOGGED_SUFFIXES = 20


@dataclass(frozen=True)
class PredictOptions:
    """The options of ``segcore.predict`` that determine the files written for each image."""

    inference_options: InferenceOptions = DEFAULT_INFERENCE_OPTIONS
    overlays: bool = True
    label_ids: bool = False
    probabilities: bool = False
    threshold: float | None = None
    format: str = "png"
    overwrite: bool = False
    min_area: int = 0

    def __post_init__(self) -> None:
        if self.format not in OUTPUT_FORMATS:
            raise UserError(f"--format {self.format} is invalid: choose from {', '.join(OUTPUT_FORMATS)}.")
        if self.format != "png" and self.label_ids:
            raise UserError(f"--label-ids applies only to masks, and cannot be combined with --format {self.format}.")


class PredictionItem(NamedTuple):
    """An input file or one frame of a video, and the stem of its output paths relative to the output directory."""

    file: SourceFile
    stem: str
    needs_tiff_output: bool
    frame_index: int | None = None

    @property
    def is_whole_video(self) -> bool:
        return self.frame_index is None and is_video(self.file)

    def get_frame_item(self, frame_index: int) -> "PredictionItem":
        return self._replace(stem=f"{self.stem}/{frame_index:06d}", frame_index=frame_index)

    @property
    def source_path(self) -> StoragePath:
        assert isinstance(self.file.container, StoragePath)
        return self.file.container / self.file.entry.path

    @property
    def auxiliary_names(self) -> dict[str, str]:
        """The relative path of each optional output. These are deleted when they no longer match the mask."""
        return {
            "overlay": f"overlays/{self.stem}.{'mp4' if self.is_whole_video else 'jpg'}",
            "confidence": f"confidence/{self.stem}.{'tif' if self.needs_tiff_output else 'png'}",
            "probabilities": f"probabilities/{self.stem}.{'tif' if self.needs_tiff_output else 'npy'}",
        }

    def get_output_names(self, options: PredictOptions) -> dict[str, str]:
        """Return the relative path of each kind of output, in the order of writing. The mask is last."""
        is_polygon_format = options.format != "png"
        has_overlay = options.overlays and not is_polygon_format and self.frame_index is None
        names = {"overlay": self.auxiliary_names["overlay"]} if has_overlay else {}
        if self.is_whole_video:  # All other outputs of a video belong to its frames.
            return names
        if is_polygon_format and not self.needs_tiff_output:
            names["image"] = self.stem + (self.file.suffix if self.frame_index is None else ".png")
        if options.format == "labelme":
            names["polygons"] = f"{self.stem}.json"
        elif options.format == "geojson":
            names["polygons"] = f"{self.stem}.geojson"

        # With a polygon format, rasters go in hidden directories so that annotation tools do not load them as images.
        if options.probabilities:
            prefix = "." if is_polygon_format else ""
            names["confidence"] = prefix + self.auxiliary_names["confidence"]
            names["probabilities"] = prefix + self.auxiliary_names["probabilities"]
        mask_directory = ".masks/" if is_polygon_format else ""
        names["mask"] = f"{mask_directory}{self.stem}.{'tif' if self.needs_tiff_output else 'png'}"
        return names


def plan_outputs(
    inputs: Sequence[StoragePath], output_directory: StoragePath, options: PredictOptions
) -> list[PredictionItem]:
    """List the images and videos in the files and directories ``inputs``, and assign each an output stem.

    Raises:
        UserError: An input has no images or videos, two stems collide, or an output would overwrite an input.
    """
    files = _find_input_files(inputs, output_directory)
    stems = _assign_unique_stems(files)
    tiff_paths = [path for path, file in files.items() if file.suffix in TIFF_SUFFIXES]
    header_tasks = (partial(needs_tiff_output, files[path]) for path in tiff_paths)
    needs_tiff = dict(zip(tiff_paths, map_in_threads(header_tasks, TIFF_HEADER_THREAD_COUNT), strict=True))
    items = [PredictionItem(file, stems[path], needs_tiff.get(path, False)) for path, file in files.items()]
    check_inputs_not_overwritten(items, items, output_directory, options)
    return items


def check_output_conflicts(
    output_directory: StoragePath, items: Iterable[PredictionItem], options: PredictOptions
) -> None:
    """Raise ``UserError`` if a file without a valid segcore signature exists at an output path of ``items``."""

    def find_conflicts(batch: Sequence[PredictionItem]) -> list[str]:
        existing_names = [name for name in _iter_output_names(batch, options) if (output_directory / name).is_file()]
        return [name for name in existing_names if not output_signature.has_valid_signature(output_directory / name)]

    if not any(output_directory.walk()):
        return
    tasks = (partial(find_conflicts, batch) for batch in batched(items, ITEMS_PER_CONFLICT_TASK))
    thread_count = LOCAL_THREAD_COUNT if isinstance(output_directory, LocalPath) else S3_THREAD_COUNT
    conflicts = [name for names in map_in_threads(tasks, thread_count) for name in names]
    if conflicts:
        raise UserError(
            f"Predicting would overwrite {format_count(len(conflicts), 'file')} in {output_directory} that segcore "
            f"did not write, or that changed afterward:{format_list(conflicts, MAX_LISTED_CONFLICTS)}\n"
            "Such files may be labels. Choose another --out, or pass --overwrite."
        )


def _iter_output_names(items: Iterable[PredictionItem], options: PredictOptions) -> Iterator[str]:
    for item in items:
        yield from item.get_output_names(options).values()


def _find_input_files(inputs: Sequence[StoragePath], output_directory: StoragePath) -> dict[str, SourceFile]:
    """Return the image and video files by absolute path, without duplicates."""
    files_by_path: dict[str, SourceFile] = {}
    for input_path in inputs:
        if input_path.is_file():
            files = [SourceFile(input_path.parent, input_path.stat())]
        else:
            files = _list_directory_files(input_path, output_directory)
        if not files:
            raise UserError(f"{input_path} does not exist, or contains no images or videos.")
        # This gives local paths and s3:// URLs the same form, with one leading slash.
        directory = f"/{files[0].container}".replace("//", "/").rstrip("/")
        for file in files:
            files_by_path.setdefault(f"{directory}/{file}", file)
    return files_by_path


def _list_directory_files(directory: StoragePath, output_directory: StoragePath) -> list[SourceFile]:
    """Return the images and videos under ``directory``, excluding ``output_directory``, and log the other files."""
    files = list_visible_files(directory)
    real_directory = _resolve_real_path(directory)
    real_output_directory = _resolve_real_path(output_directory)
    if real_directory in real_output_directory.parents:
        output_prefix = f"{real_output_directory.relative_to(real_directory)}/"
        files = [file for file in files if not file.entry.path.startswith(output_prefix)]

    skipped_by_suffix = defaultdict(list)
    for file in files:
        if not file.is_image and not is_video(file):
            skipped_by_suffix[file.suffix].append(file)
    for suffix, skipped_files in list(skipped_by_suffix.items())[:MAX_LOGGED_SUFFIXES]:
        description = format_count(len(skipped_files), f"{suffix} file".strip())
        logger.warning(f"Not read: {description} in {directory}, such as {skipped_files[0]}.")
    return [file for file in files if file.is_image or is_video(file)]


def _assign_unique_stems(files: Mapping[str, SourceFile]) -> dict[str, str]:
    """Map each absolute path to an output stem, which by default is the path relative to its input, without suffix.

    Stems that collide, ignoring case, are extended with parent directories, and then with the file's suffix.
    """
    stems = {path: posixpath.splitext(str(file))[0] for path, file in files.items()}
    for include_suffix in (False, True):
        colliding_paths = _find_colliding_paths(stems, files)
        if not colliding_paths:
            return stems
        common_depth = count_common_directories(map(PurePosixPath, files))
        for path in colliding_paths:
            full_stem = PurePosixPath(path) if include_suffix else PurePosixPath(path).with_suffix("")
            stems[path] = "/".join(full_stem.parts[common_depth:])
    stem, count = Counter(stems.values()).most_common(1)[0]
    if count > 1:
        raise UserError(f"Two inputs would both be written to {stem}.png. Rename one of them.")
    return stems


def _find_colliding_paths(stems: Mapping[str, str], files: Mapping[str, SourceFile]) -> list[str]:
    """Return the paths whose outputs could have the same name. The stem of a video names a directory of frames."""
    keys = {path: stem.lower() + ("/" if is_video(files[path]) else "") for path, stem in stems.items()}
    key_counts = Counter(keys.values())
    # An image such as clip/000001.jpg has the stem of a frame of clip.mp4, in which case the video is renamed.
    key_counts.update(f"{posixpath.dirname(key)}/" for key in keys.values() if posixpath.basename(key).isdigit())
    return [path for path, key in keys.items() if key_counts[key] > 1]


def check_inputs_not_overwritten(
    input_items: Sequence[PredictionItem],
    output_items: Iterable[PredictionItem],
    output_directory: StoragePath,
    options: PredictOptions,
) -> None:
    """Raise ``UserError`` if an output of ``output_items`` would replace a file in the directory of an input."""

    @cache
    def resolve_directory(root: StoragePath, relative_directory: str) -> PurePosixPath:
        return _resolve_real_path(root / relative_directory)

    input_directories = set()
    for item in input_items:
        input_directories.add(resolve_directory(item.file.container, posixpath.dirname(item.file.entry.path)))
        source_path = item.source_path
        if isinstance(source_path, LocalPath) and source_path.path.is_symlink():
            input_directories.add(_resolve_real_path(source_path).parent)
    for name in _iter_output_names(output_items, options):
        directory = resolve_directory(output_directory, posixpath.dirname(name))
        if directory in input_directories and (output_directory / name).is_file():
            raise UserError(
                f"Writing {output_directory / name} would overwrite an input, or another file in an input directory. "
                "Choose another --out."
            )


def _resolve_real_path(path: StoragePath) -> PurePosixPath:
    """Return an absolute path for comparisons, with symbolic links resolved."""
    return PurePosixPath(path.path.resolve() if isinstance(path, LocalPath) else f"/{path}")
