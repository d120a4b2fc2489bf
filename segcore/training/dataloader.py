"""Builds one worker's batches ahead of time in threads. It forks no process and uses no shared memory."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import torch
from torch import Tensor

from segcore.data import sampler
from segcore.data.augmentation import Augmenter, CopyPasteSampler, CustomAugmentation
from segcore.data.dataset import Dataset
from segcore.data.object_sampling import ObjectSampler, compute_rare_class_mask
from segcore.data.sample_statistics import load_statistics
from segcore.models.base import EncoderFeatures
from segcore.runtime.environment import count_available_cpus
from segcore.runtime.threads import map_in_threads
from segcore.training.crop_features import FrameCrop
from segcore.training.device_features import DeviceFeatureCache
from segcore.training.distributed import ProcessGroup
from segcore.training.feature_cache import FeatureCache
from segcore.training.schedule import Schedule

CPU_LOADER_THREAD_COUNT = 2
GPU_LOADER_THREAD_COUNT = 6


class Batch(NamedTuple):
    """One worker's part of a global batch. The loader returns it in host memory, which is pinned for a GPU.

    Attributes:
        images: The scaled pixels, which are not yet normalized, shape ``[N, H, W, bands]``.
        masks: The uint8 class indices, shape ``[N, H, W]``.
        features: The cached encoder features of the crops, if the run has ``features=frames``.
    """

    images: Tensor
    masks: Tensor
    features: EncoderFeatures | None = None

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> "Batch":
        images, masks, *features = tensors
        return cls(images, masks, EncoderFeatures(*features) if features else None)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.images, self.masks, *(self.features or ())]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch.from_tensors([function(tensor) for tensor in self.tensors])

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def subsample_labels(self, stride: int, step: int) -> "Batch":
        """Keep one label of each ``stride`` × ``stride`` block. The offset within the block cycles with ``step``."""
        row_offset, column_offset = divmod(step % stride**2, stride)
        _, height, width = self.masks.shape
        masks = self.masks[:, row_offset::stride, column_offset::stride]
        return self._replace(masks=masks[:, : height // stride, : width // stride].contiguous())

    def split(self, count: int) -> list["Batch"]:
        """Split the batch into ``count`` micro-batches."""
        chunks = [tensor.tensor_split(count) for tensor in self.tensors]
        return [Batch.from_tensors(tensors) for tensors in zip(*chunks, strict=True)]


class BatchLoader:
    """Builds augmented batches from the train split. The seed, the step and the rank determine each batch.

    Args:
        dataset: The prepared dataset.
        schedule: The run's schedule, which has its config and the crop size of each step.
        mean: The per-band mean on a 0 to 1 scale. It fills the parts of a crop that lie outside its image.
        group: The workers that share each global batch.
        device: The training device.
        feature_cache: The source of each batch's ``features``, if the run uses cached encoder features.
        custom_augmentation: The user's ``augment.function``.
        get_window_size: A function from a crop size to the size that the feature windows are padded to.
    """

    def __init__(
        self,
        dataset: Dataset,
        schedule: Schedule,
        mean: Sequence[float],
        group: ProcessGroup,
        device: torch.device,
        feature_cache: FeatureCache | DeviceFeatureCache | None = None,
        custom_augmentation: CustomAugmentation | None = None,
        get_window_size: Callable[[tuple[int, int]], tuple[int, int]] | None = None,
    ) -> None:
        cv2.setNumThreads(1)  # The batches are already built in parallel.
        self.dataset = dataset
        self._schedule = schedule
        self._group = group
        self._device = device
        self._feature_cache = feature_cache
        self._get_window_size = get_window_size
        self._samples = dataset.get_split("train")

        config = schedule.config
        class_pixel_counts = dataset.manifest.get_split("train").pixels
        paste_sampler = CopyPasteSampler(self._samples, class_pixel_counts, config.augment.rare_below)
        fill_color = tuple(255 * value for value in mean)
        self._augmenter = Augmenter(config.augment, fill_color, paste_sampler, custom_augmentation)
        self._object_sampler = None
        if config.augment.object_crop_share:
            records = load_statistics(dataset.directory, dataset.manifest, "train").records
            is_rare = compute_rare_class_mask(class_pixel_counts, config.augment.rare_below)
            self._object_sampler = ObjectSampler(self._samples, records, is_rare)

    def iter_batches(self, start_step: int) -> Generator[Batch]:
        """Yield the batch of each step from ``start_step`` to the end of the schedule."""
        max_thread_count = GPU_LOADER_THREAD_COUNT if self._device.type == "cuda" else CPU_LOADER_THREAD_COUNT
        tasks = (partial(self.build_batch, step) for step in range(start_step, self._schedule.steps))
        return map_in_threads(tasks, min(count_available_cpus(), max_thread_count))

    def build_batch(self, step: int) -> Batch:
        config = self._schedule.config
        positions = sampler.get_batch_positions(step, config.batch_size, self._group.rank, self._group.world_size)
        crop_size = self._schedule.get_crop_size(step)
        use_corner_crops = self._schedule.should_use_corner_crops(step)
        pin_memory = self._device.type == "cuda"
        if pin_memory:
            torch.cuda.set_device(self._device)  # Pinning from a new thread would otherwise create a context on GPU 0.

        scaler = self.dataset.manifest.scaler
        image_dtype = getattr(torch, scaler.dtype.name)
        images = torch.empty(len(positions), *crop_size, scaler.band_count, dtype=image_dtype, pin_memory=pin_memory)
        masks = torch.empty(len(positions), *crop_size, dtype=torch.uint8, pin_memory=pin_memory)
        crops = []
        for position, image, mask in zip(positions, images.numpy(), masks.numpy(), strict=True):
            index, required_point = self._select_sample(position)
            sample = self._samples[index]
            rng = sampler.create_augmentation_rng(config.seed, position)
            warp = self._augmenter(
                sample, rng, image, mask, use_corner_crops, required_point
            )  # This fills both arrays.
            crops.append(FrameCrop(index, sample.image, warp))
        if self._feature_cache is None:
            return Batch(images, masks)

        min_size = self._get_window_size(crop_size) if self._get_window_size else (1, 1)
        features = self._feature_cache.select(crops, crop_size, min_size)
        if pin_memory:
            features = EncoderFeatures(features.maps.pin_memory(), features.crop_to_map.pin_memory())
        return Batch(images, masks, features)

    def _select_sample(self, position: int) -> tuple[int, tuple[int, int] | None]:
        """Return the index of the sample at ``position``, and the point that its crop must contain, if any."""
        config = self._schedule.config
        if self._object_sampler:
            # The draw is random, because a fixed pattern of positions could give all objects to one worker.
            rng = sampler.create_object_rng(config.seed, position)
            is_object_crop = rng.random() < config.augment.object_crop_share
            if is_object_crop and (location := self._object_sampler.sample_location(rng)):
                return location
        return sampler.get_sample_index(config.seed, position, len(self._samples)), None
