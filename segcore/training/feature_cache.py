"""A disk cache of a frozen encoder's features for whole frames, shared by all workers and trials on a node.

Each file is named by a hash of the encoder and its input. Features that do not fit in the cache are recomputed each
time they are needed, with identical results.
"""

import errno
import hashlib
import io
import logging
import math
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from segcore.data.cache import eviction
from segcore.data.dataset import Dataset
from segcore.inference.segmenter import Segmenter, needs_tiles
from segcore.models.base import CachedEncoderModel, EncoderFeatures
from segcore.render import terminal
from segcore.runs.checkpoint_format import hash_tensors
from segcore.runtime.device import create_autocast
from segcore.runtime.environment import get_cache_directory
from segcore.training.crop_features import FrameCrop, locate_crops

logger = logging.getLogger(__name__)

_CRC32_RESIDUE = 0x2144DF1C  # This is the CRC-32 of any byte string that ends with the CRC-32 of its preceding bytes.


class FeatureCache:
    """Loads feature maps from the node cache, and encodes and stores those that are missing.

    Attributes:
        splits: The names of the splits whose frames ``fill`` encodes.
    """

    def __init__(self, segmenter: Segmenter, dataset: Dataset, splits: Sequence[str] = ("train", "val")) -> None:
        assert isinstance(segmenter.network, CachedEncoderModel)
        self.splits = splits
        self._segmenter = segmenter
        self._network = segmenter.network
        self._dataset = dataset
        self._directory = get_cache_directory() / "features"
        encoder_properties = (
            hash_tensors(self._network.encoder.state_dict()),
            segmenter.spec.model_args["encoder"],
            segmenter.precision,
            segmenter.device.type,
            *self._network.get_encoding_options(),
        )
        self._encoder_key = repr(encoder_properties).encode()
        self._free_bytes = dataset.free_cache_bytes
        self._reserved_paths: set[Path] = set()
        self._frame_paths: dict[int, Path] = {}  # The keys are indices into the train split.

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the network's ``encode(inputs)``, rounded to fp16, from the cache where possible."""
        maps = [self._load_or_encode(self._get_cache_path(frame), frame) for frame in inputs.split(1)]
        return torch.from_numpy(np.stack(maps)).to(inputs.device).float()

    def select(self, crops: Sequence[FrameCrop], crop_size: Sequence[int], min_size: Sequence[int]) -> EncoderFeatures:
        """Return the window of each frame's feature map that its crop covers, in host memory. See ``locate_crops``."""
        maps = [self._get_frame_features(crop.frame_index, crop.image) for crop in crops]
        map_sizes = [frame_map.shape[:2] for frame_map in maps]
        indices, crop_to_map = locate_crops(crops, map_sizes, crop_size, min_size, self._network.feature_stride)
        channel_count = self._network.feature_channels
        pin_memory = self._segmenter.device.type == "cuda"
        windows = torch.empty(*indices.shape, channel_count, dtype=torch.float16, pin_memory=pin_memory)
        for frame_map, frame_indices, window in zip(maps, indices, windows.numpy(), strict=True):
            np.take(frame_map.reshape(-1, channel_count), frame_indices, axis=0, out=window, mode="clip")
        return EncoderFeatures(windows, torch.from_numpy(crop_to_map))

    def fill(self, should_stop: Callable[[], bool], show_progress: bool) -> None:
        """Encode the frames of ``splits`` until the cache is full or ``should_stop`` returns True.

        Concurrent processes divide the work: each skips the frames that another has locked, and loads them at the end.
        """
        samples = {split: self._dataset.get_split(split) for split in self.splits}
        frames = [(split, index) for split in samples for index in range(len(samples[split]))]
        locked_frames = []
        with terminal.show_progress("Encoding", len(frames), enabled=show_progress) as update_progress:
            for position, (split, index) in enumerate(frames):
                if should_stop():
                    return
                inputs = self.preprocess(samples[split][index].image, split)
                if split == "val" and needs_tiles(inputs.shape[2:]):
                    continue  # Validation encodes this frame one tile at a time.
                path = self._get_cache_path(inputs)
                if not self._reserve_space(path, inputs):
                    logger.info(
                        f"The cache has space for the features of {position:,} of {len(frames):,} frames. "
                        "The rest are computed each time they are needed."
                    )
                    break
                try:
                    self._load_or_encode(path, inputs, blocking=False)
                    if split == "train" and path in self._reserved_paths:
                        self._frame_paths[index] = path
                except Timeout:
                    locked_frames.append((split, index))
                update_progress(position + 1)
        for split, index in locked_frames:
            self(self.preprocess(samples[split][index].image, split))

    def preprocess(self, image: np.ndarray, split: str) -> Tensor:
        """Return the encoder's input for an ``image`` of ``split``, shape ``[1, bands, H, W]``."""
        if split == "train" and self._segmenter.spec.shrink > 1:
            # Training samples are already downscaled by `spec.shrink`.
            return self._segmenter.normalize(torch.from_numpy(image[None].copy()))
        return self._segmenter.preprocess_image(image)

    def is_missing(self, inputs: Tensor) -> bool:
        """Return whether the cache has no file for ``inputs``, a result of ``preprocess``."""
        return not self._get_cache_path(inputs).exists()

    def _get_frame_features(self, index: int, image: np.ndarray) -> np.ndarray:
        """Return the fp16 feature map of ``image``, which has ``index`` in the train split, shape ``[h, w, C]``."""
        if path := self._frame_paths.get(index):
            with suppress(FileNotFoundError):
                return np.load(path, mmap_mode="r")
        inputs = self.preprocess(image, "train")
        path = self._get_cache_path(inputs)
        feature_map = self._load_or_encode(path, inputs)
        if path in self._reserved_paths:
            self._frame_paths[index] = path
        return feature_map

    def _get_cache_path(self, inputs: Tensor) -> Path:
        digest = hashlib.sha256(self._encoder_key + repr(inputs.shape).encode())
        digest.update(inputs.permute(0, 2, 3, 1).cpu().contiguous().numpy().data)
        return self._directory / f"{digest.hexdigest()[:32]}.npy"

    def _reserve_space(self, path: Path, inputs: Tensor) -> bool:
        """Count the features of ``inputs`` toward the cache's size limit. Return False if they do not fit."""
        if path in self._reserved_paths:
            return True
        cell_count = math.prod(self._network.get_map_size(inputs.shape[2:]))
        size_bytes = cell_count * self._network.feature_channels * torch.float16.itemsize
        if size_bytes > self._free_bytes:
            return False
        self._free_bytes -= size_bytes
        self._reserved_paths.add(path)
        if not path.exists():
            self._dataset.reserve_cache_space(size_bytes, self._reserved_paths)
        return True

    def _load_or_encode(self, path: Path, inputs: Tensor, blocking: bool = True) -> np.ndarray:
        """Return the feature map of ``inputs``. Unless ``blocking``, raise ``Timeout`` if ``path`` is locked."""
        if not self._reserve_space(path, inputs):
            return self._encode(inputs)
        lock_directory = eviction.ensure_cache_directory("features/locks")
        lock_name = path.name[:2]  # All files with the same first two hex digits share a lock.
        with FileLock(lock_directory / lock_name, timeout=-1 if blocking else 0):
            with suppress(FileNotFoundError):
                if zlib.crc32(path.read_bytes()) == _CRC32_RESIDUE:
                    os.utime(path)  # Eviction deletes the least recently used files first.
                    return np.load(path, mmap_mode="r")
            feature_map = self._encode(inputs)
            self._write_file(path, feature_map, lock_directory / f"{lock_name}.part")
            return feature_map

    def _write_file(self, path: Path, feature_map: np.ndarray, temporary_path: Path) -> None:
        """Write ``feature_map`` and its CRC-32 atomically. If the disk is full, stop caching further files."""
        buffer = io.BytesIO()
        np.save(buffer, feature_map)
        buffer.write(zlib.crc32(buffer.getvalue()).to_bytes(4, "little"))
        try:
            temporary_path.write_bytes(buffer.getvalue())
            temporary_path.replace(path)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._free_bytes = 0
            self._reserved_paths.discard(path)
            temporary_path.unlink(missing_ok=True)

    @torch.no_grad()
    def _encode(self, inputs: Tensor) -> np.ndarray:
        with create_autocast(self._segmenter.device, self._segmenter.precision):
            return self._network.encode(inputs)[0].half().cpu().contiguous().numpy()
