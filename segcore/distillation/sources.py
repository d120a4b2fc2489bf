"""Lists the unlabeled images and video frames, and divides them into chunks, each of which becomes one shard."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

from segcore.data.io.files import SourceFile, list_source_files
from segcore.data.io.images import DecodedImage
from segcore.data.io.video import Video, is_video, open_video
from segcore.data.prepare.inputs import ImageInput
from segcore.data.prepare.source import SamplePair, Source
from segcore.data.prepare.tiff_region import cache_open_tiffs
from segcore.data.prepare.tiff_tiling import expand_pages_and_tiles
from segcore.errors import ImageDecodeError, UserError, format_count
from segcore.storage import StoragePath

logger = logging.getLogger(__name__)

MAX_DEFAULT_FRAME_COUNT = 1000  # Without `frame_step`, a longer video is subsampled to this many frames.
# An interruption loses at most one chunk per worker, and a chunk is held in memory decoded.
TARGET_CHUNK_COUNT = 200
MIN_CHUNK_SIZE = 4
MAX_CHUNK_SIZE = 64
MAX_CHUNK_BYTES = 32_000_000
MAX_VIDEO_CHUNK_PIXELS = 64_000_000


class UnlabeledImage(NamedTuple):
    """A decoded image, and its encoded ``content``, which is empty unless the image is one whole file."""

    name: str
    image: DecodedImage
    content: bytes = b""


@dataclass(frozen=True)
class ImageChunk:
    """Image files, pages of TIFF stacks, or tiles of large scenes."""

    images: Sequence[ImageInput]

    def __len__(self) -> int:
        return len(self.images)

    def load(self, band_count: int, problems: list[str]) -> Iterator[UnlabeledImage]:
        """Yield the readable images, and append a message to ``problems`` for each of the others."""
        with cache_open_tiffs():
            for image in self.images:
                try:
                    yield UnlabeledImage(str(image), *image.load(band_count))
                except ImageDecodeError as error:
                    problems.append(f"{image}: {error}")


@dataclass(frozen=True)
class VideoChunk:
    """Frames of one video."""

    video: Video
    frame_indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.frame_indices)

    def load(self, band_count: int, problems: list[str]) -> Iterator[UnlabeledImage]:
        """Yield the frames up to the first damaged one, for which a message is appended to ``problems``."""
        try:
            for frame in self.video.read_frames(self.frame_indices):
                yield UnlabeledImage(f"{self.video.file}#{frame.frame_index}", DecodedImage(frame.pixels))
        except ImageDecodeError as error:
            problems.append(f"{self.video.file}: {error}")


Chunk = ImageChunk | VideoChunk


def list_unlabeled_files(paths: Sequence[StoragePath], storage: StoragePath) -> list[SourceFile]:
    """Return the image and video files in ``paths``, which are files, directories or archives.

    A directory's listing excludes ``storage``, whose runs contain figures.

    Raises:
        UserError: If ``paths`` is empty, or one of them contains no image and no video.
    """
    if not paths:
        raise UserError("images is empty: pass at least one image file, video file or directory.")
    files: list[SourceFile] = []
    for path in paths:
        candidates = [SourceFile(path.parent, path.stat())] if path.is_file() else []
        if not any(map(_is_supported, candidates)):
            candidates = list_source_files([path])
        if str(storage).startswith(f"{path}/"):
            candidates = [file for file in candidates if not f"{path}/{file}".startswith(f"{storage}/")]
        supported_files = list(filter(_is_supported, candidates))
        if not supported_files:
            raise UserError(f"{path} contains no images or videos.")
        if skipped_files := [file for file in candidates if not _is_supported(file)]:
            logger.warning(
                f"Not read: {format_count(len(skipped_files), 'file')} in {path}, such as {skipped_files[0]}."
            )
        files += supported_files
    return list(dict.fromkeys(files))


def create_chunks(files: Sequence[SourceFile], frame_step: int | None) -> tuple[list[Chunk], list[str]]:
    """Return the chunks of ``files``, and a message for each file that cannot be used.

    Args:
        files: The result of ``list_unlabeled_files``.
        frame_step: The distance between the frames that are taken from a video, or None for the default.
    """
    # Each file stands in for its own mask, so that stacks and scenes are divided exactly as `prepare` divides them.
    source = Source("unlabeled", [SamplePair.from_files(file, file) for file in files if file.is_image])
    expand_pages_and_tiles(source)
    images = [pair.image for pair in source.pairs]

    video_frames = []
    for file in filter(is_video, files):
        try:
            video = open_video(file)
        except ImageDecodeError as error:
            source.problems.append(f"{file}: {error}")
            continue
        step = frame_step or math.ceil(video.frame_count / MAX_DEFAULT_FRAME_COUNT)
        video_frames.append((video, range(0, video.frame_count, step)))

    image_count = len(images) + sum(len(frame_indices) for _, frame_indices in video_frames)
    chunk_size = min(max(image_count // TARGET_CHUNK_COUNT, MIN_CHUNK_SIZE), MAX_CHUNK_SIZE)
    chunks: list[Chunk] = list(_iter_image_chunks(images, chunk_size))
    for video, frame_indices in video_frames:
        max_frame_count = max(MAX_VIDEO_CHUNK_PIXELS // (video.height * video.width), 1)
        chunks += [VideoChunk(video, batch) for batch in batched(frame_indices, min(chunk_size, max_frame_count))]
    return chunks, source.problems


def _is_supported(file: SourceFile) -> bool:
    return file.is_image or is_video(file)


def _iter_image_chunks(images: Sequence[ImageInput], chunk_size: int) -> Iterator[ImageChunk]:
    chunk: list[ImageInput] = []
    size_bytes = 0.0
    for image in images:
        chunk.append(image)
        size_bytes += image.size_bytes
        if len(chunk) == chunk_size or size_bytes >= MAX_CHUNK_BYTES:
            yield ImageChunk(chunk)
            chunk = []
            size_bytes = 0
    if chunk:
        yield ImageChunk(chunk)
