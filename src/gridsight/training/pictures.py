"""The pictures of a run: a batch as the network sees it, and the curves."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from gridsight.boxes import to_corners
from gridsight.files import replacing
from gridsight.inference.drawing import draw_sheet
from gridsight.training.run_folder import Row

SHEET_IMAGES = 16
CURVES = {
    "train/box_loss": "box loss",
    "train/obj_loss": "objectness loss",
    "train/cls_loss": "class loss",
    "x/lr": "learning rate",
    "metrics/precision": "precision",
    "metrics/recall": "recall",
    "metrics/mAP_0.5": "mAP50",
    "metrics/mAP_0.5:0.95": "mAP50-95",
}


def save_batch(images: Tensor, labels: Tensor, names: Sequence[str], path: Path) -> None:
    """Draw a batch's images `[B, 3, H, W]` and label rows `[N, 6]`, both on the CPU."""
    pixels = np.rint(images.numpy().transpose(0, 2, 3, 1) * 255).astype(np.uint8, order="C")
    rows = labels.numpy()
    rows = rows[rows[:, 4] > 0]
    by_image = [rows[rows[:, 0] == index] for index in range(len(pixels))]
    size = np.tile(pixels.shape[2:0:-1], 2)
    boxes = [to_corners(own[:, 2:]) * size for own in by_image]
    with replacing(path) as temporary:
        draw_sheet(list(pixels), boxes, [own[:, 1].astype(int) for own in by_image], names).save(
            temporary, quality=90
        )


def save_curves(history: Sequence[Row], best_epoch: int, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(12, 5.6))
    figure.subplots_adjust(left=0.055, right=0.985, top=0.94, bottom=0.12, wspace=0.28, hspace=0.32)
    epochs = np.arange(1, len(history) + 1)
    for axes, (column, title) in zip(figure.subplots(2, 4).flat, CURVES.items(), strict=True):
        axes.plot(epochs, np.array([row[column] for row in history], float), marker=".", color="#2563eb")
        axes.axvline(best_epoch + 1, color="#94a3b8", linestyle="--", linewidth=1)
        axes.set_title(title, fontsize=11, y=1)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5))
        axes.grid(alpha=0.25)
    figure.supxlabel("epochs done; the dashed line marks best.safetensors", fontsize=10)
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=100)
