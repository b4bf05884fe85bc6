"""Opening a checkpoint or an ONNX file as a model."""

from pathlib import Path
from typing import Any


def load(weights: str | Path, device: Any = None) -> Any:
    """Open a gridsight checkpoint, a YOLOv5 `.pt` or an ONNX export. No code in the file is run.

    The result has `predict`, `stream` and `names`, and calling it on `[B, 3, H, W]` gives decoded rows. A
    checkpoint gives a `Model`, which is a `torch.nn.Module`. Without a `device` its weights stay on the
    CPU, and `predict` uses a copy on the first GPU if there is one.
    """
    if Path(weights).suffix.lower() == ".onnx":
        from gridsight.inference.onnx_model import OnnxModel

        return OnnxModel.open(Path(weights).expanduser(), device)
    from gridsight.inference.torch_model import Model

    return Model.open(weights, device)
