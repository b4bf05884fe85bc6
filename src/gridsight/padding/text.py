"""Plain-text tables, for a terminal or a pipe."""

from collections.abc import Iterable, Sequence


def by_axis(values: Iterable[int | None]) -> str:
    return "x".join("?" if value is None else str(value) for value in values)


def printable(text: str) -> str:
    """Names come from files, and may not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[printable(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
