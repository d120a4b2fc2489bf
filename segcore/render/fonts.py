"""Selects fonts for class and file names, which may be written in any script."""

from collections.abc import Iterable
from functools import cache

from PIL import ImageFont

FONT_SIZE = 14


def find_font_file(texts: Iterable[str]) -> str | None:
    """Return the installed font that covers the most non-ASCII characters of ``texts``, or None if they have none."""
    characters = frozenset(character for text in texts for character in text if not character.isascii())
    return _find_best_font(characters) if characters else None


def get_pillow_font(texts: Iterable[str]) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return a font of ``FONT_SIZE`` for drawing ``texts``."""
    return _load_font(find_font_file(texts))


@cache
def _find_best_font(characters: frozenset[str]) -> str:
    from matplotlib import font_manager, ft2font

    system_fonts = sorted(font_manager.findSystemFonts(), key=_get_font_sort_key)
    best_path = ""
    best_glyph_count = -1
    for path in [font_manager.findfont("DejaVu Sans"), *system_fonts]:
        try:
            font = ft2font.FT2Font(path)
        except (OSError, RuntimeError):  # FT2Font cannot open bitmap fonts, such as emoji fonts.
            continue
        glyph_count = sum(font.get_char_index(ord(character)) != 0 for character in characters)
        has_latin_glyphs = font.get_char_index(ord("a")) != 0
        if glyph_count > best_glyph_count and has_latin_glyphs:
            best_path = str(path)
            best_glyph_count = glyph_count
        if best_glyph_count == len(characters):
            break
    return best_path


def _get_font_sort_key(path: str) -> tuple[bool, bool, str]:
    """Sort sans-serif fonts first, and regular weights first among those."""
    return "Sans" not in path, "Regular" not in path, path


@cache
def _load_font(path: str | None) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(path, FONT_SIZE) if path else ImageFont.load_default(FONT_SIZE)
