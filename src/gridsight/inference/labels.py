"""YOLOv5's label files."""

from collections.abc import Sequence

import numpy as np


def label_text(
    corners: np.ndarray,
    classes: np.ndarray,
    scores: np.ndarray | None,
    size: Sequence[int],
    centred: bool = True,
) -> str:
    """A line a box: class, centre and size (or corners) as shares of the image's `size`, and any score."""
    low, high = corners[:, :2] / size, corners[:, 2:] / size
    columns = [classes, (low + high) / 2, high - low] if centred else [classes, low, high]
    rows = np.column_stack(columns if scores is None else [*columns, scores]).tolist()
    return "".join(" ".join(f"{value:g}" for value in row) + "\n" for row in rows)
