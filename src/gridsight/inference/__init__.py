"""Running a trained network on images. Importing this does not import torch, and an ONNX file never needs it."""

from gridsight.inference.detections import Detections
from gridsight.inference.loading import load
from gridsight.inference.run import PredictionRun, predict

__all__ = ["Detections", "PredictionRun", "load", "predict"]
