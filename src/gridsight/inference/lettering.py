"""Class names as pixels, in fonts that are already on the machine."""

import unicodedata
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

MAX_CHARACTERS = 40
# Pillow finds these by name in the system's font folders. They cover what DejaVu lacks, such as Chinese.
SYSTEM_FONTS = (
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "wqy-zenhei.ttc",
    "msyh.ttc",
    "malgun.ttf",
    "Nirmala.ttf",
    "LeelawUI.ttf",
    "Arial Unicode.ttf",
    "PingFang.ttc",
    "NotoSansDevanagari-Regular.ttf",
    "NotoSansThai-Regular.ttf",
)
NO_CHARACTER = "\U0010ffff"  # every font draws its "missing" glyph for this


@cache
def bundled_font() -> str:
    """DejaVu Sans, which comes with matplotlib: Latin, Greek, Cyrillic, Arabic, Hebrew and more."""
    package = find_spec("matplotlib")  # found without the cost of importing it
    assert package and package.origin
    return str(Path(package.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf")


@lru_cache(256)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont | None:
    try:
        return ImageFont.truetype(file, size)
    except OSError:
        return None


@lru_cache(65_536)
def _draws(file: str, character: str) -> bool:
    font = _font(file, 16)
    if font is None or unicodedata.category(character) in ("Cc", "Cs"):
        return False
    return character == " " or bytes(font.getmask(character)) != bytes(font.getmask(NO_CHARACTER))


def drawable(text: str, font: str | None = None) -> str:
    """`text`, shortened, with each character that the font lacks as its code, such as `\\u732b`."""
    spelled = "".join(c if _draws(font or bundled_font(), c) else ascii(c)[1:-1] for c in text[:200])
    return spelled if len(spelled) <= MAX_CHARACTERS else f"{spelled[: MAX_CHARACTERS - 3]}..."


@lru_cache(4096)
def lettering(text: str, size: int) -> np.ndarray:
    """`text` at a font size in pixels, as read-only coverage `[height, width]` from 0 to 255."""
    fonts = (bundled_font(), *SYSTEM_FONTS)
    file = next((file for file in fonts if all(_draws(file, c) for c in text[:MAX_CHARACTERS])), fonts[0])
    font, text = _font(file, size), drawable(text, file)
    assert font
    margin = max(size // 5, 1)
    picture = Image.new("L", (round(font.getlength(text)) + 2 * margin, round(size * 1.25)))
    ImageDraw.Draw(picture).text((margin, round(size * 0.97)), text, 255, font, anchor="ls")
    return np.asarray(picture)
