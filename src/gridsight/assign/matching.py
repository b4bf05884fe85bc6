"""The assigner. It reads labels, anchors and grid sizes, and never the network's output.

Shapes name their axes: `L` levels, `A` anchors a level, `N` label slots, and 5 cells that a label may take
on a level: its own, then the left, upper, right and lower neighbours. Every shape is known beforehand,
so the host never waits for the device, and a CUDA graph can replay the whole of it.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from gridsight.assign.targets import Targets

Grids = tuple[tuple[int, int], ...]  # each level's height and width, in cells

# The step (x, y) from a label's centre into each of its cells. It is half a cell, not a whole one: from
# a centre on a grid line, a whole step would reach a cell that the decoder cannot point back from.
CELL_STEPS = {"own": (0, 0), "left": (-0.5, 0), "up": (0, -0.5), "right": (0.5, 0), "down": (0, 0.5)}


@dataclass(frozen=True)
class Positives:
    """`P` rows, each a label placed on one anchor of one cell; ordered by level, cell, anchor and label."""

    level: Tensor  # [P] int64, as are the next five
    image: Tensor
    anchor: Tensor
    row: Tensor
    column: Tensor
    cls: Tensor
    box: Tensor  # [P, 4] in cells: the centre, from the cell's top left corner; then the size
    anchor_size: Tensor  # [P, 2] in cells
    real: Tensor  # [P] bool: False on rows that only keep the shape fixed
    rows_per_level: list[int]

    def by_level(self, *columns: Tensor) -> list[tuple[Tensor, ...]]:
        """Cut each `[P, ...]` column into levels: one tuple of pieces per level."""
        return list(zip(*(column.split_with_sizes(self.rows_per_level) for column in columns), strict=True))


@dataclass(frozen=True)
class Matches:
    """The outcome of both tests. A positive is an anchor that fits, in a cell that is taken."""

    targets: Targets
    anchors: Tensor  # [L, A, 2] in cells
    grid_size: Tensor  # [L, 2] width and height in cells
    boxes: Tensor  # [L, N, 4] the labels, in cells of each level
    fits: Tensor  # [L, A, N] bool
    taken: Tensor  # [L, 5, N] bool

    @property
    def positive(self) -> Tensor:
        """`[L, 5, A, N]` bool."""
        return self.taken[:, :, None] & self.fits[:, None]

    def positives(self, compact: bool | None = None) -> Positives:
        """List the positives.

        Compact, the list has real rows only, and its length has to be fetched from the device. Otherwise
        it has all `L * 5 * A * N` rows, and `real` marks the positives. The default is compact on a CPU.
        """
        positive = self.positive
        levels, _, anchors_per_level, labels = positive.shape
        if positive.is_cpu if compact is None else compact:
            level, cell, anchor, label = positive.nonzero().unbind(1)
            real = torch.ones_like(level, dtype=torch.bool)
            rows_per_level = level.bincount(minlength=levels).tolist()
        else:
            axes = [torch.arange(size, device=positive.device) for size in positive.shape]
            level, cell, anchor, label = torch.cartesian_prod(*axes).unbind(1)
            real = positive.flatten()
            rows_per_level = [len(real) // levels] * levels

        box = self.boxes.flatten(0, 1).index_select(0, level * labels + label)
        steps = _constant(tuple(CELL_STEPS.values()), box.device).index_select(0, cell)
        last_cell = (self.grid_size - 1).index_select(0, level)
        corner = (box[:, :2] + steps).trunc_().clamp_(min=0).minimum(last_cell)
        # The centre is measured from the clamped cell, so a label on the far edge keeps its place.
        box[:, :2] -= corner
        column, row = corner.long().unbind(1)
        return Positives(
            level=level,
            image=self.targets.image.index_select(0, label),
            anchor=anchor,
            row=row,
            column=column,
            cls=self.targets.cls.index_select(0, label),
            box=box,
            anchor_size=self.anchors.flatten(0, 1).index_select(0, level * anchors_per_level + anchor),
            real=real,
            rows_per_level=rows_per_level,
        )


def match(
    targets: Targets, anchors: Tensor, grids: Grids, anchor_t: float = 4.0, nearest: bool = False
) -> Matches:
    """Pair each label with anchors by shape, and with cells by position.

    `anchors` is `[L, A, 2]`, in cells of their own level. With `nearest`, a label that fits no anchor
    takes the one that it misses by least.
    """
    anchors = anchors.detach().float()
    scale = _constant(tuple((width, height, width, height) for height, width in grids), anchors.device)
    boxes = targets.boxes * scale[:, None]
    grid_size = scale[:, :2]

    ratio = worst_ratio(boxes[:, None, :, 2:], anchors[:, :, None])
    fits = ratio < anchor_t
    if nearest:
        # A label's nearest anchor is among those that fit, if any do, so this changes no other label.
        fits |= _nearest_anchor(ratio)
    return Matches(targets, anchors, grid_size, boxes, fits, _cells_taken(boxes[..., :2], grid_size))


def worst_ratio(sizes: Tensor, anchor_sizes: Tensor) -> Tensor:
    """The factor by which sizes `[..., 2]` and anchors differ, on the side that differs more: `[...]`.

    It is 1 for a perfect fit, and infinite for a box without area.
    """
    ratio = (sizes / anchor_sizes).clamp_(min=0).abs_()  # abs: a width of -0.0 must invert to +inf
    return torch.maximum(*ratio.maximum(ratio.reciprocal()).unbind(-1))


def _nearest_anchor(ratio: Tensor) -> Tensor:
    """Mark the lowest finite ratio of each label, over all levels and anchors: `[L, A, N]` bool."""
    by_anchor = ratio.flatten(0, 1)
    lowest, anchor = by_anchor.min(0, keepdim=True)
    return torch.zeros_like(by_anchor, dtype=torch.bool).scatter_(0, anchor, lowest.isfinite()).view_as(ratio)


def _cells_taken(centres: Tensor, grid_size: Tensor) -> Tensor:
    """Which of the 5 cells each centre `[L, N, 2]` takes: `[L, 5, N]` bool."""
    # Distances to the left, top, right and bottom edges of the grid: one test then serves four sides.
    to_edge = torch.cat((centres.mT, grid_size[:, :, None] - centres.mT), 1)
    leans_that_way = to_edge.frac() < 0.5
    has_a_neighbour = to_edge > 1
    own = torch.ones_like(has_a_neighbour[:, :1])
    return torch.cat((own, leans_that_way & has_a_neighbour), 1)


@cache
def _constant(values: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    # Kept for good: an upload would stall the host, and a captured graph goes on reading this memory.
    return torch.tensor(values, dtype=torch.float32, device=device)
