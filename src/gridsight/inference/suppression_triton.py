"""`batched_suppression.best_survivors` in one launch, with no matrix of overlaps."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from gridsight.inference.suppression import Suppression
from gridsight.using_triton import unspecialised


@unspecialised
def _survive(candidates, count, kept, max_det, iou, agnostic, SLOTS: tl.constexpr):
    """A program walks down one image's candidates, and holds the survivors in its registers."""
    image, slot, field = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS), tl.arange(0, 8)
    empty = tl.zeros((SLOTS,), tl.float32)
    lefts, tops, rights, bottoms, labels = empty, empty, empty, empty, empty
    number, found = 0, 0
    while (number < count) & (found < max_det):
        row = candidates + (image * count + number) * 6
        left, top, right, bottom = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
        label = tl.load(row + 5)
        width = tl.maximum(tl.minimum(rights, right) - tl.maximum(lefts, left), 0.0)
        shared = width * tl.maximum(tl.minimum(bottoms, bottom) - tl.maximum(tops, top), 0.0)
        union = (rights - lefts) * (bottoms - tops) + (right - left) * (bottom - top) - shared
        beaten = (slot < found) & (shared > union * iou) & ((labels == label) | (agnostic != 0))
        if tl.max(beaten.to(tl.int32)) == 0:
            new = slot == found
            lefts, tops = tl.where(new, left, lefts), tl.where(new, top, tops)
            rights, bottoms = tl.where(new, right, rights), tl.where(new, bottom, bottoms)
            labels = tl.where(new, label, labels)
            tl.store(kept + (image * max_det + found) * 6 + field, tl.load(row + field, field < 6), field < 6)
            found += 1
        number = tl.where(tl.load(row + 4) > 0, number + 1, count)


def best_survivors(candidates: Tensor, settings: Suppression) -> Tensor:
    images, count, _ = candidates.shape
    kept = candidates.new_zeros(images, settings.max_det, 6)
    limits = settings.max_det, float(settings.iou), int(settings.agnostic)
    slots = triton.next_power_of_2(settings.max_det)
    # Unfused, each product is rounded as the twin's is.
    _survive[(images,)](candidates.contiguous(), count, kept, *limits, slots, enable_fp_fusion=False)
    return kept
