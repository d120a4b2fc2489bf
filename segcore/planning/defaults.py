"""Computes the defaults that depend on the dataset, the optimizer or the ``init`` run.

A run stores its resolved settings and resumes from them, so these rules can change between releases.
"""

import math
from collections.abc import Mapping
from typing import Any

from segcore.config.schema import Config, ResolvedConfig
from segcore.data.manifest import Manifest
from segcore.errors import UserError

DEFAULT_LEARNING_RATES = {"muon": 4e-3, "adamw": 1e-3, "adam": 1e-3, "rmsprop": 1e-3, "sgd": 2e-2}
DEFAULT_WEIGHT_DECAYS = {"muon": 0.05, "adamw": 0.05}  # Optimizers without decoupled weight decay default to 0.
FINE_TUNING_LR_FACTOR = 0.25
DEFAULT_EPOCHS = 30
MIN_DEFAULT_STEPS = 1500
PLACEHOLDER_STEPS = 10**7  # A run with `minutes` has this length until its step time has been measured.

CROP_SIZE_MULTIPLE = 32
MIN_DEFAULT_CROP_SIZE = 96
MAX_DEFAULT_CROP_SIZE = 512

TARGET_VALIDATION_INTERVAL = 500
MIN_VALIDATION_COUNT = 4
MAX_VALIDATION_COUNT = 50


def get_inherited_settings(init_settings: Mapping[str, Any], model: str | None) -> dict[str, Any]:
    """Return the settings that a new run inherits from its ``init`` run. ``model`` is None if the user named none."""
    inherited = {key: init_settings[key] for key in ("crop", "batch_size", "resize", "shrink")}
    if model in (None, init_settings["model"]):
        inherited |= {key: value for key, value in init_settings.items() if key.startswith("model")}
    return inherited


def get_default_crop_size(shorter_side: float) -> int:
    """Return half of ``shorter_side``, as a multiple of 32 from 96 to 512. A smaller image fits in the crop whole."""
    half_side = round(shorter_side / 2 / CROP_SIZE_MULTIPLE) * CROP_SIZE_MULTIPLE
    padded_side = math.ceil(shorter_side / CROP_SIZE_MULTIPLE) * CROP_SIZE_MULTIPLE
    min_size = min(MIN_DEFAULT_CROP_SIZE, padded_side)
    return min(max(half_side, min_size), MAX_DEFAULT_CROP_SIZE)


def get_validation_count(steps: int) -> int:
    """Return the default number of validations in a run of ``steps`` steps."""
    return min(max(steps // TARGET_VALIDATION_INTERVAL, MIN_VALIDATION_COUNT), MAX_VALIDATION_COUNT)


def fill_defaults(config: Config, manifest: Manifest, is_fine_tuning: bool = False) -> ResolvedConfig:
    """Return ``config`` with its length, image sizes, learning rate, weight decay and validation interval resolved.

    Args:
        config: The settings. Those that have a value keep it.
        manifest: The manifest of the run's dataset.
        is_fine_tuning: Whether the ``init`` model already has all the dataset's classes, which lowers the default
            learning rate. New classes are learned faster at the full rate.

    Raises:
        UserError: If ``shrink`` is set for a dataset that was resized when it was prepared.
    """
    train = manifest.with_pseudo_labels().get_split("train")
    resize = config.resize or manifest.resize
    if resize and config.shrink > 1:
        raise UserError(f"shrink={config.shrink} cannot be used, because this dataset was prepared with --resize.")
    shorter_side = min(resize) if resize else train.median_shorter_side / config.shrink
    crop_size = get_default_crop_size(shorter_side)

    optimizer = config.optimizer
    if optimizer.weight_decay is None:
        optimizer = optimizer.model_copy(update={"weight_decay": DEFAULT_WEIGHT_DECAYS.get(optimizer.name, 0.0)})
    lr = DEFAULT_LEARNING_RATES[optimizer.name]
    if is_fine_tuning:
        lr *= FINE_TUNING_LR_FACTOR

    steps = _resolve_steps(config, train.images)
    validate_every = PLACEHOLDER_STEPS if config.minutes else math.ceil(steps / get_validation_count(steps))
    return ResolvedConfig.from_config(
        config,
        score_train=config.score_train and not manifest.pseudo_labels,  # Pseudo-labels must never be scored.
        steps=steps,
        epochs=None,
        resize=resize,
        crop=config.crop or (crop_size, crop_size),
        lr=config.lr or lr,
        optimizer=optimizer,
        validate_every=config.validate_every or validate_every,
    )


def _resolve_steps(config: Config, train_image_count: int) -> int:
    steps_per_epoch = train_image_count / config.batch_size
    if config.minutes:
        return PLACEHOLDER_STEPS
    if config.epochs:
        return math.ceil(config.epochs * steps_per_epoch)
    return config.steps or max(MIN_DEFAULT_STEPS, math.ceil(DEFAULT_EPOCHS * steps_per_epoch))
