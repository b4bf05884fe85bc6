"""Trained networks on disk: our own format, and YOLOv5's."""

from gridsight.checkpoint.native import Checkpoint, read_native, write_checkpoint
from gridsight.checkpoint.reading import read_checkpoint

__all__ = ["Checkpoint", "read_checkpoint", "read_native", "write_checkpoint"]
