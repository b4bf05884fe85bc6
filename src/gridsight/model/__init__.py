"""The YOLOv5 network, with the tensor names of YOLOv5's checkpoints."""

from gridsight.model.detector import Detector
from gridsight.model.head import Head
from gridsight.model.presets import PRESETS, load_spec
from gridsight.model.spec import ModelSpec

__all__ = ["PRESETS", "Detector", "Head", "ModelSpec", "load_spec"]
