"""A batch's labels, in tensors whose shape does not depend on their values."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from gridsight.errors import InputError

COLUMNS = ("image index", "class index", "centre x", "centre y", "width", "height")
# Float32 holds every integer up to here, so it bounds whatever has no bound of its own.
LARGEST = 2**24


@dataclass(frozen=True)
class Targets:
    """`N` label slots. A box without area matches nothing, and so serves as an empty slot."""

    image: Tensor  # [N] int64: position in the batch
    cls: Tensor  # [N] int64
    boxes: Tensor  # [N, 4] float32: centre x, centre y, width, height, as fractions of the image

    @classmethod
    def from_rows(cls, rows: Tensor, images: int, classes: int) -> "Targets":
        """Read `[N, 6]` rows of image, class, centre x, centre y, width and height.

        A row with an index out of range, or with a value that is not finite, is an error on the CPU.
        A GPU could only tell us by making the host wait, so there the row becomes an empty slot.
        """
        if rows.ndim != 2 or rows.shape[1] != len(COLUMNS):
            raise InputError(f"targets must be [N, 6] ({', '.join(COLUMNS)}), not {list(rows.shape)}.")
        rows = rows.detach().float()
        low, high = _bounds(images, classes, rows.device)
        in_range = (rows >= low) & (rows < high)
        if not rows.is_cpu:
            rows = rows.where(in_range.all(1, keepdim=True), 0.0)
        elif not in_range.all():
            row, column = (~in_range).nonzero()[0].tolist()
            allowed = f"from 0 to {high[column] - 1:.0f}" if column < 2 else "a fraction of the image"
            raise InputError(
                f"targets row {row} has {COLUMNS[column]} {rows[row, column]:g}; it must be {allowed}."
            )
        image, label_class = rows[:, :2].long().unbind(1)
        return cls(image, label_class, rows[:, 2:])


@cache
def _bounds(images: int, classes: int, device: torch.device) -> tuple[Tensor, ...]:
    limits = [[0, 0, *[-LARGEST] * 4], [images, classes, *[LARGEST] * 4]]
    return torch.tensor(limits, dtype=torch.float32, device=device).unbind()
