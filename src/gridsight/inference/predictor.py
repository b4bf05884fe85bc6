"""From a stream of frames to a stream of detections."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from gridsight.data.letterbox import Letterbox, Shape
from gridsight.documents import FileError
from gridsight.inference.detections import Detections
from gridsight.inference.engine import Engine
from gridsight.inference.frames import Frame
from gridsight.inference.suppression import Suppression
from gridsight.inference.threads import helper_threads, map_ahead
from gridsight.inference.tiles import Region, Tiling
from gridsight.padding.amounts import whole_number

GPU_BATCH = 16
WAITING_PIXELS = 2**26  # of the images that wait for their batch to fill

Outcome = tuple[Frame, Detections | FileError]


@dataclass
class _Piece:
    """A region of an image, as one input of the network."""

    image: np.ndarray
    region: Region
    letterbox: Letterbox
    input: np.ndarray | None = None
    found: np.ndarray = field(init=False)

    def render(self) -> np.ndarray:
        left, top, right, bottom = self.region
        return self.letterbox.apply(self.image[top:bottom, left:right]) if self.input is None else self.input


_Prepared = tuple[Frame, list[_Piece] | FileError]


class Predictor:
    def __init__(
        self,
        engine: Engine,
        names: Sequence[str],
        size: Shape,
        suppression: Suppression,
        tiling: Tiling | None = None,
        batch_size: int | None = None,
        workers: int | None = None,
    ) -> None:
        self.engine, self.size, self.threads = engine, size, helper_threads(engine.on_gpu, workers)
        self._names, self._suppression, self._tiling = names, suppression, tiling
        default = GPU_BATCH if engine.on_gpu else 1
        self._batch_size = (
            default if batch_size is None else whole_number("--batch-size", batch_size, least=1)
        )

    def run(self, frames: Iterable[Frame], overlap: bool = True) -> Generator[Outcome]:
        """Each frame in order, with its detections or the reason that it could not be read.

        With `overlap`, threads decode ahead and frames wait for a batch. Without, each is answered at once.
        """
        if not overlap:
            for frame in frames:
                yield from self._answer([self._prepare(frame)])
            return
        waiting: list[_Prepared] = []
        pixels = 0
        with closing(
            map_ahead(self._prepare, frames, self.threads, self.threads + self._batch_size)
        ) as ready:
            for frame, pieces in ready:
                waiting.append((frame, pieces))
                pixels += 0 if isinstance(pieces, FileError) else pieces[0].image.size // 3
                if len(waiting) == self._batch_size or pixels > WAITING_PIXELS:
                    yield from self._answer(waiting)
                    waiting, pixels = [], 0
        yield from self._answer(waiting)

    def _prepare(self, frame: Frame) -> _Prepared:
        try:
            image = frame.read()
        except FileError as error:
            return frame, error
        height, width = image.shape[:2]
        multiple = None if self.engine.fixed_shape else self.engine.size_multiple
        pieces = []
        for region in self._tiling.regions(height, width) if self._tiling else [(0, 0, width, height)]:
            shape = region[3] - region[1], region[2] - region[0]
            pieces.append(_Piece(image, region, Letterbox.for_prediction(shape, self.size, multiple)))
        pieces[0].input = pieces[0].render()  # tiles may be thousands, so they are rendered batch by batch
        return frame, pieces

    def _answer(self, prepared: list[_Prepared]) -> Iterator[Outcome]:
        by_shape = defaultdict(list)
        for _, pieces in prepared:
            for piece in [] if isinstance(pieces, FileError) else pieces:
                by_shape[piece.letterbox.padded].append(piece)
        for alike in by_shape.values():
            while alike:
                # Few batch sizes, since on a GPU each new one costs a search for kernels and a graph.
                count = max(
                    size for size in (1, min(4, self._batch_size), self._batch_size) if size <= len(alike)
                )
                batch, alike = alike[:count], alike[count:]
                inputs = np.stack([piece.render() for piece in batch])
                for piece, rows in zip(batch, self.engine.detect(inputs, self._suppression), strict=True):
                    piece.found = piece.letterbox.restore(rows)
                    piece.found[:, :4] += piece.region[:2] * 2
        for frame, pieces in prepared:
            yield frame, pieces if isinstance(pieces, FileError) else self._detections(frame, pieces)

    def _detections(self, frame: Frame, pieces: list[_Piece]) -> Detections:
        rows, image = pieces[0].found, pieces[0].image
        if self._tiling:
            regions, found = [piece.region for piece in pieces], [piece.found for piece in pieces]
            rows = self._tiling.merge(regions, found, self._suppression)
        boxes, scores, classes = rows[:, :4].copy(), rows[:, 4].copy(), rows[:, 5].astype(np.int64)
        size = image.shape[1], image.shape[0]
        return Detections(boxes, scores, classes, self._names, size, frame.path, frame.number, image)
