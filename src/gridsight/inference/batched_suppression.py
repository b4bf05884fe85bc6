"""Suppression of a whole batch on its GPU. `suppression.suppress` is its plain twin."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gridsight.boxes import to_corners
from gridsight.inference.suppression import MAX_CANDIDATES, Suppression

CHUNK = 768  # candidates an image that are compared at once, besides those already kept
MAX_KEPT = 4096  # the largest `max_det` that this is fit for
MAX_PAIRS = 2**26  # bounds the memory of one comparison


Survivors = Callable[[Tensor, Suppression], Tensor]


def best_survivors(candidates: Tensor, settings: Suppression) -> Tensor:
    """Of `[B, K, 6]` candidates, best first, each image's first `max_det` that survive; then empty slots."""
    kept = candidates[:, :0]
    for chunk in candidates.split(CHUNK, 1):
        kept = _drop_overlaps(torch.cat((kept, chunk), 1), settings)
        if kept.shape[1] == settings.max_det and ((kept[:, -1, 4] > 0) | (chunk[:, -1, 4] == 0)).all():
            break
    return kept


def suppress_batch(
    rows: Tensor, settings: Suppression, survivors: Survivors = best_survivors
) -> list[np.ndarray]:
    """Decoded rows `[B, N, 5 + classes]` as each image's detections `[D, 6]`."""
    images = max(MAX_PAIRS // max((settings.max_det + CHUNK) ** 2, rows[0].numel()), 1)
    parts = (survivors(_candidates(part, settings), settings).cpu().numpy() for part in rows.split(images))
    return [detections[detections[:, 4] > 0] for part in parts for detections in part]


def _candidates(rows: Tensor, settings: Suppression) -> Tensor:
    """`[B, K, 6]`, best first. A score of 0 marks a slot that is empty."""
    scores = rows[..., 5:] * rows[..., 4:5]
    if settings.multi_label:
        labels = torch.arange(scores.shape[2], device=rows.device).expand_as(scores)
    else:
        scores, labels = scores.max(2, keepdim=True)
    passing = scores > settings.confidence
    if settings.classes is not None:
        passing &= torch.isin(labels, labels.new_tensor(settings.classes))
    count = min(max(int(passing.sum((1, 2)).max()), 1), MAX_CANDIDATES)
    best, place = scores.where(passing, 0).flatten(1).topk(count)
    image = torch.arange(len(rows), device=rows.device)[:, None]
    row, column = place // scores.shape[2], place % scores.shape[2]
    boxes = to_corners(rows[..., :4][image, row])
    return torch.cat((boxes, best[..., None], labels[image, row, column, None].to(best.dtype)), 2)


def _drop_overlaps(candidates: Tensor, settings: Suppression) -> Tensor:
    """The first `max_det` survivors of each image, followed by empty slots."""
    x1, y1, x2, y2, score, label = candidates.unbind(2)
    width = (x2[:, :, None].minimum(x2[:, None]) - x1[:, :, None].maximum(x1[:, None])).clamp_(min=0)
    height = (y2[:, :, None].minimum(y2[:, None]) - y1[:, :, None].maximum(y1[:, None])).clamp_(min=0)
    shared, area = width.mul_(height), (x2 - x1) * (y2 - y1)
    beats = shared > (area[:, :, None] + area[:, None]).sub_(shared).mul_(settings.iou)
    if not settings.agnostic:
        beats &= label[:, :, None] == label[:, None]
    beats = beats.triu_(1)
    # Cluster-NMS (Zheng et al. 2020): let only the survivors suppress, until nothing changes.
    # The fixed point is the greedy result.
    keep = real = score > 0
    while not torch.equal(survivors := real & ~(beats & keep[:, :, None]).any(1), keep):
        keep = survivors
    order = (~keep).to(torch.uint8).argsort(dim=1, stable=True)[:, : settings.max_det]
    return candidates.where(keep[..., None], 0).take_along_dim(order[..., None], 1)
