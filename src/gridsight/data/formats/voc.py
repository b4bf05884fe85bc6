"""Pascal VOC: an XML file for each image, and optionally `ImageSets/Main` lists that make the splits."""

import os
from collections import defaultdict
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from gridsight.data.formats.layout import (
    MAX_LIST_BYTES,
    child,
    contents,
    name_key,
    note_unlisted,
    set_images,
    suffix,
    task_named,
    typed_path,
)
from gridsight.data.formats.raw import ROW, RawDataset, RawSplit, read_each, stem
from gridsight.data.headers import IMAGE_SUFFIXES
from gridsight.data.names import tidy_name
from gridsight.documents import FileError, decode_lines, read_bytes, read_xml

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Object(NamedTuple):
    name: str
    line: int
    difficult: bool
    corners: list[float]  # pixels, taken as they stand: a box from 10 to 30 is 20 wide


def read_voc(root: str, splits: dict[str, RawSplit]) -> RawDataset:
    """Fill in every split's labels. Classes are numbered in the order of their names, over all splits."""
    met: dict[str, int] = {}
    for split in splits.values():
        _read_labels(split, met)
    names = sorted(met, key=lambda name: name.zfill(12) if name.isdecimal() else name)
    numbers = np.argsort([met[name] for name in names])
    for split in splits.values():
        split.rows["class"] = numbers[split.rows["class"]]
    return RawDataset(root, names, splits)


def pair_by_filename(split: RawSplit, paths: list[str]) -> list[str]:
    """Give XML files that share no image's stem to the image in their `<filename>`, and return the others."""
    free = defaultdict(list)
    for index, (image, label_file) in enumerate(zip(split.images, split.label_files, strict=True)):
        if not label_file:
            free[name_key(stem(image))].append(index)
    unclaimed = []
    for path in paths:
        try:
            named = _text(read_xml(path)[0], "filename") if free else ""
        except FileError:
            named = ""
        candidates = free.get(_stem_key(os.path.basename(typed_path(named))), [])
        if len(candidates) == 1:
            split.label_files[candidates.pop()] = path
        else:
            unclaimed.append(path)
    return unclaimed


def _stem_key(name: str) -> str:
    return name_key(name.rpartition(".")[0] if suffix(name) in IMAGE_SUFFIXES | {".xml"} else name)


def image_set_lists(folder: str) -> dict[str, str]:
    """The list file of each split in `ImageSets/Main`, with `trainval` only if there is no `train`."""
    sets = child(folder, "imagesets")
    if not sets:
        return {}
    main = child(sets, "main") or sets
    stems = {
        name[:-4].lower(): os.path.join(main, name)
        for name in sorted(contents(main)[0])
        if suffix(name) == ".txt"
    }
    lists = {task: path for name, path in stems.items() if (task := task_named(name))}
    # Conversion scripts often leave empty lists behind.
    lists = {task: path for task, path in lists.items() if read_bytes(path, MAX_LIST_BYTES).strip()}
    if "train" not in lists and "trainval" in stems:
        lists["train"] = stems["trainval"]
    return lists


def divide(whole: RawSplit, lists: dict[str, str], top: str) -> dict[str, RawSplit]:
    """Share out the images under the folder `top` as the lists say."""
    label_files = dict(zip(whole.images, whole.label_files, strict=True))
    by_name = defaultdict(list)
    for image in whole.images:
        name = image.removeprefix(os.path.join(top, "")).rpartition(".")[0]
        for key in {name, name_key(name), name_key(stem(image))}:
            by_name[key].append(image)
    splits = {task: RawSplit(task, searched=whole.searched) for task in lists}
    listed: dict[str, list[str]] = {task: [] for task in lists}
    for task, path in lists.items():
        for number, line in enumerate(decode_lines(read_bytes(path, MAX_LIST_BYTES), path), 1):
            name = typed_path(line)
            keys = (name, _stem_key(name), _stem_key(os.path.basename(name)))
            if found := next(filter(None, map(by_name.get, keys)), None):
                listed[task] += found
            elif line:
                message = f"names {line[:200]!r}, but there is no such image. Restore it, or remove the line."
                splits[task].note("missing_image", message, path, number)
    if stem(lists.get("train", "")).lower() == "trainval":
        listed["train"] = list(set(listed["train"]).difference(listed.get("val", ())))
    for task, split in splits.items():
        set_images(split, listed[task])
        split.label_files = [label_files[image] for image in split.images]
    first = splits.get("train") or next(iter(splits.values()))
    for finding in whole.findings:
        first.note(finding.kind, finding.message, finding.file, finding.line)
    note_unlisted(splits, filter(label_files.get, label_files.keys() - set().union(*listed.values())))
    return splits


def _read_labels(split: RawSplit, met: dict[str, int]) -> None:
    sizes = split.stated_sizes = np.zeros((len(split.images), 2))
    packed = bytearray()
    for image, result in enumerate(read_each(_read_file, split.label_files, f"Reading {split.name} labels")):
        if isinstance(result, FileError):
            split.reject(image, "bad_label_file", result)
        elif result:
            sizes[image], objects = result
            some = [
                (image, met.setdefault(name, len(met)), *rest, False, box) for name, *rest, box in objects
            ]
            packed += np.array(some, ROW).tobytes()
    rows = split.rows = np.frombuffer(packed, ROW)
    corners = rows["corners"]
    # Some tools write a box that was dragged up or left just as it was dragged.
    for row in rows[(corners[:, 2:] < corners[:, :2]).any(1)]:
        message = "has a minimum above its maximum; the two were swapped."
        split.note("swapped_corners", message, split.label_files[row["image"]], int(row["line"]))
    corners[:] = np.sort(corners.reshape(-1, 2, 2), axis=1).reshape(-1, 4)


def _read_file(path: str) -> tuple[list[float], list[_Object]]:
    root, lines = read_xml(path)
    if root.tag != "annotation":
        raise FileError(
            path, f"starts with <{root.tag[:40]}>, not Pascal VOC's <annotation>. Export it as VOC.", 1
        )

    def number(parent: Element, tag: str) -> float:
        text = _text(parent, tag)
        try:
            return float(text.replace(",", "."))
        except ValueError:
            reason = f"needs a number in <{tag}>, and has {text[:40]!r}. Correct it."
            raise FileError(path, reason, lines.get(parent.find(tag), lines[parent])) from None  # type: ignore[arg-type]

    size = root.find("size")
    stated = [
        number(size, tag) if size is not None and _text(size, tag) else 0 for tag in ("width", "height")
    ]
    objects = []
    for element in root.iter("object"):
        name, box = tidy_name(_text(element, "name")), element.find("bndbox")
        if not name or box is None:
            raise FileError(path, "has an <object> without a <name> or a <bndbox>. Add it.", lines[element])
        difficult = _text(element, "difficult").lower() in ("1", "1.0", "true", "yes")
        objects.append(_Object(name, lines[element], difficult, [number(box, tag) for tag in _CORNERS]))
    return stated, objects


def _text(parent: Element, tag: str) -> str:
    return (parent.findtext(tag) or "").strip()
