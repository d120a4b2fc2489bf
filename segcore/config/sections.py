"""The nested groups of settings: ``optimizer.*``, ``schedule.*``, ``loss.*`` and ``augment.*``."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from segcore.config.fields import BaseConfig, ComputedDefault, DecayRate, ImportPath, PositiveFraction, UnitInterval

ClassWeighting = Literal["none", "inverse-log", "inverse-root", "inverse-fourth-root", "median-frequency"]


class OptimizerSettings(BaseConfig):
    name: Literal["muon", "adam", "adamw", "rmsprop", "sgd"] = "muon"
    """The optimizer: `muon`, `adam`, `adamw`, `rmsprop` or `sgd`. `muon` updates the hidden convolution and linear
    weights with Muon. It uses AdamW for the first layer, the layers that the model's `get_classifier` returns, weights
    with fewer than 4 input or output channels (such as depthwise kernels), biases, normalization parameters, and an
    encoder that is trained at `encoder_lr`."""

    momentum: DecayRate = 0.9
    """The momentum of Muon and SGD, and β1 of Adam and AdamW. For RMSProp, it is the decay rate of the average squared
    gradient."""

    beta2: DecayRate = 0.999
    """The β2 of Adam and AdamW, including the AdamW that accompanies Muon."""

    weight_decay: Annotated[NonNegativeFloat | None, ComputedDefault("0.05 for Muon and AdamW, otherwise 0")] = None
    """The weight decay of parameters with more than one dimension. It is decoupled for Muon and AdamW, and an L2
    penalty for the other optimizers. The automatic plan raises the decoupled decay for small datasets."""

    adam_factor: PositiveFloat = 2
    """With Muon, the learning rate of the parameters that AdamW updates, as a multiple of `lr`."""

    band: PositiveInt = 128
    """Muon's block size. A layer whose output channel count is a multiple of it is orthogonalized in blocks of this
    many channels. Smaller blocks are faster to compute, but converge more slowly."""


class ScheduleSettings(BaseConfig):
    name: Literal["trapezoid", "constant", "exponential"] = "trapezoid"
    """The learning rate schedule: `trapezoid` (a linear warmup, a plateau and a linear decay to zero), `constant` or
    `exponential`."""

    warmup_steps: NonNegativeInt = 50
    """The number of warmup steps of the trapezoid schedule. It is capped at a tenth of the cycle."""

    decay_share: UnitInterval = 0.6
    """The fraction of each cycle during which the trapezoid schedule decays."""

    factor: PositiveFraction = 0.995
    """The factor by which the exponential schedule multiplies the learning rate at each interval."""

    every_epochs: PositiveFloat = 1
    """The interval of the exponential schedule, in epochs."""

    restarts: list[PositiveInt] = Field(default_factory=list)
    """The steps at which a new cycle of the schedule starts. Extending a finished run adds one."""

    restart_rate: PositiveFloat = 0.5
    """The peak learning rate of the trapezoid schedule in every cycle after the first, as a multiple of `lr`."""


class LossSettings(BaseConfig):
    class_weights: Annotated[ClassWeighting, ComputedDefault()] = "inverse-root"
    """The class weights of the cross-entropy, for a class with the fraction f of the training pixels: `inverse-root`
    (1 / √f), `inverse-fourth-root` (1 / ∜f), `inverse-log` (1 / ln(1.1 + f)), `median-frequency` or `none`."""

    keep_areas: Annotated[UnitInterval, ComputedDefault()] = 1.0
    """The strength of the correction for the bias of class weights. At 1, the predicted probabilities are unbiased. At
    0, the loss is ordinary weighted cross-entropy, which enlarges the predicted areas of rare classes."""

    least_share: PositiveFraction = 1e-3
    """The lower bound on a class's pixel fraction in the `inverse-root` and `inverse-fourth-root` weights."""

    dice: NonNegativeFloat = 1.0
    """The weight of the soft Dice loss, which is computed per image over the classes in that image."""

    false_positive_area: Annotated[NonNegativeFloat, ComputedDefault()] = 0.0
    """If positive, the Dice loss also penalizes the classes that a crop does not contain. Predicting this many pixels
    of such a class costs half as much as missing an object."""

    focal: NonNegativeFloat = 0.0
    """The focal loss exponent γ. Each pixel's cross-entropy is multiplied by (1 - p)^γ, where p is the probability of
    its true class."""

    tversky: NonNegativeFloat = 0.0
    """The weight of the soft Tversky loss, which is computed per image over the classes in that image."""

    tversky_misses: UnitInterval = 0.7
    """The weight β of false negatives in the Tversky loss. False positives have the weight 1 - β."""

    function: ImportPath | None = None
    """A custom loss, as `FILE.py:NAME`. It replaces the built-in loss, so the other `loss` settings are unused."""


class AugmentSettings(BaseConfig):
    scale_min: Annotated[PositiveFloat, ComputedDefault()] = 0.7
    """The minimum factor by which an image is scaled before cropping. Factors are sampled log-uniformly."""

    scale_max: Annotated[PositiveFloat, ComputedDefault()] = 1.1
    """The maximum factor by which an image is scaled before cropping."""

    unscaled_share: Annotated[UnitInterval, ComputedDefault()] = 0.0
    """The fraction of crops that skip random scaling and `augment.rotate`."""

    flip: Annotated[bool, ComputedDefault("`true`, unless flipping would turn one class into another")] = True
    """Whether to flip half of the crops horizontally."""

    flip_vertical: Annotated[bool, ComputedDefault()] = False
    """Whether to flip half of the crops vertically."""

    turn: Annotated[bool, ComputedDefault()] = False
    """Whether to rotate half of the crops by 90°."""

    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    """The maximum angle of random rotation in either direction, in degrees."""

    brightness: Annotated[UnitInterval, ComputedDefault()] = 0.25
    """The brightness jitter x. Pixel values are multiplied by a random factor from 1 - x to 1 + x."""

    saturation: UnitInterval = 0.25
    """The saturation jitter x, for a random factor from 1 - x to 1 + x. It applies only to three-band images."""

    contrast: Annotated[UnitInterval, ComputedDefault()] = 0.0
    """The contrast jitter x. Differences from the mean color are multiplied by a random factor from 1 - x to 1 + x."""

    colour: Annotated[UnitInterval, ComputedDefault()] = 0.0
    """The color jitter x. Each band is multiplied by a separate random factor from 1 - x to 1 + x."""

    blur: Annotated[float, Field(ge=0, le=20)] = 0.0
    """The maximum σ of the Gaussian blur that is applied to half of the crops, in pixels."""

    noise: UnitInterval = 0.0
    """The maximum σ of the Gaussian noise that is added to half of the crops, as a fraction of the white level."""

    function: ImportPath | None = None
    """A custom augmentation, as `FILE.py:NAME`. It runs after the built-in augmentations."""

    small_crop_share: Annotated[UnitInterval, ComputedDefault()] = 0.7
    """The fraction of the steps, at the start of each schedule cycle, that use smaller crops."""

    small_crop_side: PositiveFraction = 2 / 3
    """The side of the smaller crops, as a fraction of `crop`."""

    corner_crop_share: UnitInterval = 0.0
    """The fraction of the steps, at the end of each schedule cycle, that use only the four unscaled corner crops of
    each image."""

    object_crop_share: Annotated[UnitInterval, ComputedDefault()] = 0.0
    """The fraction of crops that are placed on a random object of a rare class. See `augment.rare_below`."""

    paste_share: UnitInterval = 0.0
    """The fraction of crops with copy-paste augmentation, which pastes the rare classes of another image at the same
    scale and vertical position."""

    rare_below: PositiveFloat = 1 / 3
    """The rarity threshold of object crops and copy-paste augmentation. A class is rare if its pixel fraction is below
    this value divided by the number of classes."""

    @model_validator(mode="after")
    def _validate_scale_range(self) -> Self:
        if self.scale_min > self.scale_max:
            raise ValueError(
                f"augment.scale_min={self.scale_min:g} must not exceed augment.scale_max={self.scale_max:g}"
            )
        return self
