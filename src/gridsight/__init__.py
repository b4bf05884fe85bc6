"""Train YOLOv5 detectors fast, and see what the training really sees."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gridsight.errors import GridsightError, InputError

if TYPE_CHECKING:
    from gridsight import padding
    from gridsight.assign import build_targets
    from gridsight.auditing import audit
    from gridsight.exporting import export
    from gridsight.inference import Detections, load, predict
    from gridsight.loss import ComputeLoss
    from gridsight.training import train
    from gridsight.validation import val

__all__ = [
    "ComputeLoss",
    "Detections",
    "GridsightError",
    "InputError",
    "audit",
    "build_targets",
    "export",
    "load",
    "padding",
    "predict",
    "train",
    "val",
]

_HOMES = {
    "ComputeLoss": "loss",
    "Detections": "inference",
    "audit": "auditing",
    "build_targets": "assign",
    "export": "exporting",
    "load": "inference",
    "predict": "inference",
    "train": "training",
    "val": "validation",
}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `--help` and `pad plan` must not pay.
    if name == "padding":
        return import_module("gridsight.padding")
    if name in _HOMES:
        return getattr(import_module(f"gridsight.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gridsight' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
