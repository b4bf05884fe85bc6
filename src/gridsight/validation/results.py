"""Writing validation's detections `[D, 7]`, which are in the order of their images, for other tools."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gridsight.data.dataset import Split
from gridsight.files import replacing
from gridsight.inference.labels import label_text
from gridsight.inference.naming import unique_stems
from gridsight.inference.outputs import fresh
from gridsight.validation.scoring import detection_rectangles


def write_coco_results(detections: np.ndarray, split: Split, category_ids: Sequence[int], path: Path) -> None:
    """A COCO results list, with the data set's own image and category ids."""
    ids: Sequence[int | str] = split.image_ids
    if len(set(ids)) < len(ids):  # files of one name in several folders
        ids = unique_stems(split.images)
    with replacing(path) as temporary, temporary.open("w") as file:
        separator = ""
        file.write("[")
        for image_id, rows in zip(ids, _by_image(detections, split), strict=True):
            for *box, score, number in detection_rectangles(rows)[:, 1:].tolist():
                box = [round(side, 3) for side in box]
                entry = {"image_id": image_id, "category_id": category_ids[int(number)], "bbox": box}
                file.write(separator + json.dumps(entry | {"score": round(score, 5)}))
                separator = ",\n"
        file.write("]\n")


def write_label_files(detections: np.ndarray, split: Split, folder: Path, with_scores: bool) -> None:
    """A YOLO label file for each image that has detections, under the model's class numbers."""
    folder.mkdir(exist_ok=True)
    for stem, size, rows in zip(
        unique_stems(split.images), split.sizes, _by_image(detections, split), strict=True
    ):
        path = fresh(folder / f"{stem}.txt")
        if len(rows):
            path.write_text(label_text(rows[:, 1:5], rows[:, 6], rows[:, 5] if with_scores else None, size))


def _by_image(detections: np.ndarray, split: Split) -> list[np.ndarray]:
    return np.split(detections, np.searchsorted(detections[:, 0], np.arange(1, len(split))))
