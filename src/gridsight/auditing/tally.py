"""The assignment of a whole split, label by label and anchor by anchor."""

from dataclasses import dataclass, fields, replace

import numpy as np

from gridsight.assign import Matches
from gridsight.auditing.placement import Setup, placed_chunks, ratios
from gridsight.data.dataset import Split


@dataclass(frozen=True, eq=False)
class ByLabel:
    """Arrays `[N]`, by row of the split."""

    ratio: np.ndarray  # to the nearest anchor
    nearest: np.ndarray  # that anchor: level * A + anchor
    matches: np.ndarray
    positives: np.ndarray
    rival: np.ndarray  # a label that takes one of the same slots, or -1


@dataclass(frozen=True, eq=False)
class ByAnchor:
    """Arrays `[L, A]`. A slot is one anchor in one cell of one image."""

    matches: np.ndarray
    positives: np.ndarray
    filled: np.ndarray  # slots with a positive; the rest are negatives
    contested: np.ndarray  # slots that several labels take


def tally(split: Split, setup: Setup) -> tuple[ByLabel, ByAnchor]:
    labels, anchors = [], []
    for targets in placed_chunks(split, setup.image_size):
        # Numbering the chunk's images from 0 keeps a slot's number small.
        images = targets.image.unique_consecutive(return_inverse=True)[1]
        matches = setup.assign(replace(targets, image=images))
        rival, filled, contested = _collisions(matches)
        fits = matches.fits.numpy()
        positives = fits * matches.taken.numpy().sum(1, np.int8)[:, None]
        ratio = ratios(matches).flatten(0, 1).numpy()
        matched, placed = (array.sum((0, 1), np.int32) for array in (fits, positives))
        labels.append(ByLabel(ratio.min(0), ratio.argmin(0), matched, placed, rival))
        anchors.append(ByAnchor(fits.sum(2), positives.sum(2), filled, contested))
    return (
        ByLabel(*(np.concatenate([getattr(part, f.name) for part in labels]) for f in fields(ByLabel))),
        ByAnchor(*(np.sum([getattr(part, f.name) for part in anchors], 0) for f in fields(ByAnchor))),
    )


def _collisions(matches: Matches) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each label's rival `[n]`, then the filled and the contested slots `[L, A]`."""
    levels, per_level, count = matches.fits.shape
    rows = matches.positives(compact=True)
    first, images = (int(matches.targets.cls[0]), int(matches.targets.image[-1]) + 1) if count else (0, 0)
    side, bits = max(map(max, matches.grids)), count.bit_length()
    # One number holds a positive's slot and then its label, so one sort brings a slot's labels together.
    # Each anchor has a range of numbers to itself.
    keys = (rows.level * per_level).add_(rows.anchor)
    for digit, base in ((rows.image, images), (rows.row, side), (rows.column, side)):
        keys.mul_(base).add_(digit)
    ordered = np.sort(keys.mul_(1 << bits).add_(rows.cls).sub_(first).numpy())
    ordered = ordered[np.diff(ordered, prepend=-1) != 0]  # on a grid line, a label takes its own cell twice
    slots = ordered >> bits
    shared = np.flatnonzero(slots[1:] == slots[:-1])
    earlier, later = ((ordered[shared + step] & ((1 << bits) - 1)) for step in (0, 1))
    rival = np.full(count, -1)
    rival[earlier], rival[later] = later + first, earlier + first

    def per_anchor(sorted_slots: np.ndarray) -> np.ndarray:
        bounds = np.arange(levels * per_level + 1) * images * side * side
        return np.diff(np.searchsorted(sorted_slots, bounds)).reshape(levels, per_level)

    return rival, per_anchor(slots) - per_anchor(slots[shared]), per_anchor(np.unique(slots[shared]))
