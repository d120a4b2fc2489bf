"""Renders the Jinja templates in ``templates/`` as self-contained HTML pages."""

from typing import Any

import jinja2

from segcore.render import terminal
from segcore.render.notebook import encode_data_uri


def render_template(template_name: str, **context: Any) -> bytes:
    """Return the page as UTF-8. Values are HTML-escaped, because class and file names come from the user."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("segcore.render"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "percent": terminal.format_percent,
        "interval": terminal.format_interval,
        "ratio": terminal.format_ratio,
        "pixels": terminal.format_pixels,
        "data_uri": encode_data_uri,
    }
    return environment.get_template(template_name).render(**context).encode(errors="replace")
