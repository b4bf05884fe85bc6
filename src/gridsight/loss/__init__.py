"""YOLOv5's loss: box, objectness and class terms over the assigner's positives."""

from gridsight.loss.compatible import ComputeLoss
from gridsight.loss.criterion import LossSettings, detection_loss, level_balance

__all__ = ["ComputeLoss", "LossSettings", "detection_loss", "level_balance"]
