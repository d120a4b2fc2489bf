"""The automatic plan of ``model=mobile-unet``. Its resolution, flips and loss follow the rules of ``dino-unet``."""

import math

from segcore.config.parsing import build_config
from segcore.config.schema import DURATION_SETTINGS, Config
from segcore.models.mobile_unet import MobileUNet
from segcore.planning.auto_config import MIN_STEP_SCALE, REFERENCE_TRAIN_PIXELS, AutoConfigBuilder
from segcore.planning.dataset_statistics import DatasetStatistics
from segcore.planning.hardware import Hardware

CPU_CROP_SIZE = 192
GPU_CROP_SIZE = 384
MIN_CPU_BATCH_SIZE = 4
MIN_GPU_BATCH_SIZE = 16

# These step counts are for REFERENCE_TRAIN_PIXELS. They scale with the fourth root of the pixel count.
REFERENCE_CPU_STEPS = 4000
REFERENCE_GPU_STEPS = 6000
MAX_STEP_SCALE = 3


def build_mobile_config(config: Config, statistics: DatasetStatistics, hardware: Hardware) -> tuple[Config, list[str]]:
    """Return ``config`` completed by the plan, and one line of explanation for each notable choice."""
    builder = _MobileConfigBuilder(config, statistics, hardware)
    builder.choose_resolution()
    builder.choose_precision()
    builder.choose_crop_and_batch_size()
    builder.choose_augmentation()
    builder.choose_color_jitter()
    builder.choose_loss()
    builder.choose_steps()
    return build_config(builder.settings), builder.reasons


class _MobileConfigBuilder(AutoConfigBuilder):
    def choose_precision(self) -> None:
        if self.config.precision == "auto" and self.hardware.has_bf16:
            self.settings.pop("precision", None)
            self.set_defaults({"precision": "fp32"}, "on a CPU, this model's narrow convolutions are slower in bf16")

    def choose_crop_and_batch_size(self) -> None:
        pass_count = self.config.worker_range[1] * self.config.accumulate
        if self.hardware.has_gpu:
            max_crop_size = GPU_CROP_SIZE
            batch_size = max(MIN_GPU_BATCH_SIZE, 8 * pass_count)
            reason = "a small model needs large batches to saturate a GPU"
        else:
            max_crop_size = CPU_CROP_SIZE
            batch_size = max(MIN_CPU_BATCH_SIZE, 2 * pass_count)
            reason = "on a CPU, many small steps converge fastest"
        multiple = MobileUNet.size_multiple
        height, width = (
            min(max_crop_size, math.ceil(side / self.shrink / multiple) * multiple)
            for side in self.statistics.typical_size
        )
        self.set_defaults({"crop": f"{height}x{width}", "batch_size": batch_size}, reason)
        self.set_defaults({"augment.small_crop_share": 0})

    def choose_color_jitter(self) -> None:
        """Add color jitter for RGB images. Other bands are measurements, whose absolute values matter."""
        if self.statistics.band_count == 3:
            self.set_defaults({"augment.contrast": 0.2, "augment.colour": 0.1})

    def choose_steps(self) -> None:
        if self.has_any_setting(*DURATION_SETTINGS):
            return
        reference_steps = REFERENCE_GPU_STEPS if self.hardware.has_gpu else REFERENCE_CPU_STEPS
        scale = (self.train_pixels / REFERENCE_TRAIN_PIXELS) ** 0.25
        steps = int(round(reference_steps * min(max(scale, MIN_STEP_SCALE), MAX_STEP_SCALE), -2))
        device = "a GPU" if self.hardware.has_gpu else "a CPU"
        self.set_defaults({"steps": steps}, f"for {self.train_pixels / 1e6:,.1f} million pixels on {device}")
