"""Telling files apart by their content."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gridsight.data.headers import MAX_IMAGE_BYTES
from gridsight.documents import read_bytes

_FILES_PER_JOB = 64


def digest(data: bytes) -> int:
    """A 64-bit hash. SHA-256 is the quickest in the standard library on processors that have it built in."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def content_hashes(paths: Sequence[str]) -> np.ndarray:
    """uint64 [len(paths)]: a hash of each image file's bytes."""

    def job(start: int) -> list[int]:
        return [digest(read_bytes(path, MAX_IMAGE_BYTES)) for path in paths[start : start + _FILES_PER_JOB]]

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        jobs = pool.map(job, range(0, len(paths), _FILES_PER_JOB))
        return np.array([value for values in jobs for value in values], np.uint64)


def content_groups(paths: Sequence[str]) -> np.ndarray:
    """int64 [len(paths)]: for each file, the index of the first one with the same bytes."""
    by_size = defaultdict(list)
    for index, path in enumerate(paths):
        by_size[os.path.getsize(path)].append(index)
    suspects = [index for indices in by_size.values() if len(indices) > 1 for index in indices]
    groups = np.arange(len(paths))
    first: dict[int, int] = {}
    for index, value in zip(suspects, content_hashes([paths[i] for i in suspects]).tolist(), strict=True):
        groups[index] = first.setdefault(value, index)
    return groups
