"""The assigner behind YOLOv5's `build_targets` signature."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gridsight.assign.matching import Grids, Matches, match
from gridsight.assign.targets import LARGEST, Targets
from gridsight.errors import InputError
from gridsight.using_triton import wants_triton

BuiltTargets = tuple[list[Tensor], list[Tensor], list[tuple[Tensor, ...]], list[Tensor]]


def build_targets(
    preds: Sequence[Tensor],
    targets: Tensor,
    anchors: Tensor,
    anchor_t: float = 4.0,
    nearest: bool = False,
    kernels: str = "auto",
) -> BuiltTargets:
    """Assign labels to anchors and cells, row for row as YOLOv5 does.

    Args:
        preds: per level, `[B, A, H, W, 5 + classes]`. Only the shapes are read.
        targets: `[N, 6]`: image, class, then centre x, centre y, width, height as fractions of the image.
        anchors: `[levels, A, 2]`, width and height in cells of their own level.
        anchor_t: an anchor fits when neither side differs from the label's by this factor or more.
        nearest: give a label that fits nothing its nearest anchor. YOLOv5 does not.
        kernels: on a GPU, one Triton kernel gives the rows, unless this is "plain"; see docs/kernels.md.

    Returns:
        `(tcls, tbox, indices, anch)`, each with an entry per level: classes `[n]`; boxes `[n, 4]` in cells,
        measured from their cell; `(image, anchor, row, column)`, each `[n]`; and anchors `[n, 2]`.
    """
    if len(preds) and wants_triton(kernels, preds[0].device):
        from gridsight.assign.matching_triton import built_targets

        return built_targets(*read_inputs(preds, targets, anchors), anchor_t, nearest)
    # Nothing here has a gradient, and autograd's bookkeeping is a fifth of such short calls. Inference mode
    # would spare it too, but the caller's loss could not save its tensors for a backward pass.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        positives = match_predictions(preds, targets, anchors, anchor_t, nearest).positives(compact=True)
        rows = positives.rows_per_level
        return (
            list(positives.cls.split_with_sizes(rows)),
            list(positives.box.split_with_sizes(rows)),
            positives.by_level(positives.image, positives.anchor, positives.row, positives.column),
            list(positives.anchor_size.split_with_sizes(rows)),
        )


def match_predictions(
    preds: Sequence[Tensor], targets: Tensor, anchors: Tensor, anchor_t: float, nearest: bool = False
) -> Matches:
    """`match`, with the grids, the batch size and the class count read from the shapes of `preds`."""
    rows, images, classes, anchors, grids = read_inputs(preds, targets, anchors)
    return match(Targets.from_rows(rows, images, classes), anchors, grids, anchor_t, nearest)


def read_inputs(
    preds: Sequence[Tensor], targets: Tensor, anchors: Tensor
) -> tuple[Tensor, int, int, Tensor, Grids]:
    """Label rows, batch size, class count, anchors and grids, with the tensors on the device of `preds`."""
    shapes = [tuple(level.shape) for level in preds]
    if not shapes or any(len(shape) != 5 or anchors.shape != (len(shapes), shape[1], 2) for shape in shapes):
        raise InputError(
            f"preds must be one [B, A, H, W, 5 + classes] tensor a level, and anchors [levels, A, 2]; "
            f"they are {shapes} and {tuple(anchors.shape)}."
        )
    device = preds[0].device
    images, classes = shapes[0][0], shapes[0][4] - 5
    grids = tuple((shape[2], shape[3]) for shape in shapes)
    # Stand-ins for `preds` that carry no class logits say nothing about the number of classes.
    return targets.to(device), images, classes if classes > 0 else LARGEST, anchors.to(device), grids
