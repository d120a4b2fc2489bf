"""The building blocks of the settings schema: the base class, constrained value types and field annotations."""

import re
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_SIDE = 32_000  # OpenCV's warps address pixels with 16-bit integers.


class BaseConfig(BaseModel):
    """An immutable group of settings. The docstring below each field is its description in ``--help`` and the docs."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        use_attribute_docstrings=True,
    )


class SettingCategory(Enum):
    """A field annotation that determines whether a setting can change on resume, and how sweeps treat it.

    Attributes:
        SOURCE: The setting is a path to content that is identified by a hash. The path can change, but not the content.
        IMMUTABLE: The setting cannot change. This is the category of a field that has no category annotation.
        AFFECTS_SCORES: The setting can change, but trials that differ in it are not pooled.
        OPERATIONAL: The setting can change, and does not affect the scores.
    """

    SOURCE = "source"
    IMMUTABLE = "immutable"
    AFFECTS_SCORES = "affects_scores"
    OPERATIONAL = "operational"


@dataclass(frozen=True)
class ComputedDefault:
    """A field annotation for a setting whose value segcore may compute if the user does not set it.

    Attributes:
        description: The default as the docs describe it. It is empty if the field's default value applies unless the
            automatic plan replaces it.
    """

    description: str = ""


def parse_size(value: Any) -> Any:
    """Convert ``224``, ``"360x480"`` or a pair to (height, width). Other types are left for pydantic to reject."""
    if isinstance(value, list | tuple):
        value = "x".join(map(str, value))
    if not isinstance(value, str | int):
        return value
    match = re.fullmatch(r"(\d+)(?:\s*[xX×]\s*(\d+))?", str(value).strip())
    if not match or not all(0 < int(side) <= MAX_SIDE for side in match.groups() if side):
        raise ValueError(f"expected one side, such as 224, or HEIGHTxWIDTH, such as 360x480, from 1 to {MAX_SIDE:,}")
    return int(match[1]), int(match[2] or match[1])


def _validate_import_path(value: Any) -> Any:
    if ":" not in str(value):
        raise ValueError("expected custom code as FILE.py:NAME. `segcore train --help` lists the built-in options")
    return value


Size = Annotated[tuple[int, int], BeforeValidator(parse_size)]
ImportPath = Annotated[str, BeforeValidator(_validate_import_path)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
DecayRate = Annotated[float, Field(ge=0, lt=1)]
