"""A network small enough to train inside a test, and ways to compare runs."""

import csv

import torch
from safetensors.torch import load_file

TINY = {
    "nc": 3,
    "anchors": [[10, 10, 16, 16], [22, 22, 30, 30]],
    "backbone": [
        [-1, 1, "Conv", [8, 6, 2, 2]],
        [-1, 1, "Conv", [8, 3, 2]],
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "C3", [16]],
    ],
    "head": [[-1, 1, "Conv", [16, 3, 2]], [[3, 4], 1, "Detect", ["nc", "anchors"]]],
}


def flags(options):
    """Keyword arguments as command-line words."""
    words = []
    for name, value in options.items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words


def results(folder):
    """results.csv without its timings."""
    with (folder / "results.csv").open() as file:
        timings = ("x/images_per_second", "x/waiting_share")
        return [{key: row[key] for key in row if key not in timings} for row in csv.DictReader(file)]


def assert_same_run(folder, other):
    for name in ("last", "best"):
        first, second = (load_file(run / f"weights/{name}.safetensors") for run in (folder, other))
        torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert results(folder) == results(other)
