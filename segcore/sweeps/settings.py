"""Functions that compare, name and serialize the flat settings of trials."""

from collections.abc import Mapping, Sequence
from typing import Any

from segcore.config.fields import SettingCategory
from segcore.config.schema import AUTO_CONFIGURED_MODELS, Config
from segcore.runs.sweep import REPLICATE_KEYS

Settings = dict[str, Any]  # The keys are dotted names, such as "optimizer.name".
DEFAULT_SETTINGS = Config().to_flat_dict()


def omit_keys(settings: Mapping[str, Any], *keys: str) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def get_trial_settings(config: Config) -> Settings:
    """Return every setting that affects a trial's scores. Those left to the automatic plan are None."""
    categories = (SettingCategory.SOURCE, SettingCategory.IMMUTABLE, SettingCategory.AFFECTS_SCORES)
    if config.model in AUTO_CONFIGURED_MODELS:
        return config.to_explicit_dict(*categories)
    return config.to_flat_dict(*categories)


def find_varying_keys(all_settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values differ among ``all_settings``. None counts as the setting's default."""
    all_filled = [
        {key: DEFAULT_SETTINGS.get(key) if value is None else value for key, value in settings.items()}
        for settings in all_settings
    ]
    keys = dict.fromkeys(key for filled in all_filled for key in filled)
    return [key for key in keys if any(filled.get(key) != all_filled[0].get(key) for filled in all_filled)]


def format_group_name(settings: Mapping[str, Any], varying_keys: Sequence[str]) -> str:
    """Return a name such as ``unet lr=0.001``, or the model's name if only the seed and the fold vary."""
    parts = []
    for key in varying_keys:
        value = settings.get(key)
        if value is None or key in REPLICATE_KEYS:
            continue
        text = f"{value:g}" if isinstance(value, float) else str(value)
        short_key = key.removeprefix("model_args.").removesuffix(".name")
        parts.append(text if key == "model" else f"{short_key}={text}")
    return " ".join(parts) or str(settings["model"])
