"""The schema of a run's settings, and access to them by dotted name. ``--help`` and the docs are generated from it."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from segcore.config.fields import BaseConfig, ComputedDefault, PositiveFraction, SettingCategory, Size
from segcore.config.sections import AugmentSettings, LossSettings, OptimizerSettings, ScheduleSettings

# The automatic plan chooses the settings of these models.
AUTO_CONFIGURED_MODELS = ("auto", "dino-unet", "mobile-unet")
DURATION_SETTINGS = ("steps", "epochs", "minutes")
MAX_IMAGES_PER_PASS = 4096
MAX_NAME_LENGTH = 150

SOURCE = SettingCategory.SOURCE
AFFECTS_SCORES = SettingCategory.AFFECTS_SCORES
OPERATIONAL = SettingCategory.OPERATIONAL


class Config(BaseConfig):
    """The settings of one run, before ``ResolvedConfig`` fills in the computed defaults.

    A field without a ``SettingCategory`` annotation is immutable: it cannot change when the run resumes.
    """

    data: Annotated[str, SOURCE] = "demo"
    """The dataset: a directory of prepared shards, a directory or archive of raw data, `camvid` or `demo`."""

    classes: Annotated[str | None, SOURCE] = None
    """The class table that maps the mask values or colors of raw data to class names."""

    init: Annotated[str | None, SOURCE] = None
    """A run directory or a checkpoint file whose weights initialize the model."""

    model: str = "auto"
    """The model: `auto`, a name that `segcore models` lists, `smp/ARCHITECTURE/ENCODER`, or a custom model as
    `FILE.py:NAME`."""

    model_args: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of the model's constructor. Set each one as `model_args.NAME=VALUE`."""

    resize: Annotated[Size | None, ComputedDefault("the dataset's `--resize`, if any")] = None
    """The size, as `HEIGHTxWIDTH`, that every image is resized to in training and prediction."""

    shrink: Annotated[int, Field(ge=1, le=64), ComputedDefault()] = 1
    """The integer factor by which both sides of every image are downscaled in training and prediction."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed of weight initialization, sample order, augmentation and dropout."""

    folds: Annotated[int | None, Field(ge=2, le=100)] = None
    """The number of cross-validation folds that the pooled training and validation splits are divided into."""

    fold: NonNegativeInt | None = None
    """The zero-based index of the fold that is used for validation. A sweep trains one run for each fold."""

    stratify_folds: bool = True
    """Whether to distribute each class over the folds, and to keep flipped or recompressed copies of an image in one
    fold."""

    train_images: Annotated[PositiveInt | None, ComputedDefault("all, or automatic")] = None
    """The number of training images to use. The subset is the same for every seed."""

    steps: Annotated[PositiveInt | None, ComputedDefault("30 epochs and at least 1,500 steps, or automatic")] = None
    """The length of the run in optimizer steps. It can be raised to extend a run."""

    epochs: PositiveFloat | None = None
    """The length of the run in epochs, as an alternative to `steps`."""

    minutes: Annotated[float | None, Field(gt=0, le=1e5)] = None
    """The length of the run in minutes of wall-clock time, as an alternative to `steps`. It is converted to `steps`
    once, from the measured step time."""

    batch_size: Annotated[int, Field(gt=0, le=65_536), ComputedDefault()] = 8
    """The global batch size, which is divided among the workers."""

    crop: Annotated[Size | None, ComputedDefault("half the shorter image side, from 96 to 512, or automatic")] = None
    """The size of the training crops in pixels, as one side such as `224`, or as `HEIGHTxWIDTH`."""

    lr: Annotated[PositiveFloat | None, ComputedDefault("4e-3 for Muon, 2e-2 for SGD, otherwise 1e-3")] = None
    """The peak learning rate. The default is divided by 4 if the `init` model already has all the dataset's classes."""

    encoder_lr: Annotated[NonNegativeFloat | None, ComputedDefault("0 for `dino-unet`, otherwise `lr`")] = None
    """The learning rate of a pretrained encoder. A value of 0 freezes the encoder."""

    features: Annotated[Literal["frames", "crops"] | None, ComputedDefault("automatic")] = None
    """How `dino-unet` computes encoder features. `frames` encodes each whole image once and caches the result. `crops`
    encodes the crops at every step."""

    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    loss: LossSettings = LossSettings()
    augment: AugmentSettings = AugmentSettings()

    workers: Annotated[str, AFFECTS_SCORES] = "1"
    """The number of data-parallel workers, or an elastic range such as `2:8`."""

    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], AFFECTS_SCORES] = "auto"
    """The compute precision: `fp32`, `bf16`, `fp16` or `auto`. `auto` selects `bf16` if the device supports it, and
    otherwise `fp16` on a GPU and `fp32` on a CPU."""

    accumulate: Annotated[PositiveInt, AFFECTS_SCORES] = 1
    """The number of gradient accumulation passes per step. BatchNorm normalizes each pass separately."""

    sync_batchnorm: Annotated[
        bool | None, AFFECTS_SCORES, ComputedDefault("`true` if a GPU has fewer than 8 images per pass")
    ] = None
    """Whether to compute BatchNorm statistics over the images of all GPUs. It has no effect on CPUs."""

    settle_statistics: Annotated[bool, AFFECTS_SCORES] = True
    """Whether to recalibrate the BatchNorm statistics without dropout before each validation. It applies if a BatchNorm
    layer follows a dropout layer, as in the dense models, and does not affect the trained parameters."""

    settle_batches: Annotated[PositiveInt, AFFECTS_SCORES] = 32
    """The number of recent training batches that `settle_statistics` uses."""

    name: Annotated[str | None, OPERATIONAL, ComputedDefault("a unique name")] = None
    """The name of the run's directory in `storage`. The name of an existing run resumes that run."""

    storage: Annotated[str, OPERATIONAL] = "runs"
    """The local directory or `s3://` prefix that contains the runs. With several machines, it must be on S3 or on a
    shared disk."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), OPERATIONAL] = "auto"
    """The device: `auto`, `cpu`, `cuda` or, without Ray, `cuda:N`."""

    gpus: Annotated[PositiveFraction | None, OPERATIONAL, ComputedDefault("1, or less for small sweep trials")] = None
    """The fraction of a GPU that each worker reserves."""

    cpus: Annotated[PositiveFloat | None, OPERATIONAL, ComputedDefault("the cores divided evenly")] = None
    """The number of CPU cores that each Ray worker reserves."""

    compile: Annotated[
        bool | None, OPERATIONAL, ComputedDefault("`true` on a GPU if the measured step time predicts a net gain")
    ] = None
    """Whether to compile the model with `torch.compile`."""

    cuda_graph: Annotated[bool, OPERATIONAL] = True
    """Whether to capture the training step as a CUDA graph and replay it. It applies to a single worker on a GPU."""

    save_memory: Annotated[bool, OPERATIONAL] = False
    """Whether a dense model uses activation checkpointing, which recomputes each layer in the backward pass."""

    validate_every: Annotated[PositiveInt | None, OPERATIONAL, ComputedDefault("4 to 50 validations per run")] = None
    """The number of steps between validations."""

    score_train: Annotated[bool, OPERATIONAL, ComputedDefault("`false`, but `true` in a sweep")] = False
    """Whether to also score the final weights on the whole training split."""

    checkpoint_seconds: Annotated[PositiveFloat, OPERATIONAL] = 120
    """The number of seconds between checkpoints. A checkpoint is also saved at each validation."""

    cache_gb: Annotated[NonNegativeFloat | None, OPERATIONAL, ComputedDefault("80% of the free disk space")] = None
    """The size limit of the node cache, in GB."""

    max_failures: Annotated[NonNegativeInt, OPERATIONAL] = 5
    """The maximum number of times that a run on Ray restarts after losing a worker."""

    track: Annotated[bool, OPERATIONAL] = True
    """Whether to log the run to MLflow."""

    experiment: Annotated[str, Field(min_length=1, max_length=200), OPERATIONAL] = "segcore"
    """The name of the MLflow experiment."""

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str | None) -> str | None:
        if name is None:
            return None
        if len(name) > MAX_NAME_LENGTH or not re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]*", name):
            raise ValueError(
                f"expected one directory name of up to {MAX_NAME_LENGTH} characters, with no slash and no leading dot"
            )
        return name

    @field_validator("workers")
    @classmethod
    def _validate_workers(cls, workers: str) -> str:
        match = re.fullmatch(r"([1-9]\d*)(?::([1-9]\d*))?", workers)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError("expected a number of workers, such as 4, or an elastic range, such as 2:8")
        return workers

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        durations = [f"{key}={getattr(self, key)}" for key in DURATION_SETTINGS if getattr(self, key)]
        if len(durations) > 1:
            raise ValueError(f"Set {durations[0]} or {durations[1]}, not both")
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise ValueError(f"fold={self.fold} requires folds to be greater than {self.fold}")
        if self.shrink > 1 and self.resize:
            raise ValueError(f"shrink={self.shrink} cannot be combined with resize")
        if self.features == "frames" and self.setting_requiring_crops:
            raise ValueError(f"features=frames cannot be combined with {self.setting_requiring_crops}")
        return self

    @model_validator(mode="after")
    def _validate_batch_size(self) -> Self:
        min_workers, max_workers = self.worker_range
        images_per_pass = self.batch_size // (min_workers * self.accumulate)
        if images_per_pass > MAX_IMAGES_PER_PASS:
            raise ValueError(
                f"batch_size={self.batch_size} gives a worker {images_per_pass:,} images in one pass, and the limit is "
                f"{MAX_IMAGES_PER_PASS:,}. Lower batch_size, or raise accumulate"
            )
        is_automatic = self.model in AUTO_CONFIGURED_MODELS and "batch_size" not in self.model_fields_set
        if not is_automatic and self.batch_size < max_workers * self.accumulate:
            raise ValueError(
                f"batch_size={self.batch_size} is the global batch size, and is too small for workers={self.workers} "
                f"with accumulate={self.accumulate}: every pass on every worker needs at least one image"
            )
        return self

    @property
    def setting_requiring_crops(self) -> str | None:
        """The name of a setting that rules out cached encoder features, or None if there is none."""
        if self.encoder_lr:
            return "encoder_lr"
        if self.augment.paste_share:
            return "augment.paste_share"
        if self.augment.function:
            return "augment.function"
        return None

    @property
    def worker_range(self) -> tuple[int, int]:
        """The minimum and maximum number of workers."""
        counts = [int(count) for count in self.workers.split(":")]
        return counts[0], counts[-1]

    def to_flat_dict(self, *categories: SettingCategory) -> dict[str, Any]:
        """Return the settings in ``categories`` (by default, all) by dotted name, as ``build_config`` accepts them."""
        settings = flatten_settings(self.model_dump())
        for key in ("crop", "resize"):
            if settings[key]:
                height, width = settings[key]
                settings[key] = f"{height}x{width}"
        return filter_by_category(settings, *categories) if categories else settings

    def to_explicit_dict(self, *categories: SettingCategory) -> dict[str, Any]:
        """Return ``to_flat_dict``, but with None for each unset setting that has a computed default."""
        explicit_settings = flatten_settings(self.model_dump(exclude_unset=True))
        return {
            key: None if has_computed_default(key) and key not in explicit_settings else value
            for key, value in self.to_flat_dict(*categories).items()
        }


class ResolvedConfig(Config):
    """A config whose computed defaults have been filled in by ``planning.defaults``.

    While ``minutes`` is set, ``steps`` and ``validate_every`` are placeholders that ``Job.with_steps`` replaces.
    """

    steps: int
    crop: tuple[int, int]
    lr: float
    validate_every: int

    @classmethod
    def from_config(cls, config: Config, **resolved_values: Any) -> "ResolvedConfig":
        """Return ``config`` updated with ``resolved_values``, without validating it again."""
        fields_set = config.model_fields_set | resolved_values.keys()
        return cls.model_construct(fields_set, **dict(config) | resolved_values)


@dataclass(frozen=True)
class SettingMetadata:
    category: SettingCategory
    description: str
    computed_default: ComputedDefault | None


@cache
def get_setting_metadata() -> dict[str, SettingMetadata]:
    """Return the metadata of every setting, by dotted name."""
    return dict(_iter_setting_metadata(Config, prefix=""))


def _iter_setting_metadata(section: type[BaseConfig], prefix: str) -> Iterator[tuple[str, SettingMetadata]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseConfig):
            yield from _iter_setting_metadata(type(field.default), f"{prefix}{name}.")
            continue
        annotations_by_type = {type(annotation): annotation for annotation in field.metadata}
        metadata = SettingMetadata(
            category=annotations_by_type.get(SettingCategory, SettingCategory.IMMUTABLE),
            description=(field.description or "").replace("\n", " "),
            computed_default=annotations_by_type.get(ComputedDefault),
        )
        yield prefix + name, metadata


def has_computed_default(key: str) -> bool:
    metadata = get_setting_metadata().get(key)
    return metadata is not None and metadata.computed_default is not None


def get_setting_category(key: str) -> SettingCategory:
    if key.startswith("model_args."):
        key = "model_args"
    return get_setting_metadata()[key].category


def filter_by_category(settings: Mapping[str, Any], *categories: SettingCategory) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if get_setting_category(key) in categories}


def flatten_settings(settings: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested ``settings`` by dotted name, with path objects converted to strings and shorthands expanded.

    The shorthand ``optimizer=adam`` means ``optimizer.name=adam``, and likewise for ``schedule``. The shorthand
    ``loss=custom.py:Loss`` means ``loss.function=custom.py:Loss``, and likewise for ``augment``.
    """
    flat_settings: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat_settings |= flatten_settings(value, f"{prefix}{key}.")
        elif not prefix and key in ("optimizer", "schedule"):
            flat_settings[f"{key}.name"] = value
        elif not prefix and key in ("loss", "augment"):
            flat_settings[f"{key}.function"] = value
        else:
            flat_settings[f"{prefix}{key}"] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return flat_settings
