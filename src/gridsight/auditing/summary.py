"""The audit in one line, which training prints first."""

from collections.abc import Sequence

from torch import Tensor

from gridsight.auditing.counts import count
from gridsight.auditing.placement import Setup
from gridsight.auditing.wording import counted, share
from gridsight.data.dataset import Split


def summary_line(
    split: Split, anchors: Tensor, strides: Sequence[int], image_size: int, anchor_t: float, nearest: bool
) -> str:
    """What anchors `[L, A, 2]`, in pixels, make of a split. Crowd and difficult labels do not count.

    The numbers follow YOLOv5's rule. `nearest` tells what becomes of a label that matches no anchor.
    """
    split = split.without_ignored() if split.ignored.any() else split
    counts = count(
        split, Setup(anchors.detach().float().cpu(), tuple(map(int, strides)), image_size, anchor_t)
    )
    labels = len(split.classes)
    funnel = (
        f"Audit at {image_size} px: {counted(labels, 'label')}, {counted(counts.matches, 'anchor match')}, "
        f"{counted(counts.positives, 'positive')}"
    )
    if not counts.unmatched:
        return f"{funnel}; every label matches an anchor."
    fate = "take their nearest anchor" if nearest else "train as background"
    return (
        f"{funnel}; unmatched labels, which {fate}: {counts.unmatched:,} "
        f"({share(counts.unmatched, labels)}). `gridsight audit` lists them."
    )
