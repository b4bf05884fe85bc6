"""Measuring a detector's accuracy by the COCO protocol."""

from gridsight.validation.metrics import ClassMetrics, Metrics
from gridsight.validation.run import val
from gridsight.validation.validator import Validator

__all__ = ["ClassMetrics", "Metrics", "Validator", "val"]
