"""Describes how an image is resized before it is passed to the network."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ResizeSpec:
    """Resizes to the fixed height and width ``resize``, or else downscales by ``shrink``. It is falsy for a no-op."""

    resize: tuple[int, int] | None = None
    shrink: int = 1

    def __bool__(self) -> bool:
        return bool(self.resize) or self.shrink > 1

    def get_output_size(self, size: Sequence[int]) -> tuple[int, int]:
        """Return the resized height and width for ``size``, which starts with the height and width. It rounds up."""
        if self.resize:
            return self.resize
        return (size[0] + self.shrink - 1) // self.shrink, (size[1] + self.shrink - 1) // self.shrink


NO_RESIZE = ResizeSpec()
