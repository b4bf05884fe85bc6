"""Comparing an export's rows with PyTorch's."""

import cv2
import numpy as np
import torch

from gridsight.errors import GridsightError
from gridsight.exporting.settings import ExportSettings
from gridsight.model import Detector

Trial = tuple[np.ndarray, np.ndarray]  # images [B, 3, H, W], and the rows that they should give

# By whether the export is in half precision: pixels, share of the box's longer side, and probability.
TOLERANCES = {False: (0.02, 0.001, 0.001), True: (2.0, 0.05, 0.03)}


def make_trials(model: Detector, settings: ExportSettings) -> list[Trial]:
    """One at the export's shape and, if it is dynamic, one at another batch, height and width."""
    shapes, step = [(settings.batch, *settings.size)], model.spec.size_multiple
    if settings.dynamic:
        shapes.append((settings.batch + 1, settings.size[0] + step, settings.size[1] + 2 * step))
    random, trials = np.random.default_rng(0), []
    for batch, height, width in shapes:
        # Patches with some grain, which stir more of a network than noise alone.
        patches = [cv2.resize(random.random((9, 9)), (width, height)) for _ in range(batch * 3)]
        images = (
            0.9 * np.reshape(patches, (batch, 3, height, width)) + 0.1 * random.random((height, width))
        ).astype(np.float32)
        with torch.no_grad():
            trials.append(
                (images, np.concatenate([model(image[None]).numpy() for image in torch.from_numpy(images)]))
            )
    return trials


def require_close(rows: np.ndarray, expected: np.ndarray, half: bool) -> None:
    pixels, share, probability = TOLERANCES[half]
    allowed = np.full_like(expected, probability)
    allowed[..., :4] = pixels + share * expected[..., 2:4].max(-1, keepdims=True)
    if rows.shape != expected.shape or not (abs(rows - expected) <= allowed).all():
        remedy = "These weights need full precision: leave --half out." if half else "Try another --opset."
        raise GridsightError(f"The export's results differ from PyTorch's, so nothing was written. {remedy}")
