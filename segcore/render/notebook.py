"""Displays results in Jupyter notebooks."""

import base64
import html
from collections.abc import Callable, Sequence
from typing import Any, Self


def encode_data_uri(content: bytes) -> str:
    """Return a ``data:`` URI for the content of a PNG or JPEG file."""
    image_format = "png" if content.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


class NotebookResult(dict[str, Any]):
    """A dictionary that a notebook displays as a headline and images. It is pickled as a plain ``dict``."""

    headline = ""
    image_readers: Sequence[Callable[[], bytes]] = ()

    def with_display(self, headline: str, image_readers: Sequence[Callable[[], bytes]]) -> Self:
        """Set the display and return ``self``. Each reader returns a PNG or JPEG, and is called only for display."""
        self.headline = headline
        self.image_readers = image_readers
        return self

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)

    def _repr_html_(self) -> str:
        tags = [f'<img src="{encode_data_uri(read())}" style="max-width:100%">' for read in self.image_readers]
        return f"<p><b>{html.escape(self.headline)}</b></p>{''.join(tags)}"
