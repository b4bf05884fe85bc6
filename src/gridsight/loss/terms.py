"""The loss's elementwise pieces."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-7
FOCAL_ALPHA = 0.25


def decode_box(logits: Tensor, anchor_size: Tensor) -> tuple[Tensor, Tensor]:
    """Box logits `[..., 4]` as a centre, in cells from the cell's corner, and a size in the anchor's units.

    The centre reaches half a cell beyond its own, and the size up to 4 times the anchor's.
    """
    centre, size = (logits.sigmoid() * 2).chunk(2, -1)
    return centre - 0.5, size.square() * anchor_size


def complete_iou(centre: Tensor, size: Tensor, label: Tensor) -> Tensor:
    """CIoU (Zheng et al. 2020) of predicted centres and sizes `[P, 2]` with labels `[P, 4]`: `[P]`."""
    # With x and y on the first axis, every operation below runs over long contiguous rows.
    centre, size = centre.T.contiguous(), size.T.contiguous()
    label_centre, label_size = label.T.contiguous().chunk(2)
    low, high = centre - size / 2, centre + size / 2
    label_low, label_high = label_centre - label_size / 2, label_centre + label_size / 2
    (width, height), (label_width, label_height) = size, label_size

    overlap_width, overlap_height = (high.minimum(label_high) - low.maximum(label_low)).clamp(min=0)
    overlap = overlap_width * overlap_height
    iou = overlap / (width * height + label_width * label_height - overlap + EPSILON)

    hull = high.maximum(label_high) - low.minimum(label_low)
    distance = (centre - label_centre).square().sum(0) / (hull.square().sum(0) + EPSILON)

    angle = label_width.atan2(label_height + EPSILON) - width.atan2(height + EPSILON)
    aspect = 4 / math.pi**2 * angle.square()
    with torch.no_grad():
        aspect_weight = aspect / (aspect - iou + (1 + EPSILON)).clamp(min=EPSILON)
    return iou - distance - aspect_weight * aspect


def cross_entropy(logits: Tensor, target: Tensor, positive_weight: float, focal_gamma: float) -> Tensor:
    """Binary cross-entropy of each element, focal (Lin et al. 2017) if `focal_gamma` is above 0."""
    weight = None if positive_weight == 1 else logits.new_full((1,), positive_weight)
    loss = F.binary_cross_entropy_with_logits(logits, target, pos_weight=weight, reduction="none")
    if focal_gamma <= 0:
        return loss
    probability = logits.sigmoid()
    error = target * (1 - probability) + (1 - target) * probability
    alpha = target * FOCAL_ALPHA + (1 - target) * (1 - FOCAL_ALPHA)
    # A power below 1 has an infinite slope at 0, which a saturated logit reaches.
    return loss * alpha * error.clamp(min=1e-12) ** focal_gamma
