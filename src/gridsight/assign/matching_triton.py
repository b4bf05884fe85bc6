"""`match(...).positives()` in one launch, with the same rows bit for bit.

For that, divisions are the correctly rounded ones, and no product is fused with the sum that follows it.
"""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from gridsight.assign import targets as _targets
from gridsight.assign.matching import CELL_STEPS, Grids, Positives
from gridsight.assign.targets import COLUMNS, Targets
from gridsight.using_triton import blocks, device_table, unspecialised

ROWS_AT_ONCE, WARPS = 1024, 8
LARGEST = tl.constexpr(float(_targets.LARGEST))
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _side_ratio(size, anchor_size):
    ratio = tl.div_rn(size, anchor_size)
    positive = tl.where(ratio > 0, ratio, 1.0)
    return tl.where(ratio > 0, tl.maximum(positive, tl.div_rn(1.0, positive)), INFINITY)


@triton.jit
def _grid(grids, level):
    """Width and height."""
    return tl.load(grids + 2 * level + 1).to(tl.float32), tl.load(grids + 2 * level).to(tl.float32)


@triton.jit
def _nearest_anchor(width, height, anchors, grids, per_level):
    """The first anchor of all levels with the lowest finite ratio, or -1. Sizes are image fractions."""
    lowest, nearest = tl.full(width.shape, INFINITY, tl.float32), tl.full(width.shape, -1, tl.int32)
    anchor = 0
    while anchor < tl.num_programs(1) * per_level:
        columns, rows = _grid(grids, anchor // per_level)
        ratio = tl.maximum(
            _side_ratio(width * columns, tl.load(anchors + 2 * anchor).to(tl.float32)),
            _side_ratio(height * rows, tl.load(anchors + 2 * anchor + 1).to(tl.float32)),
        )
        nearest = tl.where(ratio < lowest, anchor, nearest)
        lowest = tl.minimum(ratio, lowest)
        anchor += 1
    return nearest


@triton.jit
def _read_labels(place, present, images, classes):
    """The six columns. A row with anything out of range becomes zeros, which is an empty slot."""
    image, cls = tl.load(place, present, 0.0), tl.load(place + 1, present, 0.0)
    x, y = tl.load(place + 2, present, 0.0), tl.load(place + 3, present, 0.0)
    width, height = tl.load(place + 4, present, 0.0), tl.load(place + 5, present, 0.0)
    sound = (image >= 0) & (image < images) & (cls >= 0) & (cls < classes)
    sound &= (x >= -LARGEST) & (x < LARGEST) & (y >= -LARGEST) & (y < LARGEST)
    sound &= (width >= -LARGEST) & (width < LARGEST) & (height >= -LARGEST) & (height < LARGEST)
    return (
        tl.where(sound, image, 0.0), tl.where(sound, cls, 0.0),
        tl.where(sound, x, 0.0), tl.where(sound, y, 0.0),
        tl.where(sound, width, 0.0), tl.where(sound, height, 0.0),
    )  # fmt: skip


@triton.jit
def _step(centre, cells, backwards, forwards):
    """Along one axis: the cell that a step leads to, and whether the label may take that step."""
    to_edge = tl.where(backwards, centre, cells - centre)
    allowed = ~(backwards | forwards) | ((to_edge - tl.floor(to_edge) < 0.5) & (to_edge > 1))
    moved = centre + tl.where(backwards, -0.5, tl.where(forwards, 0.5, 0.0))
    return tl.minimum(tl.maximum(tl.floor(moved), 0.0), cells - 1), allowed


@unspecialised
def _assign(
    labels, slots, images, classes, anchors, per_level, grids, anchor_t, nearest, indices, boxes, sizes,
    marks, COMPACT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A level's candidates go to the level's own stretch of the outputs.

    `marks` says which are real. If `COMPACT`, one program walks the level and writes only the real ones,
    and `marks` gets each level's count.
    """
    level, candidates = tl.program_id(1), 5 * per_level * slots
    total = tl.num_programs(1).to(tl.int64) * candidates
    columns, rows = _grid(grids, level)
    start, written = tl.program_id(0) * BLOCK, 0
    while start < candidates:
        candidate = start + tl.arange(0, BLOCK)
        present = candidate < candidates
        cell, anchor = candidate // slots // per_level, candidate // slots % per_level
        image, cls, x, y, width, height = _read_labels(
            labels + candidate % slots * 6, present, images, classes
        )

        own_anchor = level * per_level + anchor
        anchor_width = tl.load(anchors + 2 * own_anchor).to(tl.float32)
        anchor_height = tl.load(anchors + 2 * own_anchor + 1).to(tl.float32)
        ratio = tl.maximum(
            _side_ratio(width * columns, anchor_width), _side_ratio(height * rows, anchor_height)
        )
        fits = ratio < anchor_t
        if nearest != 0:
            fits |= _nearest_anchor(width, height, anchors, grids, per_level) == own_anchor
        column, sideways = _step(x * columns, columns, cell == 1, cell == 3)
        row, vertically = _step(y * rows, rows, cell == 2, cell == 4)
        real = present & fits & sideways & vertically

        place, kept = level.to(tl.int64) * candidates, present
        if COMPACT:
            place, kept = place + written + tl.cumsum(real.to(tl.int32), 0) - 1, real
            written += tl.sum(real.to(tl.int32))
        else:
            place = place + candidate
            tl.store(marks + place, real, present)
        tl.store(indices + place, level, kept)
        tl.store(indices + total + place, image.to(tl.int32), kept)
        tl.store(indices + 2 * total + place, anchor, kept)
        tl.store(indices + 3 * total + place, row.to(tl.int32), kept)
        tl.store(indices + 4 * total + place, column.to(tl.int32), kept)
        tl.store(indices + 5 * total + place, cls.to(tl.int32), kept)
        tl.store(boxes + 4 * place, x * columns - column, kept)
        tl.store(boxes + 4 * place + 1, y * rows - row, kept)
        tl.store(boxes + 4 * place + 2, width * columns, kept)
        tl.store(boxes + 4 * place + 3, height * rows, kept)
        tl.store(sizes + 2 * place, anchor_width, kept)
        tl.store(sizes + 2 * place + 1, anchor_height, kept)
        start += tl.num_programs(0) * BLOCK
    if COMPACT:
        tl.store(marks + level, written)


def _launch(
    rows: Tensor,
    images: int,
    classes: int,
    anchors: Tensor,
    grids: Grids,
    anchor_t: float,
    nearest: bool,
    compact: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Label rows `[N, 6]` are read as `Targets.from_rows` reads them."""
    if rows.is_cpu or rows.shape[1:] != (len(COLUMNS),):
        Targets.from_rows(rows, images, classes)  # for its errors
    rows = rows.detach().float().contiguous()
    levels, per_level, _ = anchors.shape
    candidates = len(CELL_STEPS) * per_level * len(rows)
    total = levels * candidates
    indices = rows.new_empty((6, total), dtype=torch.int64)
    boxes, sizes = rows.new_empty(total, 4), rows.new_empty(total, 2)
    marks = indices.new_empty(levels) if compact else rows.new_empty(total, dtype=torch.bool)
    with torch.cuda.device_of(rows):
        _assign[(1 if compact else blocks(candidates, ROWS_AT_ONCE), levels)](
            rows, len(rows), images, classes, anchors.contiguous(), per_level,
            device_table(grids, rows.device), float(anchor_t), int(nearest), indices, boxes, sizes, marks,
            compact, ROWS_AT_ONCE, num_warps=WARPS, enable_fp_fusion=False,
        )  # fmt: skip
    return indices, boxes, sizes, marks


def fixed_positives(
    rows: Tensor, images: int, classes: int, anchors: Tensor, grids: Grids, anchor_t: float, nearest: bool
) -> Positives:
    """`match(Targets.from_rows(...), ...).positives(compact=False)`."""
    indices, boxes, sizes, real = _launch(rows, images, classes, anchors, grids, anchor_t, nearest, False)
    level, image, anchor, row, column, cls = indices.unbind()
    rows_per_level = [len(real) // len(grids)] * len(grids)
    return Positives(level, image, anchor, row, column, cls, boxes, sizes, real, rows_per_level)


def built_targets(
    rows: Tensor, images: int, classes: int, anchors: Tensor, grids: Grids, anchor_t: float, nearest: bool
) -> tuple[list[Tensor], list[Tensor], list[tuple[Tensor, ...]], list[Tensor]]:
    """What `build_targets` returns. The host waits once, for the levels' counts."""
    indices, boxes, sizes, counts = _launch(rows, images, classes, anchors, grids, anchor_t, nearest, True)
    room = len(boxes) // len(grids)
    filled = [slice(level * room, level * room + count) for level, count in enumerate(counts.tolist())]
    columns = [indices[:, part].unbind() for part in filled]
    return (
        [level[5] for level in columns],
        [boxes[part] for part in filled],
        [level[1:5] for level in columns],
        [sizes[part] for part in filled],
    )


def assign_triton(
    targets: Targets, anchors: Tensor, grids: Grids, anchor_t: float, nearest: bool
) -> Positives:
    """`match(...).positives(compact=False)`."""
    rows = torch.column_stack((targets.image, targets.cls, targets.boxes))
    return fixed_positives(rows, _targets.LARGEST, _targets.LARGEST, anchors, grids, anchor_t, nearest)
