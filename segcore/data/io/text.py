"""Decodes the text files of a source, which must be UTF-8."""

from segcore.errors import UserError


class TextEncodingError(UserError):
    """A text file is not UTF-8."""


def decode_text(content: bytes, origin: str) -> str:
    """Decode UTF-8 with an optional byte order mark. Otherwise raise ``TextEncodingError``, which names ``origin``."""
    if b"\0" in content:
        likely_encoding = "UTF-16"
    else:
        try:
            return content.decode("utf-8-sig")
        except UnicodeDecodeError:
            likely_encoding = "a legacy encoding such as Windows-1252"
    raise TextEncodingError(
        f"{origin} is not UTF-8 text; it seems to be in {likely_encoding}. Save it as UTF-8 (in Excel, CSV UTF-8)."
    )
