"""Decodes video files into RGB frames with PyAV, which is imported on first use.

Frames are numbered from 0 in display order, and are rotated and mirrored as the file's display matrix specifies. The
functions here raise ``ImageDecodeError`` for a file that cannot be used.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import dropwhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from segcore.data.io.files import SourceFile
from segcore.data.io.images import apply_orientation
from segcore.errors import ImageDecodeError, UserError

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".flv"}
)
MAX_FRAME_PIXELS = 8192 * 8192
DEFAULT_FRAME_RATE = 25

# FFmpeg detects a format by content, and playlist formats open the files and URLs that they list. Only self-contained
# formats are allowed, and no protocol is, because the content comes from a Python file object.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf,flv", "protocol_whitelist": "none"}
# In these formats and codecs, each packet is one frame with a reliable timestamp.
_SEEKABLE_FORMATS = ("mov", "matroska")
_SEEKABLE_CODECS = ("h264", "hevc", "vp9", "av1", "mpeg4", "mjpeg", "prores", "ffv1")
# This maps the signs of a display matrix's upper-left 2×2 block to the equivalent EXIF orientation.
_ORIENTATIONS: dict[tuple[int, ...], int] = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)


class Frame(NamedTuple):
    """A decoded frame."""

    frame_index: int
    seconds: float  # The display time, relative to the first frame.
    pixels: np.ndarray  # The array is RGB, ``uint8 [H, W, 3]``.


@dataclass(frozen=True, eq=False)
class Video:
    """A video file with an index of its frames. It holds no open file, and is picklable.

    Attributes:
        file: The video file.
        height: The height of every frame, after rotation.
        width: The width of every frame, after rotation.
        frame_rate: The average number of frames per second.
        pixel_aspect_ratio: The width of a pixel divided by its height, after rotation.
        orientation: The EXIF orientation that is applied to each frame.
        timestamps: The display time of each frame in units of ``time_base``, strictly increasing.
        time_base: The unit of ``timestamps``, in seconds.
        keyframe_timestamps: The sorted timestamps of the keyframes, or None if seeking is unreliable.
    """

    file: SourceFile
    height: int
    width: int
    frame_rate: Fraction
    pixel_aspect_ratio: Fraction
    orientation: int
    timestamps: np.ndarray
    time_base: Fraction
    keyframe_timestamps: np.ndarray | None

    @property
    def frame_count(self) -> int:
        return len(self.timestamps)

    def get_seconds(self, frame_index: int) -> float:
        """Return the display time of a frame, relative to the first frame."""
        return float(int(self.timestamps[frame_index] - self.timestamps[0]) * self.time_base)

    def iter_frames(self, start: int = 0, stop: int | None = None) -> Iterator[Frame]:
        """Yield the frames from the index ``start`` up to ``stop``, which by default is ``frame_count``."""
        return self.read_frames(range(self.frame_count)[start:stop])

    def sample_frames(self, count: int) -> Iterator[Frame]:
        """Yield the middle frame of each of ``count`` equal parts, or all frames if there are fewer."""
        count = min(count, self.frame_count)
        return self.read_frames((2 * part + 1) * self.frame_count // (2 * count) for part in range(count))

    def read_frames(self, frame_indices: Iterable[int]) -> Iterator[Frame]:
        """Yield the frames at ``frame_indices``, which must be strictly increasing."""
        with _open_container(self.file) as (container, stream):
            frames = _decode_frames(container, stream)
            next_index = 0
            for frame_index in frame_indices:
                if self.keyframe_timestamps is not None:
                    timestamp = int(self.timestamps[frame_index])
                    keyframe_counts = self.keyframe_timestamps.searchsorted(
                        self.timestamps[[next_index, frame_index]], side="right"
                    )
                    if keyframe_counts[1] > keyframe_counts[0]:  # Seeking saves work only if it passes a keyframe.
                        frames = _seek_frames(container, stream, timestamp)
                    frame = _find_frame(frames, timestamp)
                else:
                    for _ in range(frame_index - next_index + 1):
                        frame = next(frames, None)
                if frame is None or frame.is_corrupt:
                    raise ImageDecodeError(f"truncated or damaged (frame {frame_index} cannot be decoded)")
                yield Frame(frame_index, self.get_seconds(frame_index), self._convert_frame(frame))
                next_index = frame_index + 1

    def _convert_frame(self, frame: av.VideoFrame) -> np.ndarray:
        """Return upright RGB pixels. If the resolution changes within the file, frames are resized to the first."""
        if self.orientation in _TRANSPOSED_ORIENTATIONS:
            pixels = frame.to_ndarray(format="rgb24", width=self.height, height=self.width)
        else:
            pixels = frame.to_ndarray(format="rgb24", width=self.width, height=self.height)
        return np.ascontiguousarray(apply_orientation(pixels, self.orientation))


def is_video(file: SourceFile) -> bool:
    return file.suffix in VIDEO_SUFFIXES


def open_video(file: SourceFile) -> Video:
    """Index the frames of ``file``. This reads the whole file, and also decodes it unless it is seekable.

    Raises:
        ImageDecodeError: The file is not a video, is damaged, or has frames above ``MAX_FRAME_PIXELS``.
        UserError: PyAV is not installed.

    Example:
        >>> video = open_video(SourceFile(path.parent, path.stat()))
        >>> images = [frame.pixels for frame in video.sample_frames(10)]
    """
    with _open_container(file) as (container, stream):
        first_frame = next(_decode_frames(container, stream), None)
        if first_frame is None:
            raise ImageDecodeError("truncated or damaged (no frame can be decoded)")
        nominal_rate = _convert_rational(stream.guessed_rate) or Fraction(DEFAULT_FRAME_RATE)
        time_base = _convert_rational(stream.time_base) or 1 / nominal_rate
        pixel_aspect_ratio = _convert_rational(stream.sample_aspect_ratio) or Fraction(1)
        is_seekable = container.format.name.startswith(_SEEKABLE_FORMATS)
        is_seekable &= stream.cctx.codec.canonical_name in _SEEKABLE_CODECS

    if is_seekable:
        timestamps, keyframe_timestamps = _read_packet_timestamps(file, first_frame.pts or 0)
    if not is_seekable or not _is_strictly_increasing(timestamps):
        keyframe_timestamps = None
        with _open_container(file) as (container, stream):
            timestamps = np.fromiter((frame.pts or 0 for frame in _decode_frames(container, stream)), np.int64)
    if not _is_strictly_increasing(timestamps):
        timestamps = np.arange(len(timestamps))
        time_base = 1 / nominal_rate
    duration = int(timestamps[-1] - timestamps[0]) * time_base
    frame_rate = (len(timestamps) - 1) / duration if duration else nominal_rate

    orientation = _read_orientation(first_frame)
    size = (first_frame.height, first_frame.width)
    if orientation in _TRANSPOSED_ORIENTATIONS:
        size = size[::-1]
        pixel_aspect_ratio = 1 / pixel_aspect_ratio
    return Video(file, *size, frame_rate, pixel_aspect_ratio, orientation, timestamps, time_base, keyframe_timestamps)


@contextmanager
def _open_container(file: SourceFile) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Open ``file`` and its main video stream. Decoding errors in the block become ``ImageDecodeError``."""
    try:
        import av
    except ImportError as error:
        raise UserError(f"Reading the video {file} needs PyAV. Install it with: pip install av") from error

    if not file.entry.size:
        raise ImageDecodeError("the file is empty")
    reason = "not a video in a known format, or truncated"
    try:
        with file.open() as content, av.open(content, "r", container_options=_CONTAINER_OPTIONS) as container:
            reason = "truncated or damaged"
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise ImageDecodeError("it has no video stream in a known codec, or is truncated")
            height = stream.cctx.height
            width = stream.cctx.width
            if height * width > MAX_FRAME_PIXELS:
                raise ImageDecodeError(f"{height}×{width} is past the limit of {MAX_FRAME_PIXELS:,} pixels per frame")
            stream.cctx.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
            stream.cctx.thread_type = "AUTO"
            yield container, stream
    except av.FFmpegError as error:
        raise ImageDecodeError(f"{reason} ({error.strerror})") from error
    except OSError as error:
        raise ImageDecodeError(f"cannot be read ({error})") from error


def _decode_frames(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Decode from the next keyframe on. A recording may start with packets that depend on an earlier keyframe."""
    for packet in dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream)):
        yield from packet.decode()


def _seek_frames(container: InputContainer, stream: av.VideoStream, timestamp: int) -> Iterator[av.VideoFrame]:
    """Decode from a keyframe that is displayed at or before ``timestamp``."""
    offset = 0
    while True:
        container.seek(timestamp - offset, stream=stream)
        frames = _decode_frames(container, stream)
        first_frame = next(frames, None)
        if first_frame is not None and (first_frame.pts or 0) <= timestamp:
            yield first_frame
            yield from frames
            return
        if timestamp - offset < (stream.start_time or 0):
            return
        # Seeking uses decoding order, so with reordered frames it can stop at a keyframe that is displayed later.
        offset = 2 * offset + max(stream.time_base.denominator // stream.time_base.numerator, 1)


def _find_frame(frames: Iterator[av.VideoFrame], timestamp: int) -> av.VideoFrame | None:
    """Advance ``frames`` to ``timestamp``, and return the frame that has it, if there is one."""
    frame = next((frame for frame in frames if (frame.pts or 0) >= timestamp), None)
    return frame if frame is not None and frame.pts == timestamp else None


def _read_packet_timestamps(file: SourceFile, first_timestamp: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted timestamps of the displayed frames and of the keyframes, without decoding them."""
    with _open_container(file) as (container, stream):
        packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        rows = np.fromiter(((packet.pts or 0, packet.is_keyframe) for packet in packets), np.dtype((np.int64, 2)))
        if any(entry.pos + entry.size > file.entry.size for entry in stream.index_entries):
            raise ImageDecodeError("truncated or damaged (its index lists frames past the end of the file)")
    timestamps = rows[:, 0]
    is_keyframe = rows[:, 1].astype(bool)
    return np.sort(timestamps[timestamps >= first_timestamp]), np.sort(timestamps[is_keyframe])


def _convert_rational(value: av.AVRational) -> Fraction | None:
    """Return None if ``value`` is zero or undefined."""
    return Fraction(value.numerator, value.denominator) if value else None


def _is_strictly_increasing(timestamps: np.ndarray) -> bool:
    return len(timestamps) > 0 and bool((np.diff(timestamps) > 0).all())


def _read_orientation(frame: av.VideoFrame) -> int:
    display_matrix = frame.side_data.get("DISPLAYMATRIX")
    if display_matrix is None:
        return 1
    matrix = np.reshape(struct.unpack("9i", bytes(display_matrix)), (3, 3))
    return _ORIENTATIONS.get(tuple(np.sign(matrix[:2, :2]).ravel().tolist()), 1)
