"""The loss of one batch. It needs objectness everywhere, but boxes and classes only at the positives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from gridsight.assign import Positives
from gridsight.loss.terms import complete_iou, cross_entropy, decode_box


@dataclass(frozen=True)
class LossSettings:
    """The `--hyp` values that the loss reads. The three gains are used as they are, without scaling."""

    box: float = 0.05
    obj: float = 1.0
    cls: float = 0.5
    obj_pw: float = 1.0
    cls_pw: float = 1.0
    fl_gamma: float = 0.0
    label_smoothing: float = 0.0
    anchor_t: float = 4.0

    @classmethod
    def from_hyp(cls, hyp: Mapping[str, Any]) -> "LossSettings":
        return cls(**{field.name: float(hyp[field.name]) for field in fields(cls) if field.name in hyp})


def level_balance(levels: int) -> list[float]:
    """The weight of each level's objectness, finest first. Levels past the fifth repeat the fifth's."""
    return [4.0, 1.0, 0.4] if levels == 3 else [4.0, 1.0, 0.25, 0.06, *[0.02] * levels][:levels]


def detection_loss(
    objectness: Sequence[Tensor],
    logits: Tensor,
    positives: Positives,
    settings: LossSettings,
    balance: Tensor,
    positives_per_level: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the three terms, in float32 whatever the logits' type.

    Args:
        objectness: per level, `[B, A, H, W]` logits.
        logits: `[P, 5 + classes]`, the predictions at the rows of `positives`.
        balance: `[L]`, the weight of each level's objectness.
        positives_per_level: `[L]`, what to average over instead of this batch's own counts. A process
            that holds part of a batch passes its share of the whole batch's.

    Returns:
        The box, objectness and class terms with their gains, `[3]`; and each level's objectness
        term before balance and gain, `[L]`.
    """
    box_logits, _, class_logits = logits.float().split_with_sizes([4, 1, logits.shape[1] - 5], 1)
    real = positives.real.float()
    if positives_per_level is None:
        positives_per_level = positives.counts()
    # A weighted sum with these shares is a mean within each level, added up over the levels.
    share = real / positives_per_level.clamp(min=1e-9).index_select(0, positives.level)

    iou = complete_iou(*decode_box(box_logits, positives.anchor_size), positives.box)
    box = (share * (1 - iou)).sum()
    cls = (share * _class_loss(class_logits, positives.cls, settings)).sum()
    obj_by_level = _objectness_loss(objectness, positives, iou.detach().clamp(min=0) * real, settings)
    obj = (obj_by_level * balance).sum()
    return torch.stack((box * settings.box, obj * settings.obj, cls * settings.cls)), obj_by_level.detach()


def _class_loss(logits: Tensor, cls: Tensor, settings: LossSettings) -> Tensor:
    """Each row's mean cross-entropy over the classes, `[P]`. One class leaves nothing to tell apart."""
    if logits.shape[1] < 2:
        return logits.new_zeros(len(logits))
    wrong = settings.label_smoothing / 2
    target = torch.full_like(logits, wrong).scatter_(1, cls[:, None], 1 - wrong)
    return cross_entropy(logits, target, settings.cls_pw, settings.fl_gamma).mean(1)


def _objectness_loss(
    objectness: Sequence[Tensor], positives: Positives, quality: Tensor, settings: LossSettings
) -> Tensor:
    """Each level's mean cross-entropy, `[L]`, towards `quality` `[P]` at positives and 0 elsewhere."""
    levels = positives.by_level(positives.image, positives.anchor, positives.row, positives.column, quality)
    losses = []
    for logits, (*index, level_quality) in zip(objectness, levels, strict=True):
        target = quality.new_zeros(logits.numel())
        # Where labels collide the best box wins, so their order does not matter.
        target.scatter_reduce_(0, flat_index(index, logits.shape), level_quality, "amax")
        losses.append(
            cross_entropy(logits.float().flatten(), target, settings.obj_pw, settings.fl_gamma).mean()
        )
    return torch.stack(losses)


def flat_index(index: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Positions `[n]` in a flattened tensor of `shape`, from one index `[n]` per axis."""
    flat = index[0]
    for part, size in zip(index[1:], shape[1:], strict=True):
        flat = part.add(flat, alpha=size)
    return flat
