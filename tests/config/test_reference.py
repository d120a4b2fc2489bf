"""Tests that docs/settings.md and ``--help`` match the schema."""

import re

from segcore.config.reference import render_settings_markdown
from segcore.config.schema import Config, get_setting_metadata
from tests.fixtures.services import REPOSITORY_ROOT


def test_settings_page_is_up_to_date():
    assert (REPOSITORY_ROOT / "docs/settings.md").read_text() == render_settings_markdown(), "Run `make docs`."


def test_help_lists_every_setting(run_cli):
    _, output = run_cli("train", "--help")
    listed_keys = re.findall(r"^  (\S+)", output, re.MULTILINE)
    assert Config().to_flat_dict().keys() <= set(listed_keys)


def test_every_setting_has_a_description():
    assert [key for key, metadata in get_setting_metadata().items() if not metadata.description.endswith(".")] == []
