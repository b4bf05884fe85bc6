"""A data set in memory: paths and label arrays, whatever format they came from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import numpy as np

from gridsight.data.findings import DROPPED, Finding, describe_faults, describe_notes
from gridsight.data.identity import content_groups
from gridsight.data.names import SINGLE_CLASS, match_classes
from gridsight.errors import InputError

__all__ = ["TASKS", "Dataset", "Finding", "Split"]

TASKS = ("train", "val", "test")


def check_task(task: str) -> str:
    if task not in TASKS:
        raise InputError(f"--task must be one of {', '.join(TASKS)}, not {task!r}.")
    return task


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """I images with N labels. Image i owns the label rows `offsets[i]:offsets[i + 1]`."""

    name: str
    images: list[str]  # absolute paths, sorted
    sizes: np.ndarray  # int32 [I, 2]: width and height in pixels, after EXIF rotation
    offsets: np.ndarray  # int64 [I + 1]
    classes: np.ndarray  # int32 [N]
    boxes: np.ndarray  # float32 [N, 4]: centre x, centre y, width, height as fractions; inside the image
    ignored: np.ndarray  # bool [N]: crowd or difficult; never trained on, and neutral in validation
    crowd: np.ndarray  # bool [N]: those of the ignored that cover many objects
    label_files: list[str]  # per image; empty where an image has none
    lines: np.ndarray  # int32 [N]: the line in that file, or the position among a JSON file's annotations
    image_ids: list[int | str]  # COCO's own ids, else the file's stem, as a number if it is all digits

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        return f"Split({self.name!r}, {len(self)} images, {len(self.classes)} labels)"

    @property
    def owners(self) -> np.ndarray:
        """int64 [N]: the image of each label."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def take(self, indices: Sequence[int] | np.ndarray) -> "Split":
        """These images, in this order, with their labels."""
        chosen = np.asarray(indices, np.int64)
        starts, counts = self.offsets[:-1][chosen], np.diff(self.offsets)[chosen]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        rows = np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
        order = chosen.tolist()
        return replace(
            self._with_rows(rows, offsets),
            images=[self.images[index] for index in order],
            sizes=self.sizes[chosen],
            label_files=[self.label_files[index] for index in order],
            image_ids=[self.image_ids[index] for index in order],
        )

    def without_ignored(self) -> "Split":
        rows = np.flatnonzero(~self.ignored)
        return self._with_rows(rows, np.searchsorted(rows, self.offsets))

    def _with_rows(self, rows: np.ndarray, offsets: np.ndarray) -> "Split":
        columns = ("classes", "boxes", "ignored", "crowd", "lines")
        return replace(self, offsets=offsets, **{name: getattr(self, name)[rows] for name in columns})


@dataclass(frozen=True, eq=False)
class Dataset:
    source: Path  # the file or folder that was named, absolute
    root: Path  # the folder that holds the images and labels; nothing is ever written there
    names: list[str]
    category_ids: list[int]  # each class's number in the files: COCO's own id, else 0 to n - 1
    splits: dict[str, Split]  # keys among TASKS; only "train" if the set has no splits
    findings: list[Finding] = field(default_factory=list, repr=False)
    has_splits: bool = True
    held_out: bool = False  # whether "val" was drawn from the training images

    def split(self, task: str) -> Split:
        """One split. A set that has no splits gives its whole self for any task."""
        check_task(task)
        if not self.has_splits:
            return self.splits["train"]
        if task not in self.splits:
            raise InputError(f"{self.source} has no usable {task} split. Add one, or choose another --task.")
        return self.splits[task]

    def summary(self) -> list[str]:
        """Lines for the terminal: the counts, each kind of note, and the files that were left out."""
        dropped = Counter(finding.split for finding in self.findings if finding.kind in DROPPED)
        counts = []
        for name, split in self.splits.items():
            text = f"{_counted(len(split), 'image')} with {_counted(len(split.classes), 'label')}"
            remarks = {
                "held out of train": self.held_out and name == "val",
                f"of {len(split.classes) + dropped[name]:,} read": dropped[name] and not self.held_out,
                f"{split.ignored.sum():,} crowd or difficult, ignored": split.ignored.any(),
            }
            if said := ", ".join(remark for remark, applies in remarks.items() if applies):
                text += f" ({said})"
            counts.append(f"{name} {text}" if self.has_splits else text)
        lines = ["; ".join([f"Data: {_counted(len(self.names), 'class', 'es')}", *counts])]
        lines += describe_notes(self.findings, str(self.root))
        if faults := describe_faults(self.findings, str(self.root)):
            lines += ["Left out, for these faults:", *faults]
        return lines

    def single_class(self) -> "Dataset":
        if len(self.names) == 1:
            return self
        return self._renumbered([0] * len(self.names), [SINGLE_CLASS], self.category_ids[:1])

    def aligned_to(self, names: Sequence[str]) -> "Dataset":
        """The same labels under a model's class numbers and `names`. InputError if a class has no match."""
        used = sorted({number for split in self.splits.values() for number in np.unique(split.classes)})
        numbers = match_classes(self.names, names, used)
        known = dict(zip(numbers, self.category_ids, strict=True))
        spare = count(max(self.category_ids, default=-1) + 1)
        ids = [known[number] if number in known else next(spare) for number in range(len(names))]
        return self._renumbered(numbers, list(names), ids)

    def _renumbered(self, numbers: list[int], names: list[str], category_ids: list[int]) -> "Dataset":
        table = np.array(numbers, np.int32)
        splits = {task: replace(split, classes=table[split.classes]) for task, split in self.splits.items()}
        return replace(self, names=names, category_ids=category_ids, splits=splits)

    def with_holdout(self, seed: int, share: float = 0.2) -> "Dataset":
        """If there is no validation split, move a seeded `share` of the training images into one.

        Identical images stay on one side, and both sides get labels.
        """
        if "val" in self.splits:
            return self
        if not 0 < share < 1:
            raise InputError(f"The share of images to hold out must be between 0 and 1, not {share}.")
        whole = self.split("train")
        groups = content_groups(whole.images)
        labelled = np.unique(groups[whole.owners[~whole.ignored]])
        if len(labelled) < 2:
            raise InputError(
                f"{self.source} has no validation split, and too few different labelled images to hold "
                "some out. Add images, or name a `val` split in a data.yaml."
            )
        background = np.setdiff1d(groups, labelled)
        wanted = min(max(round(share * len(labelled)), 1), len(labelled) - 1), int(share * len(background))
        # Unlike Generator's, RandomState's stream never changes, so a run resumes under another NumPy.
        shuffled = np.random.RandomState(seed % 2**32).permutation
        chosen = np.concatenate([shuffled(labelled)[: wanted[0]], shuffled(background)[: wanted[1]]])
        held = np.isin(groups, chosen)
        train, val = whole.take(np.flatnonzero(~held)), whole.take(np.flatnonzero(held))
        splits = {"train": train, "val": replace(val, name="val")}
        return replace(
            self,
            splits=splits | {task: self.splits[task] for task in self.splits if task == "test"},
            has_splits=True,
            held_out=True,
        )


def _counted(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"
