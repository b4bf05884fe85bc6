"""What the trainer's augmentation does to the labels, on a seeded sample of its pictures."""

from dataclasses import dataclass

import numpy as np
import torch

from gridsight.assign.anchors import unmatched_share
from gridsight.auditing.placement import Setup
from gridsight.data.augmentation import Augmentation, draw_plan, roll_dice, scaled_sizes, warp_labels
from gridsight.data.dataset import Split

MOST_PICTURES, MOST_LABELS = 2_000, 40_000  # the sample ends at about the first of these


@dataclass(frozen=True)
class Augmented:
    pictures: int  # training pictures that were planned
    in_view: int  # labels that show in them, wholly or in part
    dropped: int  # those of them that training drops
    dropped_by_yolov5: int  # the same under YOLOv5's rule, which also drops boxes that were small all along
    unmatched: int  # those that are kept, but match no anchor at their new size


def sample_augmentation(split: Split, setup: Setup, settings: Augmentation, seed: int) -> Augmented:
    if not len(split.classes):
        return Augmented(0, 0, 0, 0, 0)
    random = np.random.default_rng(seed)
    per_mosaic = 4 * len(split.classes) / len(split)
    pictures = int(np.clip(MOST_LABELS / per_mosaic, 1, MOST_PICTURES))
    order, sizes = random.permutation(len(split)), scaled_sizes(split, setup.image_size)
    dice = roll_dice(random, pictures)
    plan = draw_plan(dice, np.resize(order, pictures), order, sizes, settings, setup.image_size)
    ours, theirs = (warp_labels(plan, split, sizes, keep_small) for keep_small in (True, False))
    in_view, kept = int(ours.in_view.sum()), len(ours.rows)
    missed = unmatched_share(
        torch.from_numpy(ours.rows[:, 4:]) * setup.image_size, setup.anchors, setup.anchor_t
    )
    return Augmented(pictures, in_view, in_view - kept, in_view - len(theirs.rows), round(missed * kept))
