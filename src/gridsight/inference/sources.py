"""Turning `--source` into a list of images, videos or a camera."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gridsight.data.images import IMAGE_SUFFIXES
from gridsight.documents import MEGABYTE, FileError, decode_lines, read_bytes
from gridsight.errors import InputError

VIDEO_SUFFIXES = frozenset(
    [
        ".3gp",
        ".asf",
        ".avi",
        ".flv",
        ".gif",
        ".m4v",
        ".mkv",
        ".mov",
        ".mp4",
        ".mpeg",
        ".mpg",
        ".mts",
        ".ts",
        ".webm",
        ".wmv",
    ]
)
# Pictures that cannot be decoded. In a folder they are reported, where other files are passed over.
OTHER_PICTURES = frozenset([".dng", ".heic", ".heif", ".jp2", ".jxl", ".pfm"])
MAX_LIST_BYTES = 512 * MEGABYTE


@dataclass(frozen=True)
class Source:
    path: str  # as it was given; a camera's number
    kind: Literal["image", "video", "camera"]


def find_sources(given: Sequence[str | int | os.PathLike[str]]) -> list[Source]:
    """Each file once, in the order given; a folder's or a glob's sorted by name.

    Among several, a file that does not exist stays in the list, to be reported when its turn comes.
    """
    words = [os.path.expanduser(str(each)) for each in given]
    if (
        len(words) == 1
        and words[0].isdecimal()
        and (isinstance(given[0], int) or not os.path.exists(words[0]))
    ):
        return [Source(words[0], "camera")]
    paths = {os.path.abspath(path): path for word in words for path in _expand(word)}
    if not any(map(os.path.exists, paths)):
        first = next(iter(paths.values()), "''")
        raise FileError(
            first,
            "does not exist. Give an image, a video, a folder, a glob, a .txt list or a camera's number.",
        )
    return [Source(path, "video" if _suffix(path) in VIDEO_SUFFIXES else "image") for path in paths.values()]


def names_several(source: str | os.PathLike[str]) -> bool:
    """Whether `source` is a folder, a glob or a list, however many files it holds."""
    path = os.path.expanduser(source)
    return not os.path.isfile(path) or _suffix(path) == ".txt"


def _expand(word: str, listed: bool = False) -> Iterator[str]:
    if os.path.isdir(word):
        remedy = f"To look in its subfolders too, give the glob '{os.path.join(word, '**', '*')}'."
        yield from _media([os.path.join(word, name) for name in os.listdir(word)], word, remedy)
    elif os.path.isfile(word) and _suffix(word) == ".txt" and not listed:
        lines = [line for line in decode_lines(read_bytes(word, MAX_LIST_BYTES), word) if line]
        if not lines:
            raise FileError(word, "lists no files. Put one path on each line.")
        for line in map(os.path.expanduser, lines):
            beside = os.path.normpath(os.path.join(os.path.dirname(word), line))
            yield from _expand(beside if os.path.exists(beside) and not os.path.exists(line) else line, True)
    elif os.path.exists(word):
        yield word
    elif re.match(r"[a-z][a-z0-9+]+://|screen( |$)", word, re.IGNORECASE):
        raise InputError(
            "--source takes no URL, network stream or screen. Save it as a file, or read its frames yourself "
            "and pass them to gridsight.load(weights).predict."
        )
    elif re.search(r"[*?[]", word) and (matches := glob.glob(word, recursive=True)):
        yield from _media(matches, word, "Check the pattern.")
    else:
        yield word


def _media(paths: list[str], word: str, remedy: str) -> list[str]:
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES | OTHER_PICTURES
    visible = (path for path in paths if not os.path.basename(path).startswith("."))
    if found := sorted(path for path in visible if _suffix(path) in suffixes and not os.path.isdir(path)):
        return found
    raise FileError(word, f"holds no images or videos. {remedy}")


def _suffix(path: str) -> str:
    return Path(path).suffix.lower()
