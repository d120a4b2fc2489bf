"""Writes a video with its predicted masks blended over it, as H.264 in an MP4 file.

A video may not fit in memory, so its signature is computed from a stream. The file ends with an MP4 ``free`` box,
which players skip, and which holds the signed SHA-256 of all bytes before it.
"""

import hashlib
import mmap
import struct
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from segcore.data.io.files import SourceFile
from segcore.data.io.video import Video
from segcore.errors import Failure
from segcore.labels import ClassInfo
from segcore.render import visualization
from segcore.storage import TEMPORARY_SUFFIX, LocalPath, StoragePath, output_signature
from segcore.storage.s3 import UPLOAD_PART_BYTES

MAX_OVERLAY_SIDE = 3840
_MAX_RATE_DENOMINATOR = 1001  # NTSC rates, such as 30000/1001, stay exact.
_HASH_BLOCK_BYTES = 1 << 20
_BOX_HEADER = struct.Struct(">I4s")
_SIGNATURE_BYTES = len(output_signature.add_signature(hashlib.sha256().hexdigest().encode(), "0" * 16))


def iter_overlay_frames(
    video: Video, label_maps: Iterable[np.ndarray], classes: Sequence[ClassInfo], legend_classes: Sequence[ClassInfo]
) -> Iterator[np.ndarray]:
    """Yield each frame with its labels and a legend, padded to the even size that players require."""
    for frame, labels in zip(video.iter_frames(), label_maps, strict=True):
        image = visualization.resize_to_fit(frame.pixels, MAX_OVERLAY_SIDE, allow_upscale=False)
        labels = visualization.resize_to_fit(labels, MAX_OVERLAY_SIDE, allow_upscale=False)
        overlay = visualization.add_legend(visualization.render_overlay(image, labels, classes), legend_classes)
        yield np.pad(np.asarray(overlay), [(0, overlay.height % 2), (0, overlay.width % 2), (0, 0)], mode="edge")


def write_video(path: StoragePath, frames: Iterable[np.ndarray], source: Video, input_hash: str) -> None:
    """Atomically write the RGB ``frames`` with the display times of ``source``, signed with ``input_hash``."""
    import av

    try:
        with _stage_file(path) as temporary_path:
            _encode_frames(temporary_path, frames, source)
            with temporary_path.open("r+b") as file:
                signature = output_signature.add_signature(
                    _hash_stream(file, temporary_path.stat().st_size), input_hash
                )
                file.write(_BOX_HEADER.pack(_BOX_HEADER.size + len(signature), b"free") + signature)
    except (OSError, av.FFmpegError) as error:
        raise Failure(f"Cannot write {path}: {error.strerror}.") from error


def read_video_input_hash(path: StoragePath) -> str | None:
    """Return the ``input_hash`` of an existing file, or None unless it is an unmodified output of ``write_video``."""
    entry = path.stat()
    content_size = entry.size - _BOX_HEADER.size - _SIGNATURE_BYTES
    if content_size <= 0:
        return None
    signature = path.read(entry.size - _SIGNATURE_BYTES)
    input_hash = output_signature.read_input_hash(signature)
    if input_hash is None:
        return None
    with SourceFile(path.parent, entry).open() as file:
        return input_hash if signature.startswith(_hash_stream(file, content_size)) else None


def _encode_frames(path: Path, frames: Iterable[np.ndarray], source: Video) -> None:
    import av
    from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

    # With faststart the index precedes the frames, so a browser can play the file while it downloads.
    with av.open(path, "w", format="mp4", container_options={"movflags": "faststart"}) as container:
        rate = source.frame_rate.limit_denominator(_MAX_RATE_DENOMINATOR) or 1
        stream = container.add_stream("h264", rate=rate, options={"preset": "veryfast"}, time_base=source.time_base)
        encoder = stream.cctx
        encoder.pix_fmt = "yuv420p"
        encoder.max_b_frames = 0  # With reordered frames, a variable frame rate would give the file a wrong duration.
        encoder.sample_aspect_ratio = source.pixel_aspect_ratio
        encoder.colorspace = Colorspace.ITU709
        encoder.color_primaries = ColorPrimaries.BT709
        encoder.color_trc = ColorTrc.BT709
        encoder.color_range = ColorRange.MPEG
        for frame_index, pixels in enumerate(frames):
            if frame_index == 0:
                encoder.height, encoder.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)
            frame.pts = int(source.timestamps[frame_index] - source.timestamps[0])
            frame.time_base = source.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@contextmanager
def _stage_file(path: StoragePath) -> Iterator[Path]:
    """Yield a temporary local path, whose file replaces ``path`` if the block succeeds."""
    directory = path.path.parent if isinstance(path, LocalPath) else Path(tempfile.gettempdir())
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory.absolute() / f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"
    try:
        yield temporary_path
        if isinstance(path, LocalPath):
            temporary_path.replace(path.path)
        elif temporary_path.stat().st_size <= UPLOAD_PART_BYTES:
            path.write(temporary_path.read_bytes())
        else:  # A multipart upload slices its content, so only one part is copied into memory at a time.
            with temporary_path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                path.write(content)  # type: ignore[arg-type]
    finally:
        temporary_path.unlink(missing_ok=True)


def _hash_stream(file: BinaryIO, size: int) -> bytes:
    """Return the hexadecimal SHA-256 of the next ``size`` bytes."""
    digest = hashlib.sha256()
    for start in range(0, size, _HASH_BLOCK_BYTES):
        digest.update(file.read(min(_HASH_BLOCK_BYTES, size - start)))
    return digest.hexdigest().encode()
