"""Represents the frames of a video as ranges that are predicted independently."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from segcore.data.io.video import Video, open_video
from segcore.inference.output_paths import PredictionItem

MIN_SEGMENT_FRAMES = 32  # Each segment opens the file and decodes from the preceding keyframe.


@dataclass(frozen=True)
class VideoSegment:
    """Consecutive frames of the input ``item``, whose content has the hash ``checksum``."""

    item: PredictionItem
    video: Video
    checksum: str
    frame_indices: range

    @classmethod
    def from_item(cls, item: PredictionItem) -> Self:
        """Return the segment of all frames. Raise ``ImageDecodeError`` if the video cannot be used."""
        video = open_video(item.file)
        return cls(item, video, item.file.compute_checksum(), range(video.frame_count))

    def iter_frame_items(self) -> Iterator[PredictionItem]:
        return map(self.item.get_frame_item, self.frame_indices)

    def split(self, max_count: int) -> list[Self]:
        """Return at most ``max_count`` segments that together have the same frames."""
        frame_count = len(self.frame_indices)
        length = max(math.ceil(frame_count / max_count), MIN_SEGMENT_FRAMES)
        starts = range(0, frame_count, length)
        return [replace(self, frame_indices=self.frame_indices[start : start + length]) for start in starts]
