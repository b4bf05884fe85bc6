"""Labels as a format's reader hands them over: complete, but not yet checked against their images."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from gridsight.console import progress
from gridsight.data.findings import Finding
from gridsight.documents import FileError

MAX_LABELS_PER_IMAGE = 50_000
TOO_MANY_LABELS = f"is past the limit of {MAX_LABELS_PER_IMAGE:,} labels an image. Cut the image into tiles."

ROW = np.dtype(
    [
        ("image", np.int32),
        ("class", np.int32),
        ("line", np.int32),
        ("ignored", bool),
        ("crowd", bool),
        ("corners", np.float64, 4),  # left, top, right, bottom
    ],
    align=True,
)


@dataclass
class RawSplit:
    name: str
    images: list[str] = field(default_factory=list)  # absolute paths, sorted
    label_files: list[str] = field(default_factory=list)  # per image; empty where it has none
    image_ids: list[int | str] | None = None  # None where the file's stem is its id
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, ROW))
    # float [I, 2]: the width and height that the labels state, or 0. None if corners are fractions.
    stated_sizes: np.ndarray | None = None
    findings: list[Finding] = field(default_factory=list)
    faulty: set[int] = field(default_factory=set)  # images that are to be left out
    searched: str = ""  # where labels were looked for, in case there were none

    def note(self, kind: str, message: str, file: str, line: int | None = None) -> None:
        self.findings.append(Finding(kind, message, file, line, self.name))

    def reject(self, image: int, kind: str, error: FileError) -> None:
        self.faulty.add(image)
        self.note(kind, error.reason, error.file, error.line)

    def reject_rows(self, rows: np.ndarray, kind: str, message: Callable[[int], str]) -> None:
        """Reject the images that own these `ROW`s: one finding each, worded by `message(index in rows)`."""
        images, firsts, counts = np.unique(rows["image"], return_index=True, return_counts=True)
        for image, first, count in zip(images.tolist(), firsts.tolist(), counts.tolist(), strict=True):
            text = message(first) + (f" ({count - 1:,} more like it in this image.)" if count > 1 else "")
            self.reject(image, kind, FileError(self.label_files[image], text, int(rows["line"][first])))


@dataclass
class RawDataset:
    root: str
    names: list[str]
    splits: dict[str, RawSplit]
    has_splits: bool = True
    category_ids: list[int] | None = None  # None where they are 0 to n - 1
    findings: list[Finding] = field(default_factory=list)


FILES_PER_ROUND = 1024
_THREADS = 16


def read_each[Result](
    read: Callable[[str], Result], paths: Sequence[str], title: str
) -> Iterator[Result | FileError | None]:
    """`read(path)`, or the error it raised, for each path in order; None for an empty path.

    Files that the system has in memory are read fastest by one thread. Once most of the time goes to
    waiting, as on a cold or remote disk, many threads wait together, for as long as that pays.
    """

    def job(some: Sequence[str]) -> list[Result | FileError | None]:
        results: list[Result | FileError | None] = []
        for path in some:
            try:
                results.append(read(path) if path else None)
            except FileError as error:
                results.append(type(error)(*error.args))  # the original's traceback holds the file's bytes
        return results

    start, threaded, pace_alone = 0, False, 0.0
    show = len(paths) > 8 * FILES_PER_ROUND
    with ThreadPoolExecutor(_THREADS) as pool, progress(title, len(paths), show) as advance:
        while some := paths[start : start + min(max(start, 64), FILES_PER_ROUND)]:
            clock, busy = time.perf_counter(), time.process_time()
            if threaded:
                results = list(chain(*pool.map(job, (some[i : i + 16] for i in range(0, len(some), 16)))))
                threaded = (time.perf_counter() - clock) / len(some) < pace_alone / 2
            else:
                results = job(some)
                pace_alone = (time.perf_counter() - clock) / len(some)
                threaded = (time.process_time() - busy) / len(some) < pace_alone / 4
            yield from results
            start += len(some)
            advance(len(some))


def stem(path: str) -> str:
    return path.rpartition(os.sep)[2].rpartition(".")[0]
