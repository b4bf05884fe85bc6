"""Cutting a large image into overlapping tiles, and merging what is found in them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gridsight.data.letterbox import Shape
from gridsight.errors import InputError
from gridsight.inference.suppression import Suppression
from gridsight.padding.amounts import whole_number

OVERLAP = 0.2
SMALLEST_TILE = 32
EDGE = 0.01  # of a tile's side; a box this near to a cut is taken to go on beyond it

Region = tuple[int, int, int, int]  # x1, y1, x2, y2 in the image's pixels


@dataclass(frozen=True)
class Tiling:
    shape: Shape  # of a tile, in the image's pixels
    overlap: float = OVERLAP  # the least share of a tile's side that its neighbour sees too

    def __post_init__(self) -> None:
        whole_number("--tile", min(self.shape), least=SMALLEST_TILE)
        if not 0.05 <= self.overlap <= 0.9:
            raise InputError(f"--tile-overlap must be between 0.05 and 0.9, not {self.overlap}.")

    def regions(self, height: int, width: int) -> list[Region]:
        """The whole image, for its large objects; then its tiles, if it needs more than one."""
        rows, columns = self._spans(height, self.shape[0]), self._spans(width, self.shape[1])
        tiles = [(left, top, right, bottom) for top, bottom in rows for left, right in columns]
        return tiles if len(tiles) == 1 else [(0, 0, width, height), *tiles]

    def merge(
        self, regions: Sequence[Region], found: Sequence[np.ndarray], settings: Suppression
    ) -> np.ndarray:
        """Each region's detections `[D, 6]`, in the image's pixels, as one list with each object once.

        A box that its region shows whole stands for its object. Where there is none, the parts are joined.
        """
        if len(regions) == 1:
            return found[0]
        rows = np.concatenate(found)
        source = np.repeat(np.arange(len(regions)), [len(each) for each in found])
        views = np.array(regions, np.float32)[source]
        sides = np.array(self.shape[::-1] * 2)
        cut = (views != regions[0]) & (abs(rows[:, :4] - views) <= np.maximum(EDGE * sides, 2))
        # What is narrower than the overlap is seen whole by some tile, and better than in the whole image.
        narrow = np.tile(rows[:, 2:4] - rows[:, :2], 2) < (self.overlap - 2 * EDGE) * sides
        free = ~np.where(source == 0, narrow.all(1), (cut & narrow).any(1))
        partial = cut.any(1)
        blur = max(regions[0][2:] / sides[:2]) * np.array([-1, -1, 1, 1])  # a pixel of the whole image's view

        def claim(index: int) -> np.ndarray:
            """Take the free boxes from other regions that agree with this one where both regions look."""
            box = rows[index]
            near = np.flatnonzero(free & (rows[:, 0] < box[2]) & (rows[:, 2] > box[0]))
            near = near[(rows[near, 1] < box[3]) & (rows[near, 3] > box[1])]
            near = near[(source[near] != source[index]) & (settings.agnostic | (rows[near, 5] == box[5]))]
            common = _intersection(views[near], views[index])
            slack = np.outer((source[near] == 0) | (source[index] == 0), blur)
            ours, theirs = (_intersection(common, boxes[..., :4]) + slack for boxes in (box, rows[near]))
            shared = _area(_intersection(ours, theirs))
            same = near[shared > min(settings.iou, 0.5) * (_area(ours) + _area(theirs) - shared)]
            free[same] = False
            return same

        merged = []
        for leader in np.lexsort((-rows[:, 4], partial)):
            if free[leader]:
                free[leader] = False
                parts = [leader]
                for part in parts:  # grows, for an object that spans many tiles
                    same = claim(part)
                    parts += same.tolist() if partial[leader] else []
                merged.append([*rows[parts, :2].min(0), *rows[parts, 2:4].max(0), *rows[leader, 4:]])
        result = np.array(merged, np.float32).reshape(-1, 6)
        return result[np.argsort(-result[:, 4], kind="stable")[: settings.max_det]]

    def _spans(self, length: int, side: int) -> list[tuple[int, int]]:
        if length <= side:
            return [(0, length)]
        count = math.ceil((length - side) / (side * (1 - self.overlap))) + 1
        return [
            (start, start + side)
            for start in np.linspace(0, length - side, count).round().astype(int).tolist()
        ]


def _intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    low, high = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:4], second[..., 2:4])
    return np.concatenate((low, high), -1)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:4] - boxes[..., :2]).clip(0).prod(-1)
