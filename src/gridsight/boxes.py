"""Box layouts. "Corners" are x1, y1, x2, y2; "centred" is centre x, centre y, width, height."""

import numpy as np
import torch


def _join[Boxes: (np.ndarray, torch.Tensor)](first: Boxes, second: Boxes) -> Boxes:
    if isinstance(first, np.ndarray):
        return np.concatenate((first, second), -1)
    return torch.cat((first, second), -1)


def to_corners[Boxes: (np.ndarray, torch.Tensor)](centred: Boxes) -> Boxes:
    """`[..., 4]` centred boxes as corners, in the same units."""
    centre, half = centred[..., :2], centred[..., 2:4] / 2
    return _join(centre - half, centre + half)


def to_centred[Boxes: (np.ndarray, torch.Tensor)](corners: Boxes) -> Boxes:
    """`[..., 4]` corner boxes as centre and size, in the same units."""
    low, high = corners[..., :2], corners[..., 2:4]
    return _join((low + high) / 2, high - low)
