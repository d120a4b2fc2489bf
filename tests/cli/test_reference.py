from segcore.cli.reference import render_commands_markdown
from tests.fixtures.services import REPOSITORY_ROOT


def test_commands_page_is_current():
    page = (REPOSITORY_ROOT / "docs/commands.md").read_text()
    assert page == render_commands_markdown(), "Run `make docs`."
