"""What other settings would make of the same labels."""

from dataclasses import dataclass, replace

from torch import Tensor

from gridsight.assign.anchors import fit_anchors, refit_if_poor
from gridsight.auditing.counts import Counts, count, count_at
from gridsight.auditing.placement import Setup, label_sizes
from gridsight.data.dataset import Split

THRESHOLDS = (2.0, 2.5, 3.0, 3.5, 4.0)
SIZE_FACTORS = (0.5, 0.75, 1.5, 2.0)


@dataclass(frozen=True, eq=False)
class Refit:
    anchors: Tensor  # [L, A, 2] in pixels, fitted to the labels
    counts: Counts
    automatic: bool  # training takes these anchors unless it is given --noautoanchor


@dataclass(frozen=True, eq=False)
class Options:
    """Each entry changes one setting. Both tables include the audited value."""

    anchor_t: dict[float, Counts]
    image_size: dict[int, Counts]
    refit: Refit | None  # None without labels


def try_options(split: Split, setup: Setup, size_multiple: int, seed: int) -> Options:
    thresholds = sorted({*THRESHOLDS, setup.anchor_t})
    by_threshold = dict(zip(thresholds, count_at(split, setup, thresholds), strict=True))
    steps = setup.image_size // size_multiple
    sizes = {max(round(steps * factor), 1) * size_multiple for factor in SIZE_FACTORS} - {setup.image_size}
    by_size = {size: count(split, replace(setup, image_size=size)) for size in sizes}
    by_size[setup.image_size] = by_threshold[setup.anchor_t]
    return Options(by_threshold, dict(sorted(by_size.items())), _refit(split, setup, seed))


def fitted_anchors(split: Split, setup: Setup, seed: int) -> Tensor:
    sizes = label_sizes(split, setup.image_size)
    return fit_anchors(sizes, setup.strides, setup.anchors.shape[1], setup.anchor_t, seed)


def _refit(split: Split, setup: Setup, seed: int) -> Refit | None:
    if not len(split.classes):
        return None
    chosen = refit_if_poor(
        label_sizes(split, setup.image_size), setup.anchors, setup.strides, setup.anchor_t, seed
    )
    anchors = fitted_anchors(split, setup, seed) if chosen is None else chosen
    return Refit(anchors, count(split, replace(setup, anchors=anchors)), chosen is not None)
