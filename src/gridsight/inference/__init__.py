"""Running a trained network on images. Only a checkpoint imports torch; an ONNX file never does."""

from gridsight.inference.detections import Detections
from gridsight.inference.loading import load
from gridsight.inference.run import PredictionRun, predict

__all__ = ["Detections", "PredictionRun", "load", "predict"]
