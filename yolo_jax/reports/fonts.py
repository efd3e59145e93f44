"""Selects a font that has glyphs for all characters of a class or file name."""

import functools
import importlib.metadata
from collections.abc import Sequence

from fontTools.ttLib import TTFont, TTLibError
from PIL import ImageFont

from yolo_jax.runtime.console import escape_control_characters

SCORE_CODE_POINTS = frozenset(b"a0.")  # A label's font also has to render the ASCII text next to the name.


def get_display_name(class_names: Sequence[str], label: int) -> str:
    """Returns the name of class `label`, or "class N" if no installed font can render it."""
    name = escape_control_characters(class_names[label])
    return name if find_font_file(name) else f"class {label}"


def load_font(text: str, size: int) -> ImageFont.FreeTypeFont:
    """Returns a font of `size` pixels that can render `text`, or the default font if there is none."""
    return _load_truetype(find_font_file(text) or _get_default_font_file(), size)


def find_font_file(text: str) -> str | None:
    """Returns DejaVu Sans (Latin, Greek and Cyrillic) if it covers `text`, else a system font that does, else None."""
    return _find_font_for_code_points(frozenset(ord(character) for character in text if not character.isascii()))


@functools.lru_cache(maxsize=4096)
def _find_font_for_code_points(code_points: frozenset[int]) -> str | None:
    default_file = _get_default_font_file()
    if not code_points or code_points <= _read_code_points(default_file):
        return default_file
    required_code_points = code_points | SCORE_CODE_POINTS
    return next((path for path in _list_system_fonts() if required_code_points <= _read_code_points(path)), None)


@functools.cache
def _get_default_font_file() -> str:
    # Located through the package's metadata, because importing Matplotlib is slow.
    distribution = importlib.metadata.distribution("matplotlib")
    return str(distribution.locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"))


@functools.cache
def _list_system_fonts() -> list[str]:
    from matplotlib import font_manager

    # The Last Resort font maps every code point to a placeholder glyph.
    paths = (path for path in font_manager.findSystemFonts() if "lastresort" not in path.lower().replace("-", ""))
    return sorted(paths, key=lambda path: ("regular" not in path.lower(), path))


@functools.cache
def _read_code_points(path: str) -> frozenset[int]:
    try:
        with TTFont(path, fontNumber=0, lazy=True) as font:
            has_outlines = any(table in font for table in ("glyf", "CFF ", "CFF2"))  # Bitmap fonts are not scalable.
            return frozenset(font.getBestCmap() or ()) if has_outlines else frozenset()
    except TTLibError, OSError, KeyError:
        return frozenset()


_load_truetype = functools.lru_cache(maxsize=64)(ImageFont.truetype)
