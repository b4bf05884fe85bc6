"""Running a network over a split, as often as training asks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gridsight.console import progress
from gridsight.data.dataset import Dataset
from gridsight.data.images import read_image
from gridsight.data.letterbox import Letterbox, Shape
from gridsight.inference.engine import Engine
from gridsight.inference.suppression import VALIDATION, Suppression
from gridsight.inference.threads import helper_threads, map_ahead
from gridsight.validation.metrics import Metrics
from gridsight.validation.scoring import Scorer

if TYPE_CHECKING:
    import torch

CPU_BATCH_PIXELS = 2**19  # a larger batch falls out of the cache, and takes longer an image


class Validator:
    """One split, letterboxed into batches of one shape each.

    An image's input depends on its own size alone, and `shard=(rank, world)` deals out whole batches, so
    the ranks' detections together are those of one process. Batches are kept on `device` between calls if
    they fit in `keep_bytes`. With `single_class`, whatever a network finds counts as class 0.
    """

    def __init__(
        self,
        dataset: Dataset,
        task: str,
        *,
        image_size: int,
        size_multiple: int,
        device: "torch.device | str",
        batch_size: int = 32,
        keep_bytes: int = 0,
        shard: tuple[int, int] = (0, 1),
        suppression: Suppression = VALIDATION,
        single_class: bool = False,
        fixed_shape: Shape | None = None,
        workers: int | None = None,
    ) -> None:
        self.split, self.names = dataset.split(task), dataset.names
        self._device, self._on_gpu = device, not str(device).startswith("cpu")
        self._suppression = replace(suppression, agnostic=True) if single_class else suppression
        self._single_class = single_class
        self._threads = helper_threads(self._on_gpu, workers)
        self._letterboxes = [
            Letterbox.for_validation((height, width), image_size, size_multiple, fixed_shape)
            for width, height in self.split.sizes.tolist()
        ]
        rank, world = shard
        self._batches = self._plan_batches(batch_size)[rank::world]
        self._share = [index for batch in self._batches for index in batch]
        needed = sum(
            3 * height * width for height, width in (self._letterboxes[i].padded for i in self._share)
        )
        self._keeps = needed <= keep_bytes
        self._kept: list[Any] | None = None

    def run(self, engine: Engine, show_progress: bool = False) -> np.ndarray:
        """float32 `[D, 7]` for this shard: image index, corners in original pixels, score, class."""
        found = {}
        with progress("Validating", len(self._share), show_progress) as advance:
            for batch, pixels in zip(self._batches, self._pixels(), strict=True):
                for index, rows in zip(batch, engine.detect(pixels, self._suppression), strict=True):
                    found[index] = self._letterboxes[index].restore(rows)
                advance(len(batch))
        order = sorted(found)
        owners = np.repeat(np.array(order, np.float32), [len(found[index]) for index in order])
        boxes = np.concatenate([np.zeros((0, 6), np.float32), *map(found.__getitem__, order)])
        detections = np.column_stack((owners, boxes))
        if self._single_class:
            detections[:, 6] = 0
        return detections

    def score(self, detections: np.ndarray) -> Metrics:
        """The figures for all shards' `detections` together, joined in any order."""
        return self._scorer.score(detections)

    def save_plots(self, detections: np.ndarray, metrics: Metrics, folder: Path) -> None:
        """Write the curves, the confusion matrix, and sheets of labels and predictions into `folder`."""
        from gridsight.validation import plots

        plots.save_curves(metrics, folder)
        counts, classes = self._scorer.confusion(detections, metrics.best_confidence)
        plots.save_confusion(
            counts, [self.names[number] for number in classes], metrics.best_confidence, folder
        )
        plots.save_sheets(self.split, self.names, detections, metrics.best_confidence, folder)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.split, self.names, self._suppression.max_det)

    def _plan_batches(self, batch_size: int) -> list[list[int]]:
        by_shape = defaultdict(list)
        for index, letterbox in enumerate(self._letterboxes):
            by_shape[letterbox.padded].append(index)
        batches = []
        for (height, width), indices in sorted(by_shape.items()):
            step = (
                batch_size if self._on_gpu else min(batch_size, max(CPU_BATCH_PIXELS // (height * width), 1))
            )
            batches += [indices[start : start + step] for start in range(0, len(indices), step)]
        return batches

    def _pixels(self) -> Iterator[Any]:
        """Each batch as uint8 `[B, H, W, 3]`."""
        if self._keeps and self._kept is None and self._batches:
            import torch

            self._kept = [torch.from_numpy(pixels).to(self._device) for pixels in self._decoded()]
        return self._decoded() if self._kept is None else iter(self._kept)

    def _decoded(self) -> Iterator[np.ndarray]:
        ahead = max([self._threads, *map(len, self._batches)]) * 2
        images = map_ahead(self._input, self._share, self._threads, ahead)
        try:
            for batch in self._batches:
                yield np.stack(list(islice(images, len(batch))))
        finally:
            images.close()

    def _input(self, index: int) -> np.ndarray:
        return self._letterboxes[index].apply(read_image(self.split.images[index]))
