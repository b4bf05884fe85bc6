"""The loss behind YOLOv5's `ComputeLoss` interface."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gridsight.assign.compatible import BuiltTargets, build_targets, match_predictions, read_inputs
from gridsight.errors import InputError
from gridsight.loss.criterion import LossSettings, detection_loss, flat_index, level_balance
from gridsight.using_triton import wants_triton

BALANCE_MEMORY = 0.9999
BALANCE_STRIDE = 16  # the level whose weight `autobalance` holds at 1


class ComputeLoss:
    """A replacement for the class of this name in a YOLOv5 fork.

    It reads `model.hyp` and the anchors of the head, `model.model[-1]`, at every call. With `autobalance`,
    each level's objectness weight drifts towards the inverse of its loss. With `nearest`, a label that
    fits no anchor takes the nearest one, which YOLOv5 does not do. On a GPU it uses Triton kernels, unless
    `kernels` is "plain"; see docs/kernels.md.
    """

    def __init__(
        self, model: nn.Module, autobalance: bool = False, nearest: bool = False, kernels: str = "auto"
    ) -> None:
        parallel = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
        inner: Any = model.module if parallel else model
        # YOLOv5 sets `hyp` after wrapping the model, so it may be on either.
        hyp = getattr(model, "hyp", getattr(inner, "hyp", None))
        if hyp is None:
            raise InputError(
                "The model has no `hyp`. Set `model.hyp` to a dict of the loss's settings first."
            )
        self.hyp = hyp
        self.head = inner.model[-1]
        self.autobalance, self.nearest, self.kernels = autobalance, nearest, kernels
        self.balance = level_balance(len(self.anchors))
        strides = self.head.stride.tolist() if autobalance else []
        self._steady_level = strides.index(BALANCE_STRIDE) if BALANCE_STRIDE in strides else 0

    @property
    def anchors(self) -> Tensor:
        """`[L, A, 2]` in cells."""
        return self.head.anchors

    @property
    def balance(self) -> list[float]:
        """The weight of each level's objectness. Assign a list to change it."""
        return self._balance.tolist()

    @balance.setter
    def balance(self, weights: Sequence[float]) -> None:
        self._balance = torch.tensor(weights[: len(self.anchors)], dtype=torch.float32)

    def __call__(self, preds: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        """The loss times the batch size, `[1]`, and its detached box, objectness and class terms, `[3]`.

        `preds` and `targets` are as for `gridsight.build_targets`.
        """
        fused = len(preds) and wants_triton(self.kernels, preds[0].device)
        compute = self._fused if fused else self._plain
        terms, obj_by_level = compute(preds, targets, LossSettings.from_hyp(self.hyp))
        if self.autobalance:
            drifted = self._balance * BALANCE_MEMORY + (1 - BALANCE_MEMORY) / obj_by_level.clamp(min=1e-9)
            self._balance = drifted / drifted[self._steady_level]
        return terms.sum(0, keepdim=True) * len(preds[0]), terms.detach()

    def _plain(
        self, preds: Sequence[Tensor], targets: Tensor, settings: LossSettings
    ) -> tuple[Tensor, Tensor]:
        positives = match_predictions(
            preds, targets, self.anchors, settings.anchor_t, self.nearest
        ).positives()
        indices = positives.by_level(positives.image, positives.anchor, positives.row, positives.column)
        picked = [_Pick.apply(level, *index) for level, index in zip(preds, indices, strict=True)]
        objectness, logits = zip(*picked, strict=True)
        self._balance = self._balance.to(preds[0].device)
        # A copy, since YOLOv5 validates in inference mode, and autograd refuses a tensor made there.
        return detection_loss(objectness, torch.cat(logits), positives, settings, self._balance.clone())

    def _fused(
        self, preds: Sequence[Tensor], targets: Tensor, settings: LossSettings
    ) -> tuple[Tensor, Tensor]:
        from gridsight.assign.matching_triton import fixed_positives
        from gridsight.loss.criterion_triton import loss_triton

        positives = fixed_positives(
            *read_inputs(preds, targets, self.anchors), settings.anchor_t, self.nearest
        )
        self._balance = self._balance.to(preds[0].device)
        return loss_triton(preds, None, positives, settings, self._balance)

    def build_targets(self, preds: Sequence[Tensor], targets: Tensor) -> BuiltTargets:
        """`gridsight.build_targets`, with this model's anchors and `anchor_t`."""
        anchor_t = self.hyp.get("anchor_t", LossSettings.anchor_t)
        return build_targets(preds, targets, self.anchors, anchor_t, self.nearest, self.kernels)


class _Pick(torch.autograd.Function):
    """One level's objectness `[B, A, H, W]` and its rows `[n, 5 + classes]` at the positives.

    Plain indexing would fill a gradient of the level's full size for each of the two, and add them.
    That is most of the loss's cost, and this fills one.
    """

    @staticmethod
    def forward(ctx: Any, level: Tensor, *index: Tensor) -> tuple[Tensor, Tensor]:
        ctx.shape = level.shape
        ctx.save_for_backward(flat_index(index, level.shape[:4]))
        return level[..., 4].clone(memory_format=torch.contiguous_format), level[index]

    @staticmethod
    def backward(ctx: Any, objectness_gradient: Tensor, row_gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = _zeros(ctx.shape, row_gradient)
        gradient[..., 4] = objectness_gradient
        gradient.flatten(0, 3).index_add_(0, ctx.saved_tensors[0], row_gradient)
        return gradient, None, None, None, None


def _zeros(shape: Sequence[int], like: Tensor) -> Tensor:
    if not like.is_cpu:
        return like.new_zeros(shape)
    # NumPy asks the system for huge pages. Faulting in ordinary ones costs more than all the rest.
    return (
        torch.from_numpy(np.zeros(math.prod(shape) * like.itemsize, np.uint8)).view(like.dtype).view(*shape)
    )
