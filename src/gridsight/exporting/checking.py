"""Comparing an export's rows with PyTorch's."""

import cv2
import numpy as np
import torch

from gridsight.errors import GridsightError
from gridsight.exporting.settings import ExportSettings
from gridsight.model import Detector

Trial = tuple[np.ndarray, np.ndarray]  # images [B, 3, H, W], and the rows that they should give

DIFFERENT_IMAGES = 7  # a larger batch repeats them
# By whether the export is in half precision: pixels, share of the box's longer side, and probability.
TOLERANCES = {False: (0.02, 0.001, 0.001), True: (2.0, 0.05, 0.03)}


def make_trials(model: Detector, settings: ExportSettings) -> list[Trial]:
    """One at the export's shape and, if it is dynamic, one at another batch, height and width."""
    shapes, step = [(settings.batch, *settings.size)], model.spec.size_multiple
    if settings.dynamic:
        height, width = (
            step * (count + (count * step == side)) for count, side in zip((5, 8), settings.size, strict=True)
        )
        shapes.append((settings.batch + 1, height, width))
    random, trials = np.random.default_rng(0), []
    for batch, height, width in shapes:
        # Patches with some grain, which stir more of a network than noise alone.
        count = min(batch, DIFFERENT_IMAGES)
        patches = np.array([cv2.resize(random.random((9, 9, 3)), (width, height)) for _ in range(count)])
        pixels = (0.9 * patches + 0.1 * random.random((height, width, 1))).astype(np.float32)
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2)  # channels-last, which torch convolves sooner
        with torch.no_grad():
            rows = torch.cat([model(image) for image in images.split(1)])
        in_turn = np.arange(batch) % count
        trials.append((images.contiguous().numpy()[in_turn], rows.numpy()[in_turn]))
    return trials


def require_close(rows: np.ndarray, expected: np.ndarray, half: bool) -> None:
    pixels, share, probability = TOLERANCES[half]
    allowed = np.full_like(expected, probability)
    allowed[..., :4] = pixels + share * expected[..., 2:4].max(-1, keepdims=True)
    if rows.shape != expected.shape or not (abs(rows - expected) <= allowed).all():
        remedy = "These weights need full precision: leave --half out." if half else "Try another --opset."
        raise GridsightError(f"The export's results differ from PyTorch's, so nothing was written. {remedy}")
