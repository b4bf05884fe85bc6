"""Numbers in words, the same on the terminal and on the page."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith(('x', 'ch', 'ss')) else 's'}"


def share(part: float, whole: float) -> str:
    """A percentage that never rounds some to none, or most to all."""
    if part in (0, whole):
        return "100%" if part else "0%"
    percent = 100 * part / whole
    return "under 0.1%" if percent < 0.1 else f"{min(percent, 99.9):.1f}%"


def shortened(text: str, limit: int = 120) -> str:
    """`text`, less its middle if it is longer than `limit`."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-limit // 2 + 1 :]}"
