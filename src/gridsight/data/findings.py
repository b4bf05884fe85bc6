"""What reading a data set turned up, and how that is told."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# Each kind, with the words that follow its count. What is unambiguous is put right and noted.
NOTES = {
    "clipped": "boxes clipped to the image",
    "zero_area": "boxes dropped for having no area",
    "outside": "boxes dropped for lying outside the image",
    "duplicate": "repeated labels counted once",
    "swapped_corners": "boxes with their corners put in order",
    "background": "images with no label file, taken as background",
    "no_image": "label files with no image",
    "repeated_image": "images listed again, counted once",
    "shared_labels": "images that share a label file",
    "unlisted": "labelled images that are in no split",
    "resized": "images resized since they were labelled",
    "unused_category": "unused parent categories left out",
    "unlabelled_split": "splits with no labels",
    "identical_images": "images that are also in another split",
}
DROPPED = ("zero_area", "outside", "duplicate")  # the notes that each stand for one label fewer
# What is ambiguous stops the work, or is left out when the user asks for that.
FAULTS = {
    "pixel_coordinates": "rows in pixels, not fractions",
    "fraction_coordinates": "boxes in fractions, not pixels",
    "bad_class": "labels of an unknown class",
    "not_a_number": "labels with a value that is not a number",
    "column_count": "rows with a wrong number of columns",
    "negative_size": "boxes of negative size",
    "size_mismatch": "images of another size than their labels state",
    "too_many_labels": "images with too many labels",
    "bad_label_file": "unreadable label files or entries",
    "unreadable_image": "unreadable images",
    "missing_image": "missing images",
    "missing_split": "missing splits",
    "no_labels": "splits with no labels",
}


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str  # a key of NOTES or FAULTS
    message: str
    file: str
    line: int | None = None  # from 1; in a JSON file, the annotation's position
    split: str | None = None

    @property
    def is_fault(self) -> bool:
        return self.kind in FAULTS

    def place(self, root: str = "") -> str:
        """The file, relative to `root` if it lies there, and the line."""
        file = self.file.removeprefix(root + os.sep) if root else self.file
        file = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in file)
        return f"{file}:{self.line}" if self.line else file

    def __str__(self) -> str:
        return f"{self.place()}: {self.message}"


def by_kind(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.kind].append(finding)
    return groups


def heading(kind: str, count: int) -> str:
    return f"{(NOTES | FAULTS).get(kind, kind)}: {count:,}"


def describe_notes(findings: Sequence[Finding], root: str, examples: int = 2) -> list[str]:
    """One line for each kind of note: its count and first places."""
    return [
        f"  {heading(kind, len(group))} ({', '.join(note.place(root) for note in group[:examples])}"
        f"{', ...' if len(group) > examples else ''})"
        for kind, group in by_kind(finding for finding in findings if not finding.is_fault).items()
    ]


def describe_faults(findings: Sequence[Finding], root: str = "") -> list[str]:
    """Each kind of fault with its count, then a line for each fault; for the first few, if they are many."""
    faults = [finding for finding in findings if finding.is_fault]
    shown = len(faults) if len(faults) <= 100 else 10
    lines = []
    for kind, group in by_kind(faults).items():
        lines.append(f"  {heading(kind, len(group))}")
        lines += [f"    {fault.place(root)}: {fault.message}" for fault in group[:shown]]
        if len(group) > shown:
            lines.append(f"    and {len(group) - shown:,} more, which `gridsight audit --json` lists")
    return lines
