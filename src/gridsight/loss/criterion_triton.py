"""`detection_loss` in three kernels, for all levels at once, and its backward pass in one.

The forward kernels leave each logit's slope beside the sums, so the backward one only has to scale them.
Sums are added in a fixed order. "Cells" here are all `B * A * H * W` places of a level, in that order.
"""

# mypy: allow-untyped-defs

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from gridsight.assign import Positives
from gridsight.errors import InputError
from gridsight.loss.criterion import LossSettings
from gridsight.loss.terms_triton import complete_iou, cross_entropy
from gridsight.using_triton import FUSED, blocks, device_table, unspecialised

ROW_BLOCK, CLASS_BLOCK, BLOCK = tl.constexpr(128), tl.constexpr(16), tl.constexpr(1024)
# A level's row of `layout`: its first cell among all levels', its count of cells, A, H, W and its strides.
FIRST, CELLS, ANCHORS, HEIGHT, WIDTH, STRIDES, CHANNEL_STRIDE, FIELDS = (
    tl.constexpr(place) for place in (0, 1, 2, 3, 4, 5, 9, 10)
)


@triton.jit
def _address(levels, level, about, image, anchor, row, column):
    """Where the predictions of some cells start."""
    start = levels[0]
    for other in tl.static_range(1, len(levels)):
        if level == other:
            start = levels[other]
    start += image * tl.load(about + STRIDES) + anchor * tl.load(about + STRIDES + 1)
    return start + row * tl.load(about + STRIDES + 2) + column * tl.load(about + STRIDES + 3)


@triton.jit
def _doubled_sigmoid(place, real):
    return 2 * tl.sigmoid(tl.load(place, real, 0.0).to(tl.float32))


@unspecialised
def _score_positives(
    levels, layout, logits, images, anchors, rows, columns, classes, boxes, anchor_sizes, marks, per_level,
    channels, wrong, positive_weight, focal_gamma, cells, quality, slopes, partial,
):  # fmt: skip
    """Box and class terms, from `logits` or, without them, from the levels; and the objectness targets."""
    level = tl.program_id(1)
    about = layout + level * FIELDS
    in_level = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    present, positive = in_level < per_level, level.to(tl.int64) * per_level + in_level
    real = tl.load(marks + positive, present, 0) != 0
    image, anchor = tl.load(images + positive, present, 0), tl.load(anchors + positive, present, 0)
    row, column = tl.load(rows + positive, present, 0), tl.load(columns + positive, present, 0)
    cell = (image * tl.load(about + ANCHORS) + anchor) * tl.load(about + HEIGHT) + row
    cell = tl.load(about + FIRST) + cell * tl.load(about + WIDTH) + column
    tl.store(cells + positive, cell, present)
    if logits is None:
        source, step = (
            _address(levels, level, about, image, anchor, row, column),
            tl.load(about + CHANNEL_STRIDE),
        )
    else:
        source, step = logits + positive * channels, 1

    x, y = _doubled_sigmoid(source, real), _doubled_sigmoid(source + step, real)
    root_width, root_height = (
        _doubled_sigmoid(source + 2 * step, real),
        _doubled_sigmoid(source + 3 * step, real),
    )
    width = root_width * root_width * tl.load(anchor_sizes + 2 * positive, real, 1.0)
    height = root_height * root_height * tl.load(anchor_sizes + 2 * positive + 1, real, 1.0)
    box = boxes + 4 * positive
    iou, by_x, by_y, by_width, by_height = complete_iou(
        x - 0.5, y - 0.5, width, height,
        tl.load(box, real, 1.0), tl.load(box + 1, real, 1.0),
        tl.load(box + 2, real, 1.0), tl.load(box + 3, real, 1.0),
    )  # fmt: skip
    # Where labels collide the best box wins, so their order does not matter.
    tl.atomic_max(quality + cell, iou, real & (iou > 0), sem="relaxed")
    slope = slopes + positive * channels
    tl.store(slope, tl.where(real, -by_x * x * (1 - x / 2), 0.0), present)
    tl.store(slope + 1, tl.where(real, -by_y * y * (1 - y / 2), 0.0), present)
    tl.store(slope + 2, tl.where(real, -by_width * width * (2 - root_width), 0.0), present)
    tl.store(slope + 3, tl.where(real, -by_height * height * (2 - root_height), 0.0), present)

    own_channel = tl.load(classes + positive, real, 0).to(tl.int32)[:, None] + 5
    class_loss = tl.zeros((ROW_BLOCK, CLASS_BLOCK), tl.float32)
    start = 4
    while start < channels:
        channel = start + tl.arange(0, CLASS_BLOCK)[None, :]
        # Channel 4 is objectness, and one class leaves nothing to tell apart.
        counted = real[:, None] & (channel > 4) & (channel < tl.where(channels > 6, channels, 0))
        logit = tl.load(source[:, None] + channel * step, counted, 0.0).to(tl.float32)
        target = tl.where(channel == own_channel, 1 - wrong, wrong)
        loss, by_logit = cross_entropy(logit, target, positive_weight, focal_gamma)
        class_loss += tl.where(counted, loss, 0.0)
        tl.store(
            slope[:, None] + channel,
            tl.where(counted, by_logit, 0.0),
            present[:, None] & (channel < channels),
        )
        start += CLASS_BLOCK

    sums = partial + (level * tl.num_programs(0) + tl.program_id(0)) * 3
    tl.store(sums, tl.sum(real.to(tl.float32)))
    tl.store(sums + 1, tl.sum(tl.where(real, 1 - iou, 0.0)))
    tl.store(sums + 2, tl.sum(class_loss))


@unspecialised
def _score_cells(levels, layout, positive_weight, focal_gamma, quality, slopes, partial):
    """The objectness term, towards `quality`."""
    level = tl.program_id(1)
    about = layout + level * FIELDS
    count, total = tl.load(about + CELLS), 0.0
    if tl.program_id(0) * BLOCK < count:
        cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        present, anchors = cell < count, tl.load(about + ANCHORS).to(tl.int32)
        height, width = tl.load(about + HEIGHT).to(tl.int32), tl.load(about + WIDTH).to(tl.int32)
        line, plane = cell // width, cell // width // height
        source = _address(
            levels, level, about, plane // anchors, plane % anchors, line % height, cell % width
        )
        logit = tl.load(source + 4 * tl.load(about + CHANNEL_STRIDE), present, 0.0).to(tl.float32)
        place = tl.load(about + FIRST) + cell
        loss, slope = cross_entropy(
            logit, tl.load(quality + place, present, 0.0), positive_weight, focal_gamma
        )
        tl.store(slopes + place, slope, present)
        total = tl.sum(tl.where(present, loss, 0.0))
    tl.store(partial + level * tl.num_programs(0) + tl.program_id(0), total)


@triton.jit
def _add_up(values, count, stride):
    total, start = tl.zeros((BLOCK,), tl.float32), 0
    while start < count:
        place = start + tl.arange(0, BLOCK)
        total += tl.load(values + place * stride, place < count, 0.0)
        start += BLOCK
    return tl.sum(total)


@unspecialised
def _weigh(
    row_sums, row_blocks, cell_sums, cell_blocks, layout, level_count, classes, counts, balance,
    box_gain, obj_gain, cls_gain, terms, obj_by_level, weights,
):  # fmt: skip
    """The three terms, and in `weights` `[L, 3]` what each level's sums were multiplied by."""
    box, obj, cls, level = 0.0, 0.0, 0.0, 0
    while level < level_count:
        sums = row_sums + level * row_blocks * 3
        count = _add_up(sums, row_blocks, 3)
        if counts is not None:
            count = tl.load(counts + level).to(tl.float32)
        share = 1 / tl.maximum(count, 1e-9)
        cells = tl.load(layout + level * FIELDS + CELLS).to(tl.float32)
        box_weight, cls_weight = box_gain * share, cls_gain * share / classes
        obj_weight = obj_gain * tl.load(balance + level) / cells
        objectness = _add_up(cell_sums + level * cell_blocks, cell_blocks, 1)
        box += box_weight * _add_up(sums + 1, row_blocks, 3)
        obj += obj_weight * objectness
        cls += cls_weight * _add_up(sums + 2, row_blocks, 3)
        tl.store(obj_by_level + level, objectness / cells)
        tl.store(weights + 3 * level, box_weight)
        tl.store(weights + 3 * level + 1, obj_weight)
        tl.store(weights + 3 * level + 2, cls_weight)
        level += 1
    tl.store(terms, box)
    tl.store(terms + 1, obj)
    tl.store(terms + 2, cls)


@unspecialised
def _scale_slopes(
    given, given_stride, weights, layout, row_slopes, row_gradient, per_level, channels,
    cell_slopes, cell_gradient, cell_stride,
):  # fmt: skip
    level = tl.program_id(1)
    weight, about = weights + 3 * level, layout + level * FIELDS
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)

    present, place = index < per_level * channels, level.to(tl.int64) * per_level * channels + index
    by_box, by_cls = tl.load(given) * tl.load(weight), tl.load(given + 2 * given_stride) * tl.load(weight + 2)
    slope = tl.load(row_slopes + place, present, 0.0)
    tl.store(row_gradient + place, slope * tl.where(index % channels < 4, by_box, by_cls), present)

    present, place = index < tl.load(about + CELLS), tl.load(about + FIRST) + index
    by_obj = tl.load(given + given_stride) * tl.load(weight + 1)
    tl.store(
        cell_gradient + place * cell_stride, tl.load(cell_slopes + place, present, 0.0) * by_obj, present
    )


def _layout(levels: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """The table that the kernels read, and each level's count of cells."""
    rows, cells = [], list[int]()
    for level in levels:
        images, anchors, height, width, *_ = level.shape
        count = images * anchors * height * width
        # Objectness on its own has no axis of channels: with a stride of 0, it is its own channel 4.
        rows.append((sum(cells), count, anchors, height, width, *level.stride(), 0)[: FIELDS.value])
        cells.append(count)
    return device_table(tuple(rows), levels[0].device), cells


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        positives: Positives,
        settings: LossSettings,
        balance: Tensor,
        counts: Tensor | None,
        logits: Tensor | None,
        *levels: Tensor,
    ) -> tuple[Tensor, Tensor]:
        layout, cell_counts = _layout(levels)
        per_level, count = positives.rows_per_level[0], len(levels)
        channels = (levels[0] if logits is None else logits).shape[-1]
        row_blocks, cell_blocks = blocks(per_level, ROW_BLOCK.value), blocks(max(cell_counts), BLOCK.value)
        empty = positives.box.new_empty
        quality, slopes = positives.box.new_zeros(sum(cell_counts)), empty(count * per_level, channels)
        cells, cell_slopes = torch.empty_like(positives.image), torch.empty_like(quality)
        row_sums, cell_sums = empty(count, row_blocks, 3), empty(count, cell_blocks)
        terms, obj_by_level, weights = empty(3), empty(count), empty(count, 3)
        gamma = float(settings.fl_gamma)
        with torch.cuda.device_of(layout):
            _score_positives[(row_blocks, count)](
                levels, layout, logits, positives.image, positives.anchor, positives.row, positives.column,
                positives.cls, positives.box, positives.anchor_size, positives.real, per_level, channels,
                settings.label_smoothing / 2, float(settings.cls_pw), gamma, cells, quality, slopes, row_sums,
                num_warps=8, **FUSED,
            )  # fmt: skip
            _score_cells[(cell_blocks, count)](
                levels, layout, float(settings.obj_pw), gamma, quality, cell_slopes, cell_sums, **FUSED
            )
            _weigh[(1,)](
                row_sums, row_blocks, cell_sums, cell_blocks, layout, count, max(channels - 5, 1), counts,
                balance, float(settings.box), float(settings.obj), float(settings.cls),
                terms, obj_by_level, weights, **FUSED,
            )  # fmt: skip
        ctx.layout = layout  # not saved with the rest, as it may have been made in inference mode
        ctx.save_for_backward(weights, slopes, cell_slopes, cells)
        ctx.cell_counts, ctx.shapes = cell_counts, [level.shape for level in levels]
        ctx.dtype, ctx.logits_dtype = levels[0].dtype, None if logits is None else logits.dtype
        ctx.mark_non_differentiable(obj_by_level)
        ctx.set_materialize_grads(False)
        return terms, obj_by_level

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor, _: None) -> tuple[Tensor | None, ...]:
        weights, row_slopes, cell_slopes, cells = ctx.saved_tensors
        whole = ctx.logits_dtype is None
        per_level, channels = len(row_slopes) // len(weights), row_slopes.shape[1]
        rows = torch.empty_like(row_slopes, dtype=ctx.logits_dtype or ctx.dtype)
        # The levels' gradients are stretches of one tensor, which one launch can fill.
        if whole:
            gradient = rows.new_zeros(len(cell_slopes), channels)
            objectness = gradient[:, 4]
        else:
            objectness = gradient = torch.empty_like(cell_slopes, dtype=ctx.dtype)
        _scale_slopes[(blocks(max(per_level * channels, *ctx.cell_counts), BLOCK.value), len(weights))](
            given, given.stride(0), weights, ctx.layout, row_slopes, rows, per_level, channels,
            cell_slopes, objectness, objectness.stride(0), **FUSED,
        )  # fmt: skip
        if whole:
            gradient.index_add_(0, cells, rows)
        by_level = zip(gradient.split_with_sizes(ctx.cell_counts), ctx.shapes, strict=True)
        return (
            None,
            None,
            None,
            None,
            None if whole else rows,
            *(part.view(shape) for part, shape in by_level),
        )


def loss_triton(
    levels: Sequence[Tensor],
    logits: Tensor | None,
    positives: Positives,
    settings: LossSettings,
    balance: Tensor,
    positives_per_level: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`detection_loss`, for the fixed-shape positives of `matching_triton`.

    Without `logits`, the `levels` are whole predictions `[B, A, H, W, 5 + classes]` with any strides.
    """
    if len(set(positives.rows_per_level)) > 1 or not positives.image.is_contiguous():
        raise ValueError("The Triton loss takes the positives that the Triton assigner lists.")
    # The kernels trust these sizes for their addresses.
    batch_and_channels = {(len(level), *level.shape[4:]) for level in levels}
    too_few_channels = logits is None and levels[0].shape[4] < 5
    if len(batch_and_channels) > 1 or too_few_channels or len(balance) != len(levels):
        raise InputError(
            "The levels need one batch size, one count of 5 or more channels, and a balance each; they are "
            f"{[tuple(level.shape) for level in levels]}, with {len(balance)} weights in the balance."
        )
    if len({level.dtype for level in levels}) > 1:
        levels = [level.float() for level in levels]
    logits = None if logits is None else logits.contiguous()
    return _Loss.apply(positives, settings, balance, positives_per_level, logits, *levels)
