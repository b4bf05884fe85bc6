"""Non-maximum suppression on the host. It has no time limit, so its result depends on the rows alone."""

from dataclasses import dataclass

import cv2
import numpy as np

from gridsight.errors import InputError
from gridsight.padding.amounts import whole_number

MAX_CANDIDATES = 30_000  # an image; the best ones enter suppression, as in YOLOv5
CLASS_SPACING = 1e7  # pixels; boxes of different classes are moved this far apart


@dataclass(frozen=True)
class Suppression:
    """Which of a network's rows become detections. The defaults are those of `predict`."""

    confidence: float = 0.25  # a score must be above this
    iou: float = 0.45  # a box that overlaps a better one by more is dropped
    max_det: int = 1000
    classes: tuple[int, ...] | None = None  # the only ones to keep
    agnostic: bool = False  # boxes of different classes suppress each other too
    multi_label: bool = False  # a row is a candidate for every class above the threshold, not just its best

    def __post_init__(self) -> None:
        for flag, value in (("--conf-thres", self.confidence), ("--iou-thres", self.iou)):
            if not 0 <= value <= 1:
                raise InputError(f"{flag} must be between 0 and 1, not {value}.")
        whole_number("--max-det", self.max_det, least=1)


VALIDATION = Suppression(0.001, 0.6, 300, multi_label=True)


def suppress(rows: np.ndarray, settings: Suppression) -> np.ndarray:
    """One image's rows `[N, 5 + classes]` as detections `[D, 6]`: corners, score, class; best first."""
    rows = rows[rows[:, 4] > settings.confidence]
    scores = rows[:, 5:] * rows[:, 4:5]
    if settings.multi_label:
        row, label = np.nonzero(scores > settings.confidence)
    else:
        row, label = np.arange(len(rows)), scores.argmax(1)
    score = scores[row, label]
    chosen = _wanted(score, label, settings)
    if len(chosen) > MAX_CANDIDATES:
        chosen = np.sort(chosen[np.argpartition(-score[chosen], MAX_CANDIDATES)[:MAX_CANDIDATES]])
    centre, half = rows[row[chosen], :2], rows[row[chosen], 2:4] / 2
    candidates = np.column_stack((centre - half, centre + half, score[chosen], label[chosen]))
    return _drop_overlaps(candidates.astype(np.float32), settings)


def _wanted(scores: np.ndarray, classes: np.ndarray, settings: Suppression) -> np.ndarray:
    """The indices of the candidates that pass the threshold and the choice of classes."""
    passing = scores > settings.confidence
    return np.flatnonzero(
        passing if settings.classes is None else passing & np.isin(classes, settings.classes)
    )


def _drop_overlaps(candidates: np.ndarray, settings: Suppression) -> np.ndarray:
    """Greedy suppression of `[N, 6]` candidates.

    Whether a box stays depends on better boxes only. So they are taken best first, a chunk at a time, and
    the thousands that a barely trained network adds after the first `max_det` are never compared.
    """
    order = np.argsort(-candidates[:, 4], kind="stable")
    kept, step = order[:0], max(settings.max_det, 256)
    for start in range(0, len(order), step):
        trial = np.concatenate((kept, order[start : start + step]))
        rectangles = candidates[trial, :4].astype(np.float64)
        rectangles[:, 2:] -= rectangles[:, :2]
        if not settings.agnostic:
            rectangles[:, 0] += candidates[trial, 5].astype(np.float64) * CLASS_SPACING
        ranks = range(len(trial), 0, -1)
        kept = trial[np.asarray(cv2.dnn.NMSBoxes(rectangles.tolist(), ranks, 0, settings.iou), np.intp)]
        if len(kept) >= settings.max_det:
            break
    return candidates[kept[: settings.max_det]]
