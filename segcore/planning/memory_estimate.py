"""Estimates a job's peak GPU memory without a GPU, by running its network on meta tensors."""

import math

import torch
from torch import Tensor

from segcore.inference.segmenter import MAX_UNTILED_INFERENCE_PIXELS
from segcore.models.base import CachedEncoderModel, SegmentationModel
from segcore.training.device_features import FEATURE_MEMORY_FRACTION
from segcore.training.job import Job, build_network

CONTEXT_BYTES = 1.5e9  # This covers the CUDA context and the workspaces of cuDNN and cuBLAS.
# These copies are the weights, the gradients, the optimizer state, and their backups while a CUDA graph is verified.
TRAINABLE_PARAMETER_COPY_COUNT = 10
FROZEN_PARAMETER_COPY_COUNT = 2
ACTIVATION_OVERHEAD = 1.5  # This factor on the saved activations accounts for gradients and fragmentation.
LOGIT_COPY_COUNT = 6  # The loss holds this many float32 tensors of the logits' size.
INFERENCE_COPY_COUNT = 4  # Inference holds this many tensors of the largest activation's size.


def estimate_gpu_bytes(job: Job) -> float:
    """Return a conservative estimate for one worker, or infinity if the network cannot run on meta tensors."""
    config = job.config
    images_per_pass = config.batch_size // config.accumulate
    try:
        network, activation_sizes = _trace_forward_pass(job, images_per_pass)
    except Exception:  # A custom model may read tensor values, which meta tensors do not have.
        return math.inf

    element_bytes = 4 if config.precision == "fp32" else 2
    activation_bytes = [element_bytes * size for size in activation_sizes]
    pixel_count = images_per_pass * math.prod(config.crop)
    logit_bytes = 4 * len(job.spec.classes) * pixel_count
    training_bytes = ACTIVATION_OVERHEAD * sum(activation_bytes) + LOGIT_COPY_COUNT * logit_bytes
    largest_tensor_bytes = max([*activation_bytes, logit_bytes])
    validation_bytes = INFERENCE_COPY_COUNT * largest_tensor_bytes * MAX_UNTILED_INFERENCE_PIXELS / pixel_count
    total_bytes = CONTEXT_BYTES + training_bytes + validation_bytes
    for parameter in network.parameters():
        copy_count = TRAINABLE_PARAMETER_COPY_COUNT if parameter.requires_grad else FROZEN_PARAMETER_COPY_COUNT
        total_bytes += copy_count * parameter.nbytes

    if isinstance(network, CachedEncoderModel) and config.features == "frames":
        feature_bytes = _estimate_feature_bytes(job, network)
        return max(total_bytes + feature_bytes, feature_bytes / FEATURE_MEMORY_FRACTION)
    return total_bytes


def _trace_forward_pass(job: Job, image_count: int) -> tuple[SegmentationModel, list[int]]:
    """Return the network on the meta device, and the element count of each activation that it saves for backward."""
    activations_by_id: dict[int, Tensor] = {}

    def record_activation(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            activations_by_id[id(tensor)] = tensor
        return tensor

    with torch.device("meta"), torch.autograd.graph.saved_tensors_hooks(record_activation, lambda tensor: tensor):
        network = build_network(job.spec, job.config, job.custom_code.get("model"), download=False)
        network(torch.empty(image_count, job.spec.scaler.band_count, *job.config.crop))
    return network, [tensor.numel() for tensor in activations_by_id.values()]


def _estimate_feature_bytes(job: Job, network: CachedEncoderModel) -> int:
    """Return the size of the 16-bit encoder features of all training images."""
    image_sizes = map(job.spec.resize_spec.get_output_size, job.manifest.get_split("train").shapes)
    position_count = sum(math.prod(network.get_map_size(size)) for size in image_sizes)
    return 2 * network.feature_channels * position_count
