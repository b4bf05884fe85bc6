"""The figures that validation gives."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from rich.cells import cell_len, set_cell_size

from gridsight.inference.class_names import printable

CONFIDENCES = np.arange(1000) / 1000  # the thresholds that are tried for the best F1
RECALLS = np.linspace(0, 1, 101)  # where COCO reads the precision


@dataclass(frozen=True)
class ClassMetrics:
    """One class that has labels. Precision and recall are at IoU 0.5 and the run's `best_confidence`."""

    number: int
    name: str
    images: int
    labels: int
    precision: float
    recall: float
    map50: float
    map: float


@dataclass(frozen=True, eq=False)
class Curves:
    """At IoU 0.5, with a row for each of `Metrics.classes`."""

    precision_by_recall: np.ndarray  # [C, len(RECALLS)]
    precision: np.ndarray  # [C, len(CONFIDENCES)], like the next two
    recall: np.ndarray
    f1: np.ndarray


@dataclass(frozen=True)
class Metrics:
    """Means over the classes that have labels. `map` is over IoU 0.5 to 0.95."""

    map: float
    map50: float
    map75: float
    precision: float
    recall: float
    f1: float
    best_confidence: float  # the threshold with the best mean F1; the three figures above are read there
    images: int
    labels: int
    classes: list[ClassMetrics] = field(repr=False)
    curves: Curves = field(repr=False, compare=False)
    folder: Path | None = field(default=None, compare=False)  # where `val` wrote its files

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON."""
        figures = {name: value for name, value in vars(self).items() if name != "curves"}
        return figures | {
            "classes": [asdict(each) for each in self.classes],
            "folder": self.folder and str(self.folder),
        }

    def table(self) -> str:
        rows: list[tuple[str, Metrics | ClassMetrics]] = [("all", self)]
        rows += [(printable(each.name), each) for each in self.classes]
        width = min(max(5, *(cell_len(name) for name, _ in rows)), 32)
        titles = ("images", "labels", "precision", "recall", "mAP50", "mAP50-95")
        best = f"confidence {self.best_confidence:g}, where F1 is best ({self.f1:.3f})"
        lines = ["class".ljust(width) + "".join(f"{title:>11}" for title in titles)]
        for name, row in rows:
            shares = "".join(f"{share:11.3f}" for share in (row.precision, row.recall, row.map50, row.map))
            lines.append(f"{set_cell_size(name, width)}{row.images:11,}{row.labels:11,}{shares}")
        lines.append(f"Precision and recall are at {best}.")
        return "\n".join(lines)

    __str__ = table
