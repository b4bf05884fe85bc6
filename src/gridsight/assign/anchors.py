"""Fitting anchors to a data set's label sizes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gridsight.assign.matching import worst_ratio

REFIT_SHARE = 0.02  # refit when this share of the labels, or more, matches no anchor
FIT_SAMPLE = 2048  # labels that the fit looks at; more barely move a dozen anchors
GENERATIONS, OFFSPRING = 60, 16


def nearest_ratio(sizes: Tensor, anchors: Tensor) -> Tensor:
    """Each label's ratio to its nearest anchor. Sizes `[N, 2]` and anchors `[..., K, 2]` give `[..., N]`."""
    parts = [worst_ratio(part, anchors[..., None, :]).amin(-2) for part in sizes.split(65536)]
    return torch.cat(parts, -1)


def unmatched_share(sizes: Tensor, anchors: Tensor, anchor_t: float) -> float:
    """The share of labels `[N, 2]` that fit none of the anchors `[L, A, 2]`, both in pixels."""
    return int((nearest_ratio(sizes, anchors.flatten(0, 1)) >= anchor_t).sum()) / max(len(sizes), 1)


def refit_if_poor(
    sizes: Tensor, anchors: Tensor, strides: Sequence[int], anchor_t: float, seed: int = 0
) -> Tensor | None:
    """New anchors, if the present ones leave too many labels out and the new ones leave out fewer."""
    before = unmatched_share(sizes, anchors, anchor_t)
    if before < REFIT_SHARE:
        return None
    fitted = fit_anchors(sizes, strides, anchors.shape[1], anchor_t, seed)
    return fitted if unmatched_share(sizes, fitted, anchor_t) < before else None


def fit_anchors(
    sizes: Tensor, strides: Sequence[int], per_level: int, anchor_t: float = 4.0, seed: int = 0
) -> Tensor:
    """Anchors `[levels, per_level, 2]` for label sizes `[N, 2]`, in pixels; smallest on the finest level.

    K-means gives a start, and mutation then improves what assignment cares about. Both work on logarithms,
    where a distance is a ratio.
    """
    from scipy.cluster.vq import kmeans

    random = np.random.default_rng(seed)
    # Training rescales every label, so the fit sees rescaled copies. That also spreads a few labels, or
    # identical ones, into enough distinct points.
    sample = sizes.numpy()[random.integers(len(sizes), size=FIT_SAMPLE)].clip(min=1e-3)
    points = np.log(sample) + random.uniform(-0.3, 0.3, (FIT_SAMPLE, 1))
    count = len(strides) * per_level
    centres, _ = kmeans(points, points[:count], thresh=1e-4)
    best = np.concatenate((centres, points[: count - len(centres)]))  # k-means drops empty clusters

    labels = torch.from_numpy(np.exp(points)).float()
    for _ in range(GENERATIONS):
        changes = random.normal(0, 0.15, (OFFSPRING, count, 2)) * (random.random((OFFSPRING, count, 1)) < 0.2)
        candidates = np.concatenate((best[None], best + changes))
        ratio = nearest_ratio(labels, torch.from_numpy(np.exp(candidates)).float())
        # Every matched label counts, and counts for more the closer its anchor is.
        fitness = ((1 + 1 / ratio) * (ratio < anchor_t)).mean(1)
        best = candidates[int(fitness.argmax())]
    anchors = torch.from_numpy(np.exp(best)).float().round(decimals=2).clamp(min=0.01)
    by_area = anchors[anchors.prod(1).argsort(stable=True)].view(-1, per_level, 2)
    return by_area[torch.tensor(strides).argsort().argsort()]
