"""Running an exported detector with ONNX Runtime, without torch."""

import ast
import json
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from gridsight.data.images import MAX_IMAGE_SIZE
from gridsight.data.letterbox import Shape
from gridsight.data.names import MAX_CLASSES, placeholder_names
from gridsight.documents import MEGABYTE, FileError, read_bytes
from gridsight.errors import InputError, require_extra
from gridsight.inference.onnx_session import Session
from gridsight.inference.predicting import Predicting
from gridsight.inference.sizes import say_once
from gridsight.inference.suppression import Suppression, suppress

MAX_ONNX_BYTES = 2047 * MEGABYTE
MAX_NAMES_LENGTH = 4 * MEGABYTE
MAX_FIXED_BATCH = 4096
DECODED_ROWS = "rows"  # in an export with suppression, the value that it starts from
INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class OnnxModel(Predicting):
    """An export of gridsight's or YOLOv5's. It is its own `Engine`."""

    def __init__(self, content: bytes, path: Path, device: Any = None) -> None:
        self._path, self._session = path, Session(content, path, device)
        self.device, self.on_gpu = self._session.device, self._session.device != "cpu"
        inputs, outputs, metadata = self._session.inputs, self._session.outputs, self._session.metadata
        if (
            len(inputs) != 1
            or len(inputs[0].shape) != 4
            or inputs[0].shape[1] != 3
            or inputs[0].type not in INPUT_TYPES
        ):
            raise FileError(path, "does not take images as [B, 3, H, W] floats. Give a YOLOv5 export.")
        if len(outputs) == 2 and len(outputs[1].shape) == 4:
            raise FileError(path, "is a segmentation model. Only YOLOv5's detectors are supported.")
        batch, _, height, width = (side if isinstance(side, int) else 0 for side in inputs[0].shape)
        if max(height, width) > MAX_IMAGE_SIZE or batch > MAX_FIXED_BATCH:
            raise FileError(path, f"takes {inputs[0].shape}, which is past the limits. Export it smaller.")
        self._dtype, self._fixed_batch = INPUT_TYPES[inputs[0].type], batch
        self.fixed_shape: Shape | None = (height, width) if height and width else None
        try:
            self._read_metadata(metadata, outputs[0].shape)
        except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError):
            raise FileError(path, "lacks sound `names` or `stride` metadata. Export it again.") from None
        self._content = content if self._built_in else b""

    @classmethod
    def open(cls, path: Path, device: Any = None) -> Self:
        return cls(read_bytes(path, MAX_ONNX_BYTES), path, device)

    def __call__(self, images: Any) -> np.ndarray:
        """The file's first output for `[B, 3, H, W]` RGB values from 0 to 1."""
        return self._run(self._session, np.asarray(images))

    def engine(self, half: bool = False, augment: bool = False) -> Self:
        if augment:
            raise InputError("--augment needs a checkpoint, not an ONNX file.")
        if half and self._dtype != np.float16:
            say_once("An ONNX file runs in the precision that it was exported with. Export it with --half.")
        return self

    def detect(self, images: np.ndarray, suppression: Suppression) -> list[np.ndarray]:
        planes = np.empty((len(images), 3, *images.shape[1:3]), np.float32)
        for image, own in zip(images, planes, strict=True):
            for channel, plane in zip(cv2.split(image), own, strict=True):
                np.divide(channel, np.float32(255), out=plane)
        if self._built_in and self._covers(suppression):
            found = self._run(self._session, planes)[:, : suppression.max_det]
            return [rows[rows[:, 4] > suppression.confidence] for rows in found]
        batch = self._run(self._without_suppression if self._built_in else self._session, planes)
        if batch.ndim != 3 or batch.shape[2] != 5 + len(self.names):
            anchor_free = batch.shape[1:2] == (4 + len(self.names),)
            kind = "is an anchor-free model" if anchor_free else f"gives {list(batch.shape)}"
            raise FileError(self._path, f"{kind}. Only YOLOv5's rows [B, N, 5 + classes] are supported.")
        return [suppress(rows, suppression) for rows in batch]

    def _run(self, session: Session, images: np.ndarray) -> np.ndarray:
        step, results = self._fixed_batch or len(images), []
        for start in range(0, len(images), step):
            part: np.ndarray = images[start : start + step].astype(self._dtype, copy=False)
            filled = part if len(part) == step else np.resize(part, (step, *part.shape[1:]))
            results.append(session.run(filled)[0][: len(part)].astype(np.float32, copy=False))
        return results[0] if len(results) == 1 else np.concatenate(results)

    def _covers(self, asked: Suppression) -> bool:
        """Whether what is asked for can be picked from what the file's own suppression leaves."""
        own = self.suppression
        same_rule = (asked.iou, asked.agnostic, asked.classes, asked.multi_label) == (
            own.iou,
            own.agnostic,
            None,
            False,
        )
        return same_rule and asked.confidence >= own.confidence and asked.max_det <= own.max_det

    @cached_property
    def _without_suppression(self) -> Session:
        require_extra("onnx", "onnx")
        import onnx

        model = onnx.load_model_from_string(self._content)
        makers = [index for index, node in enumerate(model.graph.node) if DECODED_ROWS in node.output]
        if not makers:
            raise FileError(self._path, "was changed after export, and runs with its own thresholds only.")
        say_once(f"{self._path} suppresses with other settings than these, so that part of it is bypassed.")
        del model.graph.node[makers[0] + 1 :], model.graph.output[:]
        model.graph.output.append(
            onnx.helper.make_tensor_value_info(DECODED_ROWS, onnx.TensorProto.FLOAT, None)
        )
        return Session(model.SerializeToString(), self._path, self.device)

    def _read_metadata(self, metadata: dict[str, str], output_shape: list[Any]) -> None:
        if "names" in metadata:
            given = ast.literal_eval(metadata["names"][:MAX_NAMES_LENGTH])
            self.names = [str(given[number]) for number in range(len(given))]
        else:
            self.names = placeholder_names(min(output_shape[2] - 5, MAX_CLASSES))
        self.size_multiple = int(metadata.get("stride", 32))
        extra = dict(json.loads(metadata.get("gridsight", "{}")))
        self.size_multiple = int(extra.get("size_multiple", self.size_multiple))
        self.image_size, self.holdout = extra.get("image_size"), extra.get("holdout")
        self._built_in = bool(extra.get("nms"))
        if self._built_in:
            self.suppression = Suppression(**extra["nms"])
        if not self.names or not 0 < self.size_multiple <= MAX_IMAGE_SIZE:
            raise ValueError
