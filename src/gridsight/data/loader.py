"""Training batches. Each depends on seed, epoch and step alone, so resuming needs no generator."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from gridsight.data.augmentation import Augmentation, Plan, draw_plan, roll_dice, scaled_sizes, warp_labels
from gridsight.data.dataset import Split
from gridsight.data.rendering import Pictures, upload
from gridsight.data.store import ImageStore

# Mosaic partners come from this many images around the batch in the epoch's shuffled order. A streamed
# image is therefore decoded once an epoch, and every store gives the same batches.
POOL = 512
BATCHES_AHEAD = 4

Renderer = Callable[[Plan, Pictures, torch.device], Tensor]


@dataclass(frozen=True)
class Batch:
    images: Tensor  # [B, 3, H, W] from 0 to 1
    labels: Tensor  # [N, 6]: image, class, centred box as fractions; a box without area is an empty slot
    sources: list[int]  # the split's images that it shows
    whole_size: int  # the batch's size over all processes


@dataclass(frozen=True)
class Batching:
    """How an epoch is cut into batches."""

    batch_size: int  # over all processes
    image_size: int
    size_multiple: int
    seed: int = 0
    rect: bool = False  # batches of similar shape, with little border and no mosaic
    multi_scale: bool = False  # each batch at half to one and a half times the size
    keep_small: bool = True
    rank: int = 0
    processes: int = 1

    def bounds(self, images: int) -> list[int]:
        """Where the batches start, then the end."""
        starts = list(range(0, images, self.batch_size))
        # A remainder too small to give each process an image joins the batch before it.
        if len(starts) > 1 and images - starts[-1] < self.processes:
            starts.pop()
        return [*starts, images]

    def count(self, images: int) -> int:
        """An epoch's batches."""
        return len(self.bounds(images)) - 1


class Loader:
    def __init__(self, split: Split, batching: Batching, store: ImageStore, render: Renderer) -> None:
        self.split, self.batching, self.store, self.render = split, batching, store, render
        self.sizes = scaled_sizes(split, batching.image_size)
        self.slots = 0  # label rows a batch; it only grows, so that a captured step can be used again

    def __len__(self) -> int:
        return self.batching.count(len(self.split))

    def batches(self, epoch: int, augmentation: Augmentation, first_step: int = 0) -> Iterator[Batch]:
        """This process's part of each batch of an epoch."""
        batching = self.batching
        whole_batches = self._whole_batches(epoch)
        mine = slice(batching.rank, None, batching.processes)
        own_order = np.concatenate([batch[mine] for batch in whole_batches])
        ends = np.cumsum([len(batch[mine]) for batch in whole_batches])
        reach = max(POOL, batching.batch_size + batching.processes)
        for step, whole in enumerate(whole_batches[first_step:], first_step):
            if len(self.split) <= reach:
                partners = pool = np.concatenate(whole_batches)
            else:
                start = max(ends[step] - reach, 0)
                partners = own_order[start : start + reach]
                pool = own_order[start : start + reach + BATCHES_AHEAD * len(whole[mine])]
            random = np.random.default_rng([batching.seed, epoch, step + 1])
            dice = roll_dice(random, len(whole))[mine]
            size, resize = self._output_size(whole, random)
            plan = draw_plan(
                dice, whole[mine], partners, self.sizes, augmentation, batching.image_size, size, resize
            )
            sources = np.unique(plan.sources[plan.sources >= 0]).tolist()
            images = self.render(plan, self.store.fetch(sources, pool.tolist()), self.store.device)
            rows = warp_labels(plan, self.split, self.sizes, batching.keep_small).rows
            if self.store.device.type == "cuda":
                rows = self.fill_slots(rows)
            yield Batch(images, upload(rows, self.store.device), sources, len(whole))
            del images  # the next batch can take its memory

    def fill_slots(self, rows: np.ndarray) -> np.ndarray:
        """Add empty slots to label rows `[n, 6]`, up to a length that rarely changes. No label is dropped."""
        if len(rows) > self.slots or not self.slots:
            self.slots = 64 * math.ceil(1.5 * max(len(rows), 1) / 64)
        # Empty slots repeat real labels' places: in one cell, their zero gradients would queue to be added.
        filled = np.resize(rows, (self.slots, 6))
        filled[len(rows) :, 4:] = 0
        return filled

    def _whole_batches(self, epoch: int) -> list[np.ndarray]:
        random = np.random.default_rng([self.batching.seed, epoch, 0])
        order = random.permutation(len(self.split))
        if self.batching.rect:
            order = order[np.argsort(self.sizes[order, 0] / self.sizes[order, 1], kind="stable")]
        batches = [order[start:end] for start, end in pairwise(self.batching.bounds(len(order)))]
        return (
            [batches[index] for index in random.permutation(len(batches))] if self.batching.rect else batches
        )

    def _output_size(self, images: np.ndarray, random: np.random.Generator) -> tuple[tuple[int, int], float]:
        """A batch's width and height, and the factor by which its content is scaled."""
        side, multiple = self.batching.image_size, self.batching.size_multiple
        resize = 1.0
        if self.batching.multi_scale:
            resize = (
                max(round(side * random.uniform(0.5, 1.5) / multiple), min(2, side // multiple))
                * multiple
                / side
            )
        extent = self.sizes[images].max(0) if self.batching.rect else (side, side)
        width, height = (math.ceil(round(length * resize) / multiple) * multiple for length in extent)
        return (width, height), resize
