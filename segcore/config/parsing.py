"""Converts presets, YAML files and ``key=value`` arguments to a validated ``Config``."""

import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from segcore.config.schema import (
    DURATION_SETTINGS,
    Config,
    flatten_settings,
    get_setting_metadata,
    has_computed_default,
)
from segcore.config.user_code import CUSTOM_CODE_SETTINGS
from segcore.errors import UserError, format_list, format_suggestion
from segcore.storage import parse_storage_path

PRESET_DIRECTORY = Path(__file__).parents[1] / "presets"
MAX_FILE_BYTES = 1 << 20

# The command-line values of these settings are strings, and are not parsed as YAML.
_STRING_SETTINGS = {
    "name",
    "data",
    "classes",
    "storage",
    "init",
    "experiment",
    "loss",
    "augment",
    *CUSTOM_CODE_SETTINGS,
}
_YAML_SCALAR_PATTERNS = {
    "null": r"null|Null|NULL|~|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
}


class _SettingsYamlLoader(yaml.SafeLoader):
    """A YAML loader that rejects aliases and duplicate keys.

    Unlike in YAML 1.1, ``1e-3`` is a float, while ``2:8``, ``007`` and dates are strings.
    """

    yaml_implicit_resolvers = {}  # noqa: RUF012

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # Nested aliases grow exponentially when they are flattened.
            raise yaml.MarkedYAMLError(problem="aliases are not supported", problem_mark=self.peek_event().start_mark)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key_node, _ in node.value:
            key = str(key_node.value)
            if key in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key} is set twice", problem_mark=key_node.start_mark)
            seen_keys.add(key)
        return super().construct_mapping(node, deep)


for _tag, _pattern in _YAML_SCALAR_PATTERNS.items():
    _SettingsYamlLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def parse_value(key: str, text: str) -> Any:
    """Return the value of the command-line argument ``key=text``. Raise ``UserError`` if it is not valid YAML."""
    if key in _STRING_SETTINGS:
        return None if text == "null" else text
    try:
        return yaml.load(text, _SettingsYamlLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read the value of {key}={text[:200]}: it is not valid YAML.") from error


def parse_setting_arguments(arguments: Iterable[str]) -> tuple[str | None, dict[str, str]]:
    """Return the leading preset or YAML file, if any, and the unparsed value of each ``key=value`` argument."""
    base = None
    texts_by_key = {}
    for index, argument in enumerate(arguments):
        key, separator, text = argument.partition("=")
        if separator:
            texts_by_key[key] = text
        elif index == 0:
            base = argument
        else:
            raise UserError(
                f"Expected key=value, got {argument!r}. A preset or a YAML file must be the first argument."
            )
    return base, texts_by_key


def _list_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(PRESET_DIRECTORY.glob("*.yaml"))}


def get_preset_name(base: str | os.PathLike[str] | None) -> str | None:
    """Return ``base`` if it names a preset. Unlike the user's YAML file, a preset can change between releases."""
    return str(base) if str(base) in _list_presets() else None


def read_base_settings(base: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Return the flat settings of the preset or YAML file ``base``, including the ``sweep.*`` keys.

    Raises:
        UserError: If ``base`` does not exist, is too large, or is not one YAML mapping.
    """
    if base is None:
        return {}
    presets = _list_presets()
    path = parse_storage_path(presets.get(str(base), base))
    if not path.is_file():
        raise UserError(f"{base} is neither a preset nor a file. {format_suggestion(str(base), presets)}")
    content = path.read(0, MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{base} is over 1 MB, which is too large for a settings file.")
    try:
        documents = list(yaml.load_all(io.BytesIO(content), _SettingsYamlLoader))
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{base} is not valid YAML: {' '.join(str(error).split())}") from error
    documents = [document for document in documents if document is not None]
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise UserError(f"{base} must contain one YAML mapping, with `key: value` lines.")
    settings = documents[0]
    if path.name == "config.yaml":  # Runs of formats 1 and 2 wrote this removed setting to their config.yaml.
        settings.pop("revision", None)
    return flatten_settings(settings)


def read_settings(base: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flat settings of one run: those of the preset or YAML file ``base``, updated with ``overrides``.

    Raises:
        UserError: If ``base`` cannot be read, or if a key is not a setting.
    """
    base_settings = {key: value for key, value in read_base_settings(base).items() if not key.startswith("sweep.")}
    settings = merge_settings(base_settings, flatten_settings(overrides))
    raise_setting_errors(describe_unknown_keys(settings))
    return settings


def load_config(base: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Config:
    """Return the validated config for the result of ``read_settings``."""
    return build_config(read_settings(base, overrides))


def build_config(settings: Mapping[str, Any]) -> Config:
    """Validate flat or nested ``settings``. A value of None requests the computed default, if the setting has one.

    Raises:
        UserError: If any settings are unknown or invalid. The message lists all of them.
    """
    nested_settings: dict[str, Any] = {}
    error_messages = []
    for key, value in flatten_settings(settings).items():
        section, separator, field_name = key.partition(".")
        if unknown_key_messages := describe_unknown_keys([key]):
            error_messages += unknown_key_messages
        elif value is None and has_computed_default(key):
            continue
        elif separator:
            nested_settings.setdefault(section, {})[field_name] = value
        else:
            nested_settings[key] = value
    try:
        config = Config(**nested_settings)
    except ValidationError as error:
        error_messages += map(_format_validation_error, error.errors())
    raise_setting_errors(error_messages)
    return config


def _format_validation_error(details: Mapping[str, Any]) -> str:
    message = details["msg"].removeprefix("Value error, ")
    if isinstance(details["input"], dict):  # The messages of model validators already name their settings.
        return message
    key = ".".join(map(str, details["loc"]))
    return f"{key}={details['input']}: {message}"


def describe_unknown_keys(keys: Iterable[str]) -> list[str]:
    """Return an error message, with a suggestion, for each key that is not a setting."""
    known_keys = [key for key in get_setting_metadata() if key != "model_args"]
    keys_by_field_name = {key.rpartition(".")[2]: key for key in known_keys}
    return [
        f"There is no setting {key}. {format_suggestion(keys_by_field_name.get(key, key), known_keys)}"
        for key in keys
        if key not in known_keys and not key.startswith("model_args.")
    ]


def raise_setting_errors(error_messages: list[str]) -> None:
    """Raise one ``UserError`` that includes all ``error_messages``, if there are any."""
    if len(error_messages) == 1:
        raise UserError(error_messages[0])
    if error_messages:
        raise UserError(f"These settings are invalid:{format_list(error_messages)}")


def get_overridden_keys(keys: Iterable[str]) -> set[str]:
    """Return the settings that ``keys`` override. Any one of ``DURATION_SETTINGS`` overrides all of them."""
    overridden_keys = set(keys)
    if not overridden_keys.isdisjoint(DURATION_SETTINGS):
        overridden_keys.update(DURATION_SETTINGS)
    return overridden_keys


def merge_settings(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return flat ``settings`` updated with flat ``overrides``, without the settings that those override."""
    overridden_keys = get_overridden_keys(overrides)
    return {key: value for key, value in settings.items() if key not in overridden_keys} | dict(overrides)


def describe_setting_changes(old_settings: Mapping[str, Any], new_settings: Mapping[str, Any]) -> list[str]:
    """Return one line for each setting whose value differs."""
    return [
        f"{key}: was {old_settings.get(key)}, now {new_settings.get(key)}"
        for key in {**old_settings, **new_settings}
        if old_settings.get(key) != new_settings.get(key)
    ]
