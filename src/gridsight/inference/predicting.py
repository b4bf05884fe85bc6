"""The Python interface that a checkpoint's model and an ONNX file's have in common."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gridsight.documents import FileError
from gridsight.errors import InputError
from gridsight.inference.detections import Detections
from gridsight.inference.engine import Engine
from gridsight.inference.frames import frames_in_memory, is_batch, read_frames
from gridsight.inference.predictor import Predictor
from gridsight.inference.sizes import input_size
from gridsight.inference.sources import find_sources, names_several
from gridsight.inference.suppression import Suppression
from gridsight.inference.tiles import OVERLAP, Tiling
from gridsight.keywords import short_names
from gridsight.padding.amounts import is_listed


class Predicting:
    names: list[str]
    image_size: int | None = None  # the long side that it was trained at, in pixels
    holdout: Any = None  # how training chose its validation images, if the data set had none
    suppression = Suppression()  # the defaults for `predict`

    def engine(self, half: bool = False, augment: bool = False) -> Engine:
        raise NotImplementedError

    def predict(self, images: Any, **options: Any) -> Any:
        """Detect objects in a path, a Pillow image, an RGB array or a tensor, and return its `Detections`.

        A list, a batch, a folder or a glob gives a list of them. `options` are those of `predictor`.
        """
        results = []
        for found in self.stream(images, **options):
            if found.frame is not None:
                raise InputError(
                    f"{found.image} is a video, which may not fit in memory. Loop over `stream`."
                )
            # A file can be read again for drawing, so a long list need not hold its pixels.
            results.append(found if found.image is None else replace(found, pixels=None))
        several = names_several(images) if isinstance(images, str | os.PathLike) else is_batch(images)
        return results if several else results[0]

    def stream(self, source: Any, vid_stride: int = 1, **options: Any) -> Iterator[Detections]:
        """As `predict`, a frame at a time and in constant memory. It also takes videos and cameras."""
        predictor = self.predictor(**options)
        if isinstance(source, str | int | os.PathLike):
            sources = find_sources([source])
            frames, live = read_frames(sources, vid_stride), sources[0].kind == "camera"
            alone = len(sources) == 1 and sources[0].kind == "image"
        else:
            frames, live, alone = frames_in_memory(source), False, not is_batch(source)
        for _, result in predictor.run(frames, overlap=not (alone or live)):
            if isinstance(result, FileError):
                raise result
            yield result

    @short_names
    def predictor(
        self,
        *,
        imgsz: int | Sequence[int] | None = None,
        conf_thres: float | None = None,
        iou_thres: float | None = None,
        max_det: int | None = None,
        classes: Sequence[int | str] | int | str | None = None,
        agnostic_nms: bool = False,
        half: bool = False,
        augment: bool = False,
        tile: int | bool = False,
        tile_overlap: float = OVERLAP,
        batch_size: int | None = None,
        workers: int | None = None,
    ) -> Predictor:
        """The options have the meanings and defaults of `gridsight predict`'s flags; see docs/predict.md."""
        chosen: dict[str, Any] = {"confidence": conf_thres, "iou": iou_thres, "max_det": max_det}
        chosen |= {"agnostic": agnostic_nms or None, "classes": self._class_numbers(classes)}
        suppression = replace(
            self.suppression, **{key: value for key, value in chosen.items() if value is not None}
        )
        engine = self.engine(half, augment)
        size = input_size(imgsz, self.image_size, engine.size_multiple, engine.fixed_shape)
        tiling = Tiling(size if tile is True else (tile, tile), tile_overlap) if tile else None
        return Predictor(engine, self.names, size, suppression, tiling, batch_size, workers)

    def _class_numbers(self, classes: Any) -> tuple[int, ...] | None:
        if classes is None:
            return None
        numbers = []
        for word in map(str, classes if is_listed(classes) else [classes]):
            named = [number for number, name in enumerate(self.names) if name == word]
            if word.isdecimal() and int(word) < len(self.names):
                named = [int(word)]
            if not named:
                some = ", ".join(f"{number} {name!r}" for number, name in enumerate(self.names[:8]))
                raise InputError(
                    f"--classes {word}: the model has no such class. Its {len(self.names)} classes are "
                    f"{some}{', ...' if len(self.names) > 8 else '.'}"
                )
            numbers += named
        return tuple(numbers)
