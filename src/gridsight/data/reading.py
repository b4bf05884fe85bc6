"""From `--data` to a `Dataset`, and what can be said of its files' content."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from gridsight.data.cleaning import clean
from gridsight.data.dataset import TASKS, Dataset, Split, check_task
from gridsight.data.findings import Finding, describe_faults
from gridsight.data.formats.data_yaml import read_data_yaml
from gridsight.data.formats.folder import YAML_SUFFIXES, read_coco_file, read_folder
from gridsight.data.formats.layout import suffix
from gridsight.data.formats.raw import RawDataset
from gridsight.data.identity import content_groups, content_hashes, digest
from gridsight.documents import FileError
from gridsight.errors import InputError


def read_dataset(
    source: str | Path, tasks: Sequence[str] | None = None, skip_bad: bool = False, strict: bool = True
) -> Dataset:
    """Read a data YAML, a COCO JSON file or a folder. Nothing is written, and nothing is cached.

    Only the splits in `tasks` are checked and returned; class numbers do not depend on that choice.
    All faults are raised together as one InputError. With `skip_bad` their files are left out instead,
    as long as labels remain. Without `strict` they are left out whatever remains.
    """
    wanted = [check_task(task) for task in (TASKS if tasks is None else tasks)]
    path = _source_path(source)
    raw = _read_raw(path, wanted)
    splits, findings = {}, raw.findings
    for task in TASKS:
        if task in raw.splits and (task in wanted or not raw.has_splits):
            raw_split = raw.splits.pop(task)
            split = clean(raw_split)
            if len(split) and not len(split.classes):
                # A test split often comes without labels, which matters only to someone who scores it.
                kind = "unlabelled_split" if task == "test" and len(wanted) > 1 else "no_labels"
                where = f" in its {task} split" if raw.has_splits else ""
                message = f"has no usable labels{where}. They are looked for {raw_split.searched}."
                raw_split.note(kind, message, path)
            elif not len(split) and not any(finding.is_fault for finding in raw_split.findings):
                raw_split.note("missing_split", f"has no images in its {task} split. Add some.", path)
            findings += raw_split.findings
            if len(split):
                splits[task] = split
    _raise_faults(path, findings, splits, skip_bad, strict)
    ids = raw.category_ids or list(range(len(raw.names)))
    return Dataset(Path(path), Path(raw.root), raw.names, ids, splits, findings, raw.has_splits)


def _source_path(source: str | Path) -> str:
    path = os.path.expanduser(source)
    if path == "demo" and not os.path.exists(path):
        from gridsight.data.demo import demo_folder

        path = str(demo_folder())
    if not os.path.exists(path):
        raise FileError(
            path or "''", "does not exist. --data takes a data YAML, a COCO JSON file or a folder."
        )
    return os.path.abspath(path)


def _read_raw(path: str, tasks: Sequence[str]) -> RawDataset:
    if os.path.isdir(path):
        return read_folder(path, tasks)
    if suffix(path) in YAML_SUFFIXES:
        return read_data_yaml(path, tasks)
    if suffix(path) == ".json":
        return read_coco_file(path)
    raise FileError(path, "is no data YAML, COCO JSON file or folder. Pass the data set's folder, unpacked.")


def _raise_faults(
    path: str, findings: list[Finding], splits: dict[str, Split], skip_bad: bool, strict: bool
) -> None:
    faults = [finding for finding in findings if finding.is_fault]
    skippable = bool(splits) and not any(fault.kind == "no_labels" for fault in faults)
    if not faults or (skip_bad and skippable) or (splits and not strict):
        return
    lines = [f"{path} cannot be used as it is:", *describe_faults(faults)]
    if skippable:
        lines.append("Correct these files, or pass --skip-bad to leave them out.")
    raise InputError("\n".join(lines))


def identical_images(dataset: Dataset) -> list[Finding]:
    """A finding for each image whose bytes equal those of an image in an earlier split."""
    entries = [(task, image) for task, split in dataset.splits.items() for image in split.images]
    if len(dataset.splits) < 2:
        return []
    findings = []
    for (task, image), first in zip(
        entries, content_groups([image for _, image in entries]).tolist(), strict=True
    ):
        other_task, other = entries[first]
        if other_task != task:
            twin = Finding("", "", other).place(str(dataset.root))
            message = f"is identical to {twin} in the {other_task} split, so scores on it flatter the model."
            findings.append(Finding("identical_images", message, image, None, task))
    return findings


def fingerprints(split: Split) -> np.ndarray:
    """uint64 [I, 2]: hashes of each image file's bytes and of its labels, wherever the set lies."""
    flags = split.ignored + 2 * split.crowd
    table = np.column_stack([split.classes, flags, split.boxes.view(np.int32)]).astype("<i4")
    labels = [digest(table[start:stop].tobytes()) for start, stop in pairwise(split.offsets.tolist())]
    return np.column_stack([content_hashes(split.images), np.array(labels, np.uint64)])
