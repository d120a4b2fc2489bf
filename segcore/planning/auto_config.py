"""The automatic plan, which derives the settings of ``model=auto`` and ``model=dino-unet`` from the data and hardware.

The plan never changes a setting that the user passed. A run stores the result, so these rules can change between
releases. docs/training.md summarizes them.
"""

import math
from dataclasses import replace
from typing import Any

from segcore.config.parsing import build_config
from segcore.config.schema import DURATION_SETTINGS, Config
from segcore.models.dino_unet import DEFAULT_ENCODER
from segcore.planning.cost_model import ENCODING_TIME_FRACTION, CostModel
from segcore.planning.dataset_statistics import DatasetStatistics
from segcore.planning.defaults import DEFAULT_WEIGHT_DECAYS
from segcore.planning.hardware import LARGE_ENCODER, Hardware
from segcore.training.device_features import FEATURE_MEMORY_FRACTION

# Automatic downscaling preserves these sizes, in pixels.
MIN_CLASS_WIDTH = 12
MIN_OBJECT_WIDTH = 1.5
MIN_RARE_OBJECT_WIDTH = 4
MIN_DOWNSCALED_SIDE = 360

THIN_CLASS_WIDTH = 5  # If a third of the classes are thinner than this, the full-resolution path is worth its time.

# The zoom is the factor by which an image is scaled before the encoder processes it.
MIN_ZOOM = 0.35
ACCEPTABLE_ZOOM = 0.7
PREFERRED_ZOOM = 1.5
MAX_ZOOM = 4
ZOOM_STEPS_PER_UNIT = 20  # The zoom is rounded to a multiple of 0.05.
MIN_ENCODER_INPUT_SIDE = 224

DEFAULT_ENCODING_BUDGET_PIXELS = 135e6  # This applies to a CPU run without `minutes`.
# Like ENCODING_TIME_FRACTION, these are fractions of the time that `minutes` leaves after startup.
UPSCALED_ENCODING_TIME_FRACTION = 0.2  # This limits optional work: upscaling, and the large encoder.
MAX_ENCODING_TIME_FRACTION = 0.8  # If whole images would take longer to encode, the run encodes crops instead.
FEATURE_BYTES_PER_PIXEL = 12  # This is per input pixel of the default encoder.

SMALL_DATASET_IMAGE_COUNT = 50
MIN_SUBSET_IMAGE_COUNT = 100
MAX_SUBSET_FRACTION = 0.8  # A larger subset saves too little time.

# These apply to datasets of rare objects.
OBJECT_CROP_FRACTION = 0.5
OBJECT_BATCH_SIZE_FACTOR = 2  # The crop area is divided by the same factor, so a step has as many pixels.
FALSE_POSITIVE_AREA = 10

LARGE_ENCODER_WINDOW = 560
LARGE_ENCODER_MIN_GPU_BYTES = 7e9
# These are the large encoder's time and feature size, relative to the default encoder's.
LARGE_ENCODER_TIME_FACTOR = 3.5
LARGE_ENCODER_BYTES_FACTOR = 2

MIN_STEPS_FOR_WIDTH_48 = 4000
MIN_STEPS_FOR_WIDTH_64 = 20_000
CROP_SIZE_MULTIPLE = 8
MIN_CPU_BATCH_SIZE = 4
MIN_GPU_BATCH_SIZE = 8

# These step counts are for a training split of CamVid's size. They scale with the fourth root of the pixel count.
REFERENCE_TRAIN_PIXELS = 64e6
REFERENCE_GPU_STEPS = 2000
REFERENCE_BF16_CPU_STEPS = 3000
REFERENCE_FP32_CPU_STEPS = 2500
MIN_STEP_SCALE = 0.4
MAX_STEP_SCALE = 4


def build_auto_config(config: Config, statistics: DatasetStatistics, hardware: Hardware) -> tuple[Config, list[str]]:
    """Return ``config`` completed by the automatic plan, and one line of explanation for each notable choice."""
    builder = AutoConfigBuilder(config, statistics, hardware)
    builder.choose_resolution()
    builder.choose_train_subset()
    builder.choose_decoder()
    builder.choose_zoom()
    builder.choose_encoder()
    builder.choose_regularization()
    builder.choose_crop_and_batch_size()
    builder.choose_augmentation()
    builder.choose_loss()
    builder.choose_steps()
    builder.choose_feature_mode()
    return build_config(builder.settings), builder.reasons


class AutoConfigBuilder:
    """Adds to the user's flat settings step by step. Each ``choose_*`` method may depend on the previous ones."""

    def __init__(self, config: Config, statistics: DatasetStatistics, hardware: Hardware) -> None:
        self.config = config
        self.statistics = statistics
        self.hardware = hardware
        self.settings = {key: value for key, value in config.to_explicit_dict().items() if value is not None}
        self.reasons: list[str] = []
        self.thinnest_class = min(statistics.class_widths, key=lambda name: statistics.class_widths[name])
        self.budget_seconds = 60 * (config.minutes or 0)
        self.cost_model = CostModel.from_hardware(hardware, self.budget_seconds)

    def set_defaults(self, defaults: dict[str, Any], reason: str | None = None) -> None:
        """Apply the ``defaults`` whose keys are not yet set, and record ``reason`` if there are any."""
        new_settings = {key: value for key, value in defaults.items() if key not in self.settings}
        self.settings |= new_settings
        if new_settings and reason:
            assignments = " ".join(f"{key}={str(value).lower()}" for key, value in new_settings.items())
            self.reasons.append(f"{assignments}: {reason}")

    def has_any_setting(self, *keys: str) -> bool:
        return any(key in self.settings for key in keys)

    @property
    def shrink(self) -> int:
        return self.settings.get("shrink", 1)

    @property
    def zoom(self) -> float:
        zoom = self.settings.get("model_args.zoom")
        return zoom if isinstance(zoom, int | float) else 1  # Building the model rejects any other type.

    @property
    def train_pixels(self) -> float:
        """The pixel count of the training images, after ``shrink``."""
        return self.statistics.train_pixels / self.shrink**2

    @property
    def total_pixels(self) -> float:
        """The pixel count of the training and validation images, after ``shrink``."""
        return (self.statistics.train_pixels + self.statistics.val_pixels) / self.shrink**2

    @property
    def encodable_pixels(self) -> float:
        """The pixel count that could be encoded within ``minutes`` if there were no steps, or 0 without ``minutes``."""
        available_seconds = self.cost_model.estimate_available_seconds(self.budget_seconds)
        return available_seconds * (self.hardware.encoding_rate or 0)

    def choose_resolution(self) -> None:
        statistics = self.statistics
        if statistics.is_resized or not statistics.thinnest_object:
            return
        class_width = statistics.class_widths[self.thinnest_class]
        _, object_width = statistics.thinnest_object
        min_object_width = MIN_RARE_OBJECT_WIDTH if statistics.rare_objects else MIN_OBJECT_WIDTH
        max_factor = min(
            class_width / MIN_CLASS_WIDTH, object_width / min_object_width, statistics.min_side / MIN_DOWNSCALED_SIDE
        )
        if max_factor >= 2:
            reason = f"the images are large, and {self.thinnest_class} is {class_width:.0f} pixels wide"
            self.set_defaults({"shrink": int(max_factor)}, reason)

    def choose_train_subset(self) -> None:
        """Use fewer images if ``minutes`` is short: fine features of a subset score higher than coarse ones of all."""
        if self.hardware.has_gpu or not self.encodable_pixels or self.config.setting_requiring_crops:
            return
        if self.has_any_setting("train_images", "model_args.zoom", "features"):
            return
        statistics = self.statistics
        if statistics.rare_objects:  # A subset would omit some of the few images that contain an object.
            return
        pixels_per_image = self.train_pixels / statistics.train_image_count
        val_pixels = self.total_pixels - self.train_pixels
        encoding_budget = ENCODING_TIME_FRACTION * self.encodable_pixels
        affordable_count = (encoding_budget / ACCEPTABLE_ZOOM**2 - val_pixels) / pixels_per_image
        min_count = max(val_pixels / pixels_per_image, statistics.min_image_count, MIN_SUBSET_IMAGE_COUNT)
        image_count = int(max(affordable_count, min_count))

        encoded_pixels = max(encoding_budget, (image_count * pixels_per_image + val_pixels) * MIN_ZOOM**2)
        fits_time = encoded_pixels <= MAX_ENCODING_TIME_FRACTION * self.encodable_pixels
        fits_cache = encoded_pixels <= statistics.cache_bytes / FEATURE_BYTES_PER_PIXEL
        if fits_time and fits_cache and image_count < MAX_SUBSET_FRACTION * statistics.train_image_count:
            reason = f"minutes is too short to encode all {statistics.train_image_count:,} images at a useful zoom"
            self.set_defaults({"train_images": image_count}, reason)
            train_pixels = statistics.train_pixels * image_count // statistics.train_image_count
            self.statistics = replace(statistics, train_image_count=image_count, train_pixels=train_pixels)

    def choose_decoder(self) -> None:
        if self.config.model == "auto":
            del self.settings["model"]
            reason = "pretrained DINOv2 features need the fewest labels and the least time"
            self.set_defaults({"model": "dino-unet"}, reason)

        steps = self._estimate_steps()
        if self.hardware.has_gpu or steps >= MIN_STEPS_FOR_WIDTH_48:
            width = 64 if self.hardware.has_gpu or steps >= MIN_STEPS_FOR_WIDTH_64 else 48
            self.set_defaults({"model_args.width": width}, "the run is long enough for a wider decoder")
        else:
            self.set_defaults({"model_args.width": 32})

        class_widths = [width / self.shrink for width in self.statistics.class_widths.values()]
        thin_class_count = sum(width < THIN_CLASS_WIDTH for width in class_widths)
        has_thin_rare_class = self.statistics.rare_objects and min(class_widths) < MIN_CLASS_WIDTH
        if 3 * thin_class_count >= len(class_widths) or has_thin_rare_class:
            reason = f"{self.thinnest_class} is only {min(class_widths):.0f} pixels wide"
            self.set_defaults({"model_args.fine": True}, reason)
        else:  # The value is stored explicitly, so that a run that uses this one as `init` inherits it.
            self.set_defaults({"model_args.fine": False})

    def choose_zoom(self) -> None:
        """Choose the largest affordable zoom. Up to ``PREFERRED_ZOOM``, finer features are the best use of time."""
        shorter_side = min(self.statistics.typical_size) / self.shrink
        base_zoom = min(max(MIN_ENCODER_INPUT_SIDE / shorter_side, 1), MAX_ZOOM)  # Only tiny images need more than 1.
        zoom = min(self._compute_affordable_zoom(base_zoom), max(base_zoom, PREFERRED_ZOOM))
        zoom = round(ZOOM_STEPS_PER_UNIT * max(zoom, MIN_ZOOM)) / ZOOM_STEPS_PER_UNIT
        reason = None
        if zoom < 1:
            reason = f"{self.total_pixels / 1e6:,.0f} million pixels would take too long to encode at full size"
        elif zoom > 1:
            reason = "finer features score higher, and there is time to compute them"
        self.set_defaults({"model_args.zoom": zoom}, reason)

    def _compute_affordable_zoom(self, base_zoom: float) -> float:
        if self.hardware.has_gpu:
            return math.inf
        if self.encodable_pixels:
            max_zoom = math.sqrt(ENCODING_TIME_FRACTION * self.encodable_pixels / self.total_pixels)
            max_upscaled_zoom = math.sqrt(UPSCALED_ENCODING_TIME_FRACTION * self.encodable_pixels / self.total_pixels)
            return min(max_zoom, max(base_zoom, max_upscaled_zoom))
        if self.config.setting_requiring_crops:
            return base_zoom
        return max(math.sqrt(DEFAULT_ENCODING_BUDGET_PIXELS / self.total_pixels), ACCEPTABLE_ZOOM * base_zoom)

    def choose_encoder(self) -> None:
        """Freeze the encoder, and choose the large one if the GPU has the memory and the time for it."""
        self.set_defaults({"encoder_lr": 0})
        is_encoder_fixed = self.config.init or self.has_any_setting("model_args.encoder", "model_args.pretrained")
        if is_encoder_fixed or self.config.encoder_lr or self.hardware.gpu_bytes < LARGE_ENCODER_MIN_GPU_BYTES:
            return
        cost_in_pixels = LARGE_ENCODER_TIME_FACTOR * self.total_pixels * self.zoom**2
        if self.config.minutes and cost_in_pixels > UPSCALED_ENCODING_TIME_FRACTION * self.encodable_pixels:
            return
        if license_name := self.hardware.get_large_encoder_license():
            self.set_defaults(
                {"model_args.encoder": LARGE_ENCODER, "model_args.window": LARGE_ENCODER_WINDOW},
                f"ViT-B (license {license_name}) scores higher than ViT-S, and the GPU has the memory and time for it",
            )
        else:
            self.set_defaults({"model_args.encoder": DEFAULT_ENCODER}, "the weights of ViT-B cannot be downloaded")

    def choose_regularization(self) -> None:
        rare_objects = self.statistics.rare_objects
        image_count = rare_objects.image_count if rare_objects else self.statistics.train_image_count
        if image_count > SMALL_DATASET_IMAGE_COUNT:
            return
        defaults = {"model_args.dropout": 0.6}
        if self.config.optimizer.name in DEFAULT_WEIGHT_DECAYS:  # Only these optimizers decouple the weight decay.
            defaults["optimizer.weight_decay"] = 0.3
        qualifier = " with objects" if rare_objects else ""
        self.set_defaults(defaults, f"the model would otherwise overfit {image_count} training images{qualifier}")

    def choose_crop_and_batch_size(self) -> None:
        pass_count = self.config.worker_range[1] * self.config.accumulate
        if self.hardware.has_gpu:
            max_crop_size = 336
            batch_size = max(MIN_GPU_BATCH_SIZE, 4 * pass_count)
            reason = "these are large enough to saturate a GPU"
        else:
            max_crop_size = 224 if self.config.setting_requiring_crops else 160
            batch_size = max(MIN_CPU_BATCH_SIZE, 2 * pass_count)
            reason = "on a CPU, many small steps converge fastest"
        sides = [min(max_crop_size, side / self.shrink) for side in self.statistics.typical_size]
        if self.statistics.rare_objects and not self.has_any_setting("crop", "batch_size"):
            sides = [side / math.sqrt(OBJECT_BATCH_SIZE_FACTOR) for side in sides]
            batch_size *= OBJECT_BATCH_SIZE_FACTOR
            reason = "more and smaller crops contain more objects per step"
        height, width = (math.ceil(side / CROP_SIZE_MULTIPLE) * CROP_SIZE_MULTIPLE for side in sides)
        self.set_defaults({"crop": f"{height}x{width}", "batch_size": batch_size}, reason)
        self.set_defaults({"augment.small_crop_share": 0})

    def choose_augmentation(self) -> None:
        statistics = self.statistics
        if rare_objects := statistics.rare_objects:
            reason = (
                f"objects occur in {rare_objects.image_count:,} of {rare_objects.total_image_count:,} training images "
                f"and cover {100 * rare_objects.pixel_fraction:.2g}% of the pixels, so random crops would miss them"
            )
            self.set_defaults({"augment.object_crop_share": OBJECT_CROP_FRACTION}, reason)
        if not self.has_any_setting("augment.scale_min", "augment.scale_max"):
            self.set_defaults({"augment.scale_min": 0.75, "augment.scale_max": 1.3, "augment.unscaled_share": 0.5})
        if statistics.band_count != 3:
            reason = f"images with {statistics.band_count} bands are measurements, whose absolute values matter"
            self.set_defaults({"augment.brightness": 0.1}, reason)

        if statistics.horizontal_asymmetry:
            self.set_defaults({"augment.flip": False}, statistics.horizontal_asymmetry)
        if statistics.vertical_asymmetry:
            self.set_defaults({"augment.flip_vertical": False}, statistics.vertical_asymmetry)
        is_symmetric = not (statistics.horizontal_asymmetry or statistics.vertical_asymmetry)
        allows_flips = self.settings.get("augment.flip", True) and self.settings.get("augment.flip_vertical", True)
        if is_symmetric and allows_flips:
            reason = "no class has a fixed horizontal or vertical position"
            self.set_defaults({"augment.flip_vertical": True, "augment.turn": True}, reason)

    def choose_loss(self) -> None:
        class_fractions = self.statistics.class_fractions
        rarest_class = min(class_fractions, key=lambda name: class_fractions[name])
        reason = f"{rarest_class} has {class_fractions[rarest_class]:.1%} of the pixels"
        self.set_defaults({"loss.class_weights": "inverse-fourth-root"}, reason)
        # These weights are mild, so they need only a partial bias correction.
        if self.settings["loss.class_weights"] == "inverse-fourth-root":
            self.set_defaults({"loss.keep_areas": 0.5})
        if self.statistics.rare_objects:
            reason = "a false alarm of a few pixels should cost about as much as a missed object"
            self.set_defaults({"loss.false_positive_area": FALSE_POSITIVE_AREA}, reason)

    def choose_steps(self) -> None:
        if self.has_any_setting(*DURATION_SETTINGS):
            return
        if self.hardware.has_gpu:
            device = "a GPU"
        else:
            device = "a CPU with bf16" if self.hardware.has_bf16 else "a CPU without bf16"
        reason = f"for {self.train_pixels / 1e6:,.1f} million pixels on {device}"
        self.set_defaults({"steps": int(self._estimate_steps())}, reason)

    def _estimate_steps(self) -> float:
        """Return the approximate number of steps for the user's ``steps``, ``epochs`` or ``minutes``, or a default."""
        config = self.config
        if config.minutes:
            return self.cost_model.estimate_steps(self.budget_seconds)
        if config.steps:
            return config.steps
        if config.epochs:
            batch_size = self.settings.get("batch_size", MIN_CPU_BATCH_SIZE)
            return config.epochs * self.statistics.train_image_count / batch_size
        if self.hardware.has_gpu:
            reference_steps = REFERENCE_GPU_STEPS
        else:
            reference_steps = REFERENCE_BF16_CPU_STEPS if self.hardware.has_bf16 else REFERENCE_FP32_CPU_STEPS
        scale = (self.train_pixels / REFERENCE_TRAIN_PIXELS) ** 0.25
        return round(reference_steps * min(max(scale, MIN_STEP_SCALE), MAX_STEP_SCALE), -2)

    def choose_feature_mode(self) -> None:
        config = build_config(self.settings)
        feature_bytes = self._estimate_feature_bytes()
        feature_size = f"{feature_bytes / 1e9:,.1f} GB"
        if config.setting_requiring_crops:
            mode = "crops"
            reason = f"{config.setting_requiring_crops} changes the encoder's input or weights at each step"
        elif not self._has_time_to_encode_all_images(config):
            mode = "crops"
            reason = "the run is too short to encode every image"
        elif feature_bytes <= FEATURE_MEMORY_FRACTION * self.hardware.gpu_bytes:
            mode = "frames"
            reason = f"the features are computed once, and take {feature_size} of GPU memory"
        elif feature_bytes <= self.statistics.cache_bytes:
            mode = "frames"
            reason = f"the features are computed once, and take {feature_size} of the cache"
        else:
            mode = "crops"
            reason = f"{feature_size} of features would exceed the cache limit"
        self.set_defaults({"features": mode}, reason)

    @property
    def uses_large_encoder(self) -> bool:
        return self.settings.get("model_args.encoder") == LARGE_ENCODER

    def _estimate_feature_bytes(self) -> float:
        # On a GPU, the validation images are encoded at each validation, so their features are not stored.
        pixel_count = self.train_pixels if self.hardware.has_gpu else self.total_pixels
        bytes_factor = LARGE_ENCODER_BYTES_FACTOR if self.uses_large_encoder else 1
        return pixel_count * self.zoom**2 * FEATURE_BYTES_PER_PIXEL * bytes_factor

    def _has_time_to_encode_all_images(self, config: Config) -> bool:
        if self.encodable_pixels:
            time_factor = LARGE_ENCODER_TIME_FACTOR if self.uses_large_encoder else 1
            cost_in_pixels = self.total_pixels * self.zoom**2 * time_factor
            return cost_in_pixels <= MAX_ENCODING_TIME_FRACTION * self.encodable_pixels
        assert config.crop
        pixels_per_step = config.batch_size * math.prod(config.crop)
        return self.train_pixels <= self._estimate_steps() * pixels_per_step
