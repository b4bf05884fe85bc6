"""The three numbers that sum an assignment up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gridsight.auditing.placement import Setup, placed_chunks, ratios
from gridsight.data.dataset import Split


@dataclass(frozen=True)
class Counts:
    unmatched: int  # labels that fit no anchor
    matches: int  # pairs of a label and an anchor that fits it
    positives: int  # those pairs, times the cells that each takes


def count(split: Split, setup: Setup, nearest: bool = False) -> Counts:
    total = np.zeros(3, np.int64)
    for targets in placed_chunks(split, setup.image_size):
        matches = setup.assign(targets, nearest)
        total += _count_fits(matches.fits.numpy(), matches.taken.numpy())
    return Counts(*total.tolist())


def _count_fits(fits: np.ndarray, taken: np.ndarray) -> tuple[int, int, int]:
    """`Counts`' fields, from anchors that fit `[L, A, N]` and cells that are taken `[L, 5, N]`."""
    anchors, cells = fits.sum(1, dtype=np.int16), taken.sum(1, dtype=np.int16)
    return int((~anchors.any(0)).sum()), int(anchors.sum()), int((anchors * cells).sum())


def count_at(split: Split, setup: Setup, thresholds: Sequence[float]) -> list[Counts]:
    """The counts under each of several values of `anchor_t`, in one pass."""
    totals = np.zeros((len(thresholds), 3), np.int64)
    for targets in placed_chunks(split, setup.image_size):
        matches = setup.assign(targets)
        ratio, taken = ratios(matches).numpy(), matches.taken.numpy()
        totals += [_count_fits(ratio < np.float32(threshold), taken) for threshold in thresholds]
    return [Counts(*total) for total in totals.tolist()]
