"""An audit's result, and its plain-data form."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gridsight.auditing.advice import Advice
from gridsight.auditing.augmented import Augmented
from gridsight.auditing.options import Options
from gridsight.auditing.placement import Setup, label_sizes
from gridsight.auditing.tally import ByAnchor, ByLabel
from gridsight.data.dataset import Dataset, Finding, Split

UNMATCHED = "unmatched_label"


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """What `gridsight.audit` returns. Counts are under the model's anchors as they are, by YOLOv5's rule."""

    dataset: Dataset
    split: Split  # the audited one, without its crowd and difficult labels
    ignored: int  # how many of those there were
    model: str  # where the anchors come from
    setup: Setup
    by_label: ByLabel
    by_anchor: ByAnchor
    augmented: Augmented
    options: Options
    leaks: list[Finding]  # images that are in several splits
    advice: Advice

    def __repr__(self) -> str:
        names = ("images", "labels", "unmatched", "matches", "positives")
        return f"Audit({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    @property
    def images(self) -> int:
        return len(self.split)

    @property
    def labels(self) -> int:
        return len(self.split.classes)

    @property
    def candidates(self) -> int:
        """Pairs of a label and an anchor."""
        return self.labels * self.by_anchor.matches.size

    @property
    def unmatched(self) -> int:
        return int((self.by_label.matches == 0).sum())

    @property
    def matches(self) -> int:
        return int(self.by_anchor.matches.sum())

    @property
    def positives(self) -> int:
        return int(self.by_anchor.positives.sum())

    @property
    def negatives(self) -> int:
        """Slots, each one anchor in one cell, that no label takes."""
        return sum(level["negatives"] for level in self.levels())

    @property
    def colliding(self) -> int:
        """Labels that share a slot with another."""
        return int((self.by_label.rival >= 0).sum())

    @property
    def finding_count(self) -> int:
        return len(self.dataset.findings) + len(self.leaks) + self.unmatched

    @property
    def findings(self) -> list[dict[str, Any]]:
        """What the reader found, images in several splits, then the unmatched labels from the worst down."""
        in_files = [*self.dataset.findings, *self.leaks]
        return [
            asdict(finding) | {"fault": finding.is_fault} for finding in in_files
        ] + self.unmatched_labels()

    def levels(self) -> list[dict[str, Any]]:
        levels = []
        for index, (height, width) in enumerate(self.setup.grids):
            own = {name: values[index].tolist() for name, values in vars(self.by_anchor).items()}
            anchors = zip(
                pixels(self.setup.anchors[index].numpy()), own["matches"], own["positives"], strict=True
            )
            levels.append(
                {
                    "stride": self.setup.strides[index],
                    "grid": [height, width],
                    "matches": sum(own["matches"]),
                    "positives": sum(own["positives"]),
                    "negatives": self.images * height * width * len(own["filled"]) - sum(own["filled"]),
                    "anchors": [
                        dict(zip(("size", "matches", "positives"), row, strict=True)) for row in anchors
                    ],
                }
            )
        return levels

    def classes(self) -> list[dict[str, Any]]:
        weights = {
            "labels": None,
            "unmatched": self.by_label.matches == 0,
            "matches": self.by_label.matches,
            "positives": self.by_label.positives,
        }
        names = self.dataset.names
        sums = {key: np.bincount(self.split.classes, weight, len(names)) for key, weight in weights.items()}
        return [{"name": name} | {key: int(sums[key][i]) for key in sums} for i, name in enumerate(names)]

    def unmatched_labels(self, limit: int | None = None) -> list[dict[str, Any]]:
        """The labels that match no anchor, from the worst ratio down, each as a finding."""
        rows = np.flatnonzero(self.by_label.matches == 0)
        rows = rows[np.argsort(-self.by_label.ratio[rows], kind="stable")][:limit]
        nearest = self.by_label.nearest[rows]
        sizes = pixels(label_sizes(self.split, self.setup.image_size).numpy()[rows])
        anchors = pixels(self.setup.anchors.flatten(0, 1).numpy()[nearest])
        ratios = pixels(self.by_label.ratio[rows], 3)
        return [
            {
                "kind": UNMATCHED,
                "message": f"this {size[0]:g}x{size[1]:g} px box differs from its nearest anchor, "
                f"{anchor[0]:g}x{anchor[1]:g}, by a factor of {ratio:.2f}; "
                f"anchor_t is {self.setup.anchor_t:g}.",
                **origin,
                "split": self.split.name,
                "fault": False,
                "size": size,
                "nearest_anchor": anchor,
                "ratio": ratio,
            }
            for origin, size, anchor, ratio in zip(self._origins(rows), sizes, anchors, ratios, strict=True)
        ]

    def colliding_labels(self, limit: int | None = None) -> list[dict[str, Any]]:
        """The labels that share a slot, each with one of the labels that it shares with."""
        rows = np.flatnonzero(self.by_label.rival >= 0)[:limit]
        pairs = zip(self._origins(rows), self._origins(self.by_label.rival[rows]), strict=True)
        return [own | {"other_line": other["line"], "other_class": other["class"]} for own, other in pairs]

    def _origins(self, rows: np.ndarray) -> list[dict[str, Any]]:
        split, names = self.split, self.dataset.names
        columns = (column[rows].tolist() for column in (split.owners, split.lines, split.classes))
        return [
            {
                "file": split.label_files[image],
                "line": line,
                "image": split.images[image],
                "class": names[cls],
            }
            for image, line, cls in zip(*columns, strict=True)
        ]

    def to_dict(self) -> dict[str, Any]:
        """Everything, as `--json` prints it."""
        options, refit = self.options, self.options.refit
        counts = (
            "images",
            "labels",
            "ignored",
            "candidates",
            "unmatched",
            "matches",
            "positives",
            "negatives",
        )
        return {
            "data": str(self.dataset.source),
            "task": self.split.name if self.dataset.has_splits else None,
            "model": self.model,
            "imgsz": self.setup.image_size,
            "anchor_t": self.setup.anchor_t,
            **{name: getattr(self, name) for name in counts},
            "levels": self.levels(),
            "classes": self.classes(),
            "augmentation": asdict(self.augmented),
            "what_if": {
                "anchor_t": [{"anchor_t": value} | asdict(row) for value, row in options.anchor_t.items()],
                "imgsz": [{"imgsz": value} | asdict(row) for value, row in options.image_size.items()],
                "refit": refit
                and {"anchors": pixels(refit.anchors.numpy()), "automatic": refit.automatic}
                | asdict(refit.counts),
            },
            "advice": asdict(self.advice) | {"command": self.advice.command},
            "collisions": {"slots": int(self.by_anchor.contested.sum()), "labels": self.colliding_labels()},
            "findings": self.findings,
        }

    def place(self, file: str | Path, line: int | None = None) -> str:
        """A file's printable path within the data set, and the line."""
        return Finding("", "", str(file), line).place(str(self.dataset.root))


def pixels(values: np.ndarray, decimals: int = 2) -> list[Any]:
    """Float32 values as nested lists of short, finite decimals."""
    return values.astype(float).clip(max=1e30).round(decimals).tolist()
