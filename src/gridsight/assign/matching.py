"""The assigner. It reads labels, anchors and grid sizes, and never the network's output.

Shapes name their axes: `L` levels, `A` anchors a level, `N` label slots, and 5 cells that a label may take
on a level: its own, then the left, upper, right and lower neighbours. Every shape is known beforehand,
so the host never waits for the device, and a CUDA graph can replay the whole of it.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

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

    def counts(self) -> Tensor:
        """The real rows of each level: `[L]` float32."""
        return torch.stack([level.sum() for level in self.real.split(self.rows_per_level)]).float()

    def by_level(self, *columns: Tensor) -> list[tuple[Tensor, ...]]:
        """Cut each `[P, ...]` column into levels: one tuple of pieces per level."""
        return list(zip(*(column.split_with_sizes(self.rows_per_level) for column in columns), strict=True))


class _Measures(NamedTuple):
    """The grids' sizes in cells, shaped for arithmetic on labels that are `[coordinate, L, N]`."""

    scale: Tensor  # [4, L, 1] width, height, width, height
    far_edge: Tensor  # [2, L, 1] width, height
    last_cell: Tensor  # [2, 1, L, 1] column, row
    steps: Tensor  # [2, 5, 1, 1] x and y of `CELL_STEPS`


@dataclass(frozen=True)
class Matches:
    """The outcome of both tests. A positive is an anchor that fits, in a cell that is taken."""

    targets: Targets
    anchors: Tensor  # [L, A, 2] in cells
    grids: Grids
    boxes: Tensor  # [L, N, 4] the labels, in cells of each level
    fits: Tensor  # [L, A, N] bool
    taken: Tensor  # [L, 5, N] bool

    @property
    def positive(self) -> Tensor:
        """`[L, 5, A, N]` bool."""
        return self.taken.unsqueeze(2) & self.fits.unsqueeze(1)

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

        # `index_select` on flat tensors is several times as fast as indexing.
        on_level = label.add(level, alpha=labels)
        in_cell = on_level.add(cell, alpha=levels * labels)
        column, row = (axis.index_select(0, in_cell) for axis in self._cells().flatten(1).unbind())
        box = self.boxes.contiguous().flatten(0, 1).index_select(0, on_level)
        # The centre is measured from the clamped cell, so a label on the far edge keeps its place.
        box.select(1, 0).sub_(column)
        box.select(1, 1).sub_(row)
        return Positives(
            level=level,
            image=self.targets.image.index_select(0, label),
            anchor=anchor,
            row=row,
            column=column,
            cls=self.targets.cls.index_select(0, label),
            box=box,
            anchor_size=self.anchors.flatten(0, 1).index_select(
                0, anchor.add(level, alpha=anchors_per_level)
            ),
            real=real,
            rows_per_level=rows_per_level,
        )

    def _cells(self) -> Tensor:
        """The columns and rows of all five cells, taken or not: `[2, 5, L, N]` int64."""
        measures = _measures(self.grids, self.boxes.device)
        points = self.boxes.permute(2, 0, 1)[:2, None] + measures.steps
        return points.clamp_(min=0).clamp_(max=measures.last_cell).long()


def match(
    targets: Targets, anchors: Tensor, grids: Grids, anchor_t: float = 4.0, nearest: bool = False
) -> Matches:
    """Pair each label with anchors by shape, and with cells by position.

    `anchors` is `[L, A, 2]`, in cells of their own level. With `nearest`, a label that fits no anchor
    takes the one that it misses by least.
    """
    anchors, measures = anchors.detach().float(), _measures(grids, anchors.device)
    # With the labels side by side in memory, all that follows runs in vector instructions.
    coordinates = measures.scale * targets.boxes.T.contiguous().unsqueeze(1)
    boxes, centres = coordinates.permute(1, 2, 0), coordinates[:2]

    ratio = worst_ratio(boxes[:, None, :, 2:], anchors.unsqueeze(2))
    fits = ratio < anchor_t
    if nearest:
        # A label's nearest anchor is among those that fit, if any do, so this changes no other label.
        fits |= _nearest_anchor(ratio)
    return Matches(targets, anchors, grids, boxes, fits, _cells_taken(centres, measures.far_edge))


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


def _cells_taken(centres: Tensor, far_edge: Tensor) -> Tensor:
    """Which of the 5 cells each centre `[2, L, N]` takes: `[L, 5, N]` bool."""
    # Distances to the left, top, right and bottom edges of the grid: one test then serves four sides.
    to_edge = torch.cat((centres, far_edge - centres))
    leans_that_way = to_edge.frac() < 0.5
    has_a_neighbour = to_edge > 1
    own = has_a_neighbour.new_ones(centres.shape[1], 1, centres.shape[2])
    return torch.cat((own, (leans_that_way & has_a_neighbour).transpose(0, 1)), 1)


@cache
def _measures(grids: Grids, device: torch.device) -> _Measures:
    # Kept for good: an upload would stall the host, and a captured graph goes on reading this memory.
    sizes = torch.tensor(grids, dtype=torch.float32, device=device).T.flip(0).contiguous()[:, :, None]
    steps = torch.tensor(list(CELL_STEPS.values()), dtype=torch.float32, device=device).T.contiguous()
    return _Measures(sizes.repeat(2, 1, 1), sizes, sizes[:, None] - 1, steps[:, :, None, None])
