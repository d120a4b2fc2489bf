"""Blends the predictions of overlapping tiles, keeping the scores of only one strip of the image in memory."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# Tile offsets are multiples of this, so that the network's pooling grid is the same as for the whole image.
TILE_ALIGNMENT = 32

# A TileScorer maps a tile's rows and columns, which may extend past the image, to its probabilities [C, h, w].
TileScorer = Callable[[slice, slice], Tensor]
# A ScoreDecoder maps scores [C, h, w], which are proportional to the probabilities, to an output [..., h, w].
ScoreDecoder = Callable[[Tensor], Tensor]
# A ScoreObserver receives each region of an image once: its probabilities [C, h, w], its first row and first column.
ScoreObserver = Callable[[Tensor, int, int], None]


def argmax_labels(scores: Tensor) -> Tensor:
    """Convert scores ``[..., C, H, W]`` to ``uint8`` labels ``[..., H, W]``."""
    return scores.max(dim=-3).indices.to(torch.uint8)


def stitch_tile_labels(
    score_tile: TileScorer,
    height: int,
    width: int,
    tile_size: int,
    device: torch.device,
    observer: ScoreObserver | None = None,
) -> Tensor:
    """Return the ``uint8`` labels ``[height, width]`` of an image that is scored in overlapping tiles."""
    labels = torch.empty(height, width, dtype=torch.uint8, device=device)
    for top, strip in iter_blended_strips(score_tile, height, width, tile_size, device, observer=observer):
        labels[top : top + len(strip)] = strip
    return labels


def iter_blended_strips(
    score_tile: TileScorer,
    height: int,
    width: int,
    tile_size: int,
    device: torch.device,
    decode_scores: ScoreDecoder = argmax_labels,
    observer: ScoreObserver | None = None,
) -> Iterator[tuple[int, Tensor]]:
    """Score an image in tiles that overlap by at least a quarter, and sum their weighted scores.

    A tile's weight falls to almost zero at its border, where the network lacks context.

    Yields:
        The index of each horizontal strip's first row, and the output of ``decode_scores`` for the strip.
    """
    aligned_stride = tile_size * 3 // 4 // TILE_ALIGNMENT * TILE_ALIGNMENT
    stride = max(aligned_stride, tile_size // 2)
    overlap = tile_size - stride
    pixel_centers = torch.arange(tile_size, device=device) + 0.5
    border_distances = torch.minimum(pixel_centers, tile_size - pixel_centers)
    weights = (border_distances / overlap).clamp(max=1) ** 3
    tops = range(0, max(height - overlap, 1), stride)
    lefts = range(0, max(width - overlap, 1), stride)

    # Each tile passes the scores in its right and bottom overlaps on to the neighboring tile, which completes them.
    bottom_overlaps: dict[int, Tensor] = {}
    for top in tops:
        right_overlap = None
        outputs = []
        for left in lefts:
            scores = score_tile(slice(top, top + tile_size), slice(left, left + tile_size))
            scores = scores * (weights[: scores.shape[1], None] * weights[: scores.shape[2]])
            if right_overlap is not None:
                scores[:, :, :overlap] += right_overlap
            if left != lefts[-1]:
                right_overlap = scores[:, :, stride:]
                scores = scores[:, :, :stride]
            if top > 0:
                scores[:, :overlap] += bottom_overlaps.pop(left)
            if top != tops[-1]:
                bottom_overlaps[left] = scores[:, stride:].clone()
                scores = scores[:, :stride]
            if observer:
                observer(scores / scores.sum(dim=0), top, left)
            outputs.append(decode_scores(scores))
        yield top, torch.cat(outputs, dim=-1)
