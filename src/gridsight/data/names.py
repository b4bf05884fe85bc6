"""Matching a data set's classes to a model's."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence

from gridsight.errors import InputError

MAX_CLASSES = 100_000
SINGLE_CLASS = "item"


def placeholder_names(count: int) -> list[str]:
    return [f"class{number}" for number in range(count)]


def tidy_name(name: str) -> str:
    """A class's name without what cannot be seen: odd spaces, control codes, how accents are encoded."""
    visible = re.sub(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\u200b\ufeff\ud800-\udfff]", "", name)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def plain_name(name: str) -> str:
    """The same for names that differ only in case, accents' encoding, spaces, hyphens or underscores."""
    return re.sub(r"(?<=\w)[\s_-]+(?=[^\W\d])", "", unicodedata.normalize("NFKC", name).casefold().strip())


def match_classes(ours: Sequence[str], theirs: Sequence[str], used: Sequence[int]) -> list[int]:
    """For each of the data set's classes, its number in the model, or -1 for an unused one that it lacks.

    Names decide. Position decides only if both have as many classes, and one has no real names to go by.
    Anything else is an error: a score of one class against another would look like any other score.
    """
    if list(ours) == list(theirs):
        return list(range(len(ours)))
    exact, loose = _positions(ours, theirs, str), _positions(ours, theirs, plain_name)
    numbers = [first if first >= 0 else second for first, second in zip(exact, loose, strict=True)]
    unmatched = [ours[number] for number in used if numbers[number] < 0]
    if not unmatched:
        return numbers
    in_place = len(ours) == len(theirs) and all(number in (-1, place) for place, number in enumerate(numbers))
    if in_place and (_unnamed(ours) or _unnamed(theirs)):
        return list(range(len(ours)))
    raise InputError(
        f"The data set has labels of {_listed(unmatched)}, which the model's classes ({_listed(theirs)}) "
        "do not name exactly once. Use weights that were trained on these classes, rename the data set's "
        "classes to the model's, or pass --single-cls to ignore classes."
    )


def _positions(ours: Sequence[str], theirs: Sequence[str], key: Callable[[str], str]) -> list[int]:
    """Where each of `ours` stands in `theirs`, if its key is unique on both sides, else -1."""
    places: defaultdict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((ours, theirs)):
        for number, name in enumerate(names):
            places[key(name)][side].append(number)
    pairs = (places[key(name)] for name in ours)
    return [there[0] if len(here) == len(there) == 1 else -1 for here, there in pairs]


def _unnamed(names: Sequence[str]) -> bool:
    return list(names) == [SINGLE_CLASS] or all(
        re.fullmatch(rf"(class[ _]?)?{number}", name) for number, name in enumerate(names)
    )


def _listed(names: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
