"""A cache in GPU memory of a frozen encoder's features for all training frames."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from segcore.data.dataset import SplitDataset
from segcore.inference.batching import batch_by_size
from segcore.inference.segmenter import Segmenter
from segcore.models.base import CachedEncoderModel, EncoderFeatures
from segcore.render import terminal
from segcore.runtime.device import create_autocast
from segcore.runtime.memory import get_available_gpu_bytes
from segcore.runtime.threads import map_in_threads
from segcore.training.crop_features import FrameCrop, locate_crops

FEATURE_MEMORY_FRACTION = 0.5  # The features may take at most this fraction of a GPU's available memory.


class DeviceFeatureCache:
    """Holds the feature maps of all frames in one tensor, so that a batch carries only row indices.

    Attributes:
        table: The cells of all the flattened maps, shape ``[cell_count, feature_channels]``, in a 16-bit dtype.
    """

    def __init__(self, segmenter: Segmenter, samples: SplitDataset, cell_count: int) -> None:
        assert isinstance(segmenter.network, CachedEncoderModel)
        self._segmenter = segmenter
        self._network = segmenter.network
        self._samples = samples
        self._frame_offsets: list[int] = []  # The index in `table` of each frame's first cell.
        dtype = torch.bfloat16 if segmenter.precision == "bf16" else torch.float16
        self.table = torch.empty(cell_count, self._network.feature_channels, dtype=dtype, device=segmenter.device)

    @classmethod
    def create_if_fits(
        cls, segmenter: Segmenter, samples: SplitDataset, frame_sizes: Sequence[Sequence[int]], gpu_fraction: float
    ) -> "DeviceFeatureCache | None":
        """Return an empty cache, or None if the features do not fit in ``gpu_fraction`` of the GPU.

        ``frame_sizes`` may include frames that ``samples`` omits, as in cross-validation. The table is therefore sized
        for the largest ``len(samples)`` frames.
        """
        network = segmenter.network
        assert isinstance(network, CachedEncoderModel)
        cell_counts = sorted(math.prod(network.get_map_size(size)) for size in frame_sizes)
        cell_count = sum(cell_counts[-len(samples) :])
        size_bytes = cell_count * network.feature_channels * torch.float16.itemsize
        max_bytes = FEATURE_MEMORY_FRACTION * get_available_gpu_bytes(segmenter.device, gpu_fraction)
        return cls(segmenter, samples, cell_count) if size_bytes <= max_bytes else None

    @torch.no_grad()
    def fill(self, should_stop: Callable[[], bool], show_progress: bool) -> None:
        """Encode every frame in batches. Return early if ``should_stop`` returns True."""
        segmenter = self._segmenter
        segmenter.eval()
        torch.backends.cudnn.benchmark = False
        images = (sample.image for sample in map_in_threads(self._samples.get_readers()))
        self._frame_offsets = []
        offset = 0
        with terminal.show_progress("Encoding", len(self._samples), enabled=show_progress) as update_progress:
            for batch in batch_by_size(images, lambda image: image.shape[:2], segmenter.device):
                if should_stop():
                    return
                with create_autocast(segmenter.device, segmenter.precision):
                    maps = self._network.encode(segmenter.normalize(torch.from_numpy(np.stack(batch))))
                cells = maps.flatten(0, 2)
                self.table[offset : offset + len(cells)] = cells
                cells_per_frame = len(cells) // len(batch)
                self._frame_offsets.extend(range(offset, offset + len(cells), cells_per_frame))
                offset += len(cells)
                update_progress(len(self._frame_offsets))

    def select(self, crops: Sequence[FrameCrop], crop_size: Sequence[int], min_size: Sequence[int]) -> EncoderFeatures:
        """Return features whose ``maps`` are indices into ``table``, shape ``[N, h, w]``. See ``locate_crops``."""
        map_sizes = [self._network.get_map_size(crop.image.shape) for crop in crops]
        indices, crop_to_map = locate_crops(crops, map_sizes, crop_size, min_size, self._network.feature_stride)
        indices += np.array([self._frame_offsets[crop.frame_index] for crop in crops])[:, None, None]
        return EncoderFeatures(torch.from_numpy(indices), torch.from_numpy(crop_to_map))
