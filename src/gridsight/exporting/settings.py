"""What an export is to be."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from gridsight.data.letterbox import Shape
from gridsight.inference.suppression import Suppression
from gridsight.inference.torch_model import Model


@dataclass(frozen=True)
class ExportSettings:
    size: Shape
    batch: int
    dynamic: bool  # then `size` and `batch` are only an example
    half: bool
    nms: Suppression | None
    opset: int
    explicit_pads: bool

    def metadata(self, model: Model) -> dict[str, str]:
        """`stride` and `names` are in YOLOv5's form. Nothing here tells where the model was made."""
        own: dict[str, Any] = {
            "image_size": max(self.size),
            "size_multiple": model.spec.size_multiple,
            "holdout": model.holdout,
            "nms": self.nms and asdict(self.nms),
        }
        names = str(dict(enumerate(model.names)))
        return {"stride": str(max(model.head.strides)), "names": names, "gridsight": json.dumps(own)}
