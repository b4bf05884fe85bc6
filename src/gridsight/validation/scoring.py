"""Scoring detections against a split's labels, with hotcoco."""

from collections.abc import Sequence
from itertools import compress

import hotcoco
import numpy as np

from gridsight.data.dataset import Split
from gridsight.validation.metrics import CONFIDENCES, ClassMetrics, Curves, Metrics

# The protocol's only way to make a single object neutral is to put its area outside the range that is scored.
SCORED_AREAS = [0.0, 1e12]
IGNORED_AREA = 1e13
MATCH_IOU = 0.5
MAX_CONFUSED_CLASSES = 2000  # the commonest; the matrix grows with the square


def label_rectangles(split: Split) -> np.ndarray:
    """float64 `[N, 4]`: left, top, width and height in pixels."""
    boxes = split.boxes.astype(np.float64) * np.tile(split.sizes[split.owners], 2)
    boxes[:, :2] -= boxes[:, 2:] / 2
    return boxes


def detection_rectangles(detections: np.ndarray) -> np.ndarray:
    """`[D, 7]` detections in float64, with width and height in place of the second corner."""
    rows = detections.astype(np.float64)
    rows[:, 3:5] -= rows[:, 1:3]
    return rows


class Scorer:
    def __init__(self, split: Split, names: Sequence[str], max_det: int) -> None:
        self._split, self._names, self._max_det = split, names, max_det
        counted = split.without_ignored()
        self._classes, self._labels = np.unique(counted.classes, return_counts=True)
        pairs = np.unique(counted.classes.astype(np.int64) * len(split) + counted.owners)
        self._images = np.unique(pairs // max(len(split), 1), return_counts=True)[1]
        self._truth = self._ground_truth(split.crowd)

    def score(self, detections: np.ndarray) -> Metrics:
        found = self._truth.load_res(detection_rectangles(detections))
        evaluation = self._evaluated(found)
        evaluation.accumulate()
        assert evaluation.eval is not None
        precisions = evaluation.eval["precision"][:, :, self._classes, 0, 0]  # [IoU, recall, class]
        ap = precisions.mean(1)
        precision, recall = self._by_confidence(found)
        f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
        # Of equally good thresholds, the one in the middle is the safest.
        ties = np.flatnonzero(f1.sum(0) == f1.sum(0).max())
        best = ties[len(ties) // 2] if f1.any() else 0
        precision_there = np.where(recall[:, best] > 0, precision[:, best], 0)
        columns = self._images, self._labels, precision_there, recall[:, best], ap[0], ap.mean(0)
        classes = [
            ClassMetrics(number, self._names[number], *(column[row].item() for column in columns))
            for row, number in enumerate(self._classes.tolist())
        ]
        means = (ap, ap[0], ap[5], precision_there, recall[:, best], f1[:, best])
        map_, map50, map75, mean_precision, mean_recall, mean_f1 = (
            float(values.mean()) if classes else 0.0 for values in means
        )
        return Metrics(
            map_,
            map50,
            map75,
            mean_precision,
            mean_recall,
            mean_f1,
            float(CONFIDENCES[best]),
            len(self._split),
            int(self._labels.sum()),
            classes,
            Curves(precisions[0].T, precision, recall, f1),
        )

    def confusion(self, detections: np.ndarray, confidence: float) -> tuple[np.ndarray, np.ndarray]:
        """Counts `[K + 1, K + 1]` of true by predicted class, the background last; and the K classes."""
        rows = detection_rectangles(detections[detections[:, 5] > confidence])
        # hotcoco's matrix leaves out the labels of crowds only, and would count what lies on them as wrong.
        neutral = [
            number - 1
            for image in filter(None, self._evaluated(self._truth.load_res(rows), MATCH_IOU).eval_imgs)
            for number in compress(image["dtIds"], image["dtIgnore"][0])
        ]
        truth = self._ground_truth(self._split.ignored)
        found = truth.load_res(np.delete(rows, neutral, 0))
        evaluation = hotcoco.COCOeval(truth, found, "bbox")
        uses = np.bincount(
            np.concatenate((self._split.classes, rows[:, 6].astype(int))), minlength=len(self._names)
        )
        evaluation.params.cat_ids = sorted(np.argsort(-uses)[:MAX_CONFUSED_CLASSES].tolist())
        result = evaluation.confusion_matrix(MATCH_IOU, self._max_det)
        return result["matrix"].astype(np.int64), np.array(result["cat_ids"])

    def _ground_truth(self, crowd: np.ndarray) -> hotcoco.COCO:
        split, boxes = self._split, label_rectangles(self._split)
        return hotcoco.COCO.from_arrays(
            [{"id": index, "width": w, "height": h} for index, (w, h) in enumerate(split.sizes.tolist())],
            [{"id": number, "name": str(number)} for number in range(len(self._names))],
            split.owners,
            split.classes.astype(np.int64),
            boxes,
            area=np.where(split.ignored, IGNORED_AREA, boxes[:, 2] * boxes[:, 3]),
            iscrowd=crowd,
        )

    def _evaluated(self, found: hotcoco.COCO, iou: float | None = None) -> hotcoco.COCOeval:
        evaluation = hotcoco.COCOeval(self._truth, found, "bbox")
        settings = evaluation.params
        settings.area_rng, settings.area_rng_lbl, settings.max_dets = [SCORED_AREAS], ["all"], [self._max_det]
        if iou is not None:
            settings.iou_thrs = [iou]
        evaluation.evaluate()
        return evaluation

    def _by_confidence(self, found: hotcoco.COCO) -> tuple[np.ndarray, np.ndarray]:
        """Precision and recall `[C, len(CONFIDENCES)]` of the detections that score above each threshold."""
        rows = {number: row for row, number in enumerate(self._classes.tolist())}
        owners, scores, matched, neutral = [], [], [], []
        for image in self._evaluated(found, MATCH_IOU).eval_imgs:
            if image and image["category_id"] in rows:
                owners += [rows[image["category_id"]]] * len(image["dtScores"])
                scores += image["dtScores"]
                matched += image["dtMatched"][0]
                neutral += image["dtIgnore"][0]
        steps = len(CONFIDENCES) + 1
        cells = np.array(owners, int) * steps + np.searchsorted(CONFIDENCES, scores)
        counted = ~np.array(neutral, bool)
        claims, hits = (
            np.bincount(cells[chosen], minlength=len(rows) * steps)
            .reshape(-1, steps)[:, :0:-1]
            .cumsum(1)[:, ::-1]
            for chosen in (counted, counted & np.array(matched, bool))
        )
        return np.where(claims > 0, hits / np.maximum(claims, 1), 1), hits / self._labels[:, None]
