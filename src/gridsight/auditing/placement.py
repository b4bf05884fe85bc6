"""A split's labels where training puts them, and the assigner run over them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from gridsight.assign import Grids, Matches, Targets, match, worst_ratio
from gridsight.data.augmentation import scaled_sizes
from gridsight.data.dataset import Split

CHUNK = 16_384  # labels a call to the assigner: its tensors then stay in the processor's cache


@dataclass(frozen=True, eq=False)
class Setup:
    """All that assignment depends on, besides the labels."""

    anchors: Tensor  # [L, A, 2] in pixels
    strides: tuple[int, ...]
    image_size: int
    anchor_t: float

    @property
    def grids(self) -> Grids:
        return tuple((-(-self.image_size // stride),) * 2 for stride in self.strides)

    def assign(self, targets: Targets, nearest: bool = False) -> Matches:
        in_cells = self.anchors / torch.tensor(self.strides).view(-1, 1, 1)
        return match(targets, in_cells, self.grids, self.anchor_t, nearest)


def image_frames(split: Split, image_size: int) -> np.ndarray:
    """Each image on the training square, unaugmented: `[I, 4]` left, top, width and height in pixels."""
    extents = scaled_sizes(split, image_size)
    return np.hstack((image_size / 2 - extents // 2, extents))


def label_sizes(split: Split, image_size: int) -> Tensor:
    """Each label's width and height in pixels of the training square: `[N, 2]` float32."""
    return torch.from_numpy(split.boxes[:, 2:] * scaled_sizes(split, image_size)[split.owners]).float()


def placed_chunks(split: Split, image_size: int) -> Iterator[Targets]:
    """The labels as fractions of the training square, in order, some whole images at a time.

    `image` is the index in the split. `cls` holds the label's row in the split, not its class, so that each
    positive names its label. A split without labels gives one empty chunk.
    """
    frames, owners = image_frames(split, image_size), split.owners
    starts = np.unique(split.offsets[owners[::CHUNK]])[1:].tolist()
    for start, end in pairwise([0, *starts, len(owners)]):
        # Each coordinate is contiguous, a layout that the assigner's arithmetic inherits and vectorises over.
        boxes, frame = split.boxes[start:end].T, frames[owners[start:end]].T
        pixels = np.concatenate((boxes[:2] * frame[2:] + frame[:2], boxes[2:] * frame[2:]))
        fractions = np.ascontiguousarray(pixels / image_size, np.float32)
        yield Targets(
            torch.from_numpy(owners[start:end]), torch.arange(start, end), torch.from_numpy(fractions).T
        )


def ratios(matches: Matches) -> Tensor:
    """The ratios that the assigner compared with `anchor_t`: `[L, A, N]`."""
    return worst_ratio(matches.boxes[:, None, :, 2:], matches.anchors[:, :, None])
