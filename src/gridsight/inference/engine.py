"""What prediction and validation need of a network, whichever runtime runs it."""

from typing import Any, Protocol

import numpy as np

from gridsight.data.letterbox import Shape
from gridsight.inference.suppression import Suppression


class Engine(Protocol):
    size_multiple: int  # of the input's height and width
    fixed_shape: Shape | None  # the only input size that it takes, if there is such
    device: Any  # a torch.device, or its name
    on_gpu: bool

    def detect(self, images: Any, suppression: Suppression) -> list[np.ndarray]:
        """uint8 RGB `[B, H, W, 3]` as each image's detections `[D, 6]`, in the input's pixels."""
