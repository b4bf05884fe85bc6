"""Training a detector."""

from gridsight.training.run import train
from gridsight.training.run_folder import TrainResult

__all__ = ["TrainResult", "train"]
