"""Renders the settings reference for ``--help`` and docs/settings.md. Running this module prints that page."""

import json
from collections.abc import Iterator
from typing import Any

from segcore.config.fields import ComputedDefault, SettingCategory
from segcore.config.schema import Config, get_setting_metadata

# Each category has a heading and an introduction.
HEADINGS = {
    SettingCategory.SOURCE: (
        "Sources",
        "Sources are identified by their content. They can be moved or renamed between commands, but not modified.",
    ),
    SettingCategory.IMMUTABLE: (
        "Settings that define a run",
        "These settings cannot change when a run resumes, except that a run can be extended.",
    ),
    SettingCategory.AFFECTS_SCORES: (
        "Settings that affect the scores",
        "These settings can change when a run resumes. A sweep never pools trials that differ in them.",
    ),
    SettingCategory.OPERATIONAL: (
        "Operational settings",
        "These settings can change when a run resumes. They are the same for all trials of a sweep.",
    ),
}
INTRODUCTION = """# Settings

A run starts from the defaults, then applies a preset or a YAML file, and then applies `key=value` arguments. In YAML,
dotted names can be nested. `optimizer=adam` is short for `optimizer.name=adam`. `segcore train --help` prints the same
list as this page.

In the Default column, "automatic" means that the [automatic plan](training.md#the-automatic-plan) can choose the value.
The plan applies to `model=auto` and `model=dino-unet`.
"""


def iter_setting_rows(category: SettingCategory) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the default and the description of each setting in ``category``, as Markdown."""
    default_values = Config().to_flat_dict()
    for key, metadata in get_setting_metadata().items():
        if metadata.category is category:
            yield key, _format_default(default_values.get(key), metadata.computed_default), metadata.description


def _format_default(value: Any, computed_default: ComputedDefault | None) -> str:
    if computed_default and computed_default.description:
        return computed_default.description
    if value in (None, []):
        return ""
    text = f"{value:g}" if isinstance(value, float) else json.dumps(value).strip('"')
    return f"`{text}`, or automatic" if computed_default else f"`{text}`"


def render_settings_markdown() -> str:
    sections = [INTRODUCTION]
    for category, (heading, introduction) in HEADINGS.items():
        lines = [f"## {heading}", "", introduction, "", "| Setting | Default | Description |", "|---|---|---|"]
        for key, default, description in iter_setting_rows(category):
            lines.append(f"| `{key}` | {default} | {description} |")
        sections.append("\n".join(lines) + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(render_settings_markdown(), end="")
