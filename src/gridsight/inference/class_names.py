"""Class names come from files that anyone may have made. These keep them mere text wherever they go."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def printable(text: str) -> str:
    """For a terminal: control characters are spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def spreadsheet_text(text: str) -> str:
    """For a CSV cell: what a spreadsheet would evaluate gets a leading apostrophe."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r") else text


def file_key(name: str) -> str:
    """Equal for names that some file system takes for the same."""
    return unicodedata.normalize("NFC", name).casefold()


def folder_names(names: Sequence[str]) -> list[str]:
    """A different plain folder name for each class, on any file system. Ordinary names stay as they are."""
    plain = []
    for name in names:
        cleaned = "".join("_" if c in '<>:"/\\|?*' or not c.isprintable() else c for c in name)[:50].strip(
            ". "
        )
        plain.append(f"_{cleaned}" if not cleaned or WINDOWS_DEVICES.fullmatch(cleaned) else cleaned)
    while True:
        keys = [file_key(name) for name in plain]
        uses = Counter(keys)
        if len(uses) == len(plain):
            return plain
        plain = [f"{name}_{number}" if uses[keys[number]] > 1 else name for number, name in enumerate(plain)]
