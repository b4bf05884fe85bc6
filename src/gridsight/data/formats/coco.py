"""COCO JSON: one file for each split, with its images, categories and annotations."""

import json
import mmap
import os
import re
import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gridsight.data.findings import Finding
from gridsight.data.formats.layout import (
    LABEL_FOLDERS,
    contents,
    image_folder,
    split_sources,
    suffix,
    task_named,
    typed_path,
)
from gridsight.data.formats.raw import ROW, RawDataset, RawSplit, stem
from gridsight.data.names import MAX_CLASSES, tidy_name
from gridsight.documents import MAX_JSON_BYTES, MEGABYTE, FileError, open_file, read_json

_OTHER_TASKS = re.compile(r"captions|person_keypoints|panoptic|stuff|image_info", re.IGNORECASE)
_COCO_NAME = re.compile(r"instances_.*\.json|.*coco\.json", re.IGNORECASE)
_MAX_CATEGORY_BYTES = 16 * MEGABYTE
_PACKED = struct.Struct("iii??4d")  # laid out as ROW
_SAMPLES = 16
_CATEGORIES = rb'"categories"\s*:\s*(?=\[\s*\{)'
_CATEGORY_ID = rb'"category_id"\s*:\s*"?(-?\d{1,18})'
_UNKNOWN_CLASS, _MALFORMED = -1, -2  # in place of a row's class


class _Category(NamedTuple):
    id: int
    name: str
    parent: str


def find_coco_files(folder: str) -> dict[str, str]:
    """The COCO file of each split in a folder; a single file of no split has the key ""."""
    below = [
        name for name in contents(folder)[1] if name.lower().startswith("annotation") or task_named(name)
    ]
    found, doubtful = defaultdict(list), {}
    for place in (folder, *(os.path.join(folder, name) for name in below)):
        for name in sorted(name for name in contents(place)[0] if suffix(name) == ".json"):
            path = os.path.join(place, name)
            task = _task_of(path, in_split_folder=place != folder) or ""
            if _OTHER_TASKS.match(name):
                continue
            if _COCO_NAME.fullmatch(name) or _has_categories(path):
                found[task].append(path)
            elif task_named(stem(name)):
                doubtful[task] = [path]
    # Beside a sound `train.json`, a `val.json` that does not look like COCO is damaged, not absent.
    for task in doubtful.keys() - found.keys() if found.keys() - {""} else ():
        found[task] = doubtful[task]
    if len(found) > 1:
        found.pop("", None)  # the whole set, from which the splits were made
    for paths in found.values():
        if len(paths) > 1:
            names = ", ".join(os.path.relpath(path, folder) for path in paths[:4])
            raise FileError(folder, f"holds several COCO files for one split ({names}). Pass one as --data.")
    return {task: paths[0] for task, paths in found.items()}


def _task_of(path: str, in_split_folder: bool = True) -> str | None:
    words = re.findall(r"[a-z]+", stem(path).lower())
    words[:0] = [os.path.basename(os.path.dirname(path))] if in_split_folder else []
    return next(filter(None, map(task_named, words)), None)


def read_coco(files: dict[str, str], tasks: Collection[str]) -> RawDataset:
    """Read the splits in `tasks`. Classes come from all `files`, matched by name, in order of id."""
    # Where files number a class differently, the id that scores are reported under comes first.
    paths: dict[str, str] = {task: files[task] for task in ("val", "test", "train") if task in files}
    categories = {task: _categories(path) for task, path in paths.items()}
    parents = _unused_parents({paths[task]: found for task, found in categories.items()})
    keys = {task: _class_keys(found, parents, paths[task]) for task, found in categories.items()}
    ids: dict[tuple[str, int], int] = {}
    taken: set[int] = set()
    spare = count(1 + max(chain(*keys.values()), default=0))
    for number, key in chain(*(found.items() for found in keys.values())):
        if key not in ids:
            ids[key] = next(spare) if number in taken else number
            taken.add(number)
    order = sorted(ids, key=ids.__getitem__)
    if not 0 < len(order) <= MAX_CLASSES:
        path = next(iter(files.values()))
        read_json(path, lambda _: None)  # a syntax error says more
        reason = f"needs COCO's `categories`: 1 to {MAX_CLASSES:,}, each with an `id` and a `name`."
        raise FileError(path, reason)
    classes = {key: index for index, key in enumerate(order)}
    splits = {}
    for task in files.keys() & set(tasks):
        split = splits[task] = RawSplit(task, searched="in its `annotations`")
        try:
            _read_split(split, files[task], {str(number): classes[key] for number, key in keys[task].items()})
        except FileError as error:
            split = splits[task] = RawSplit(task)
            split.note("bad_label_file", error.reason, error.file, error.line)
    notes = [
        Finding(
            "unused_category", f"has a parent category {name[:80]!r} with no labels, which is no class.", path
        )
        for name, path in {parent.name: path for parent, path in parents.items()}.items()
    ]
    names, category_ids = [name for name, _ in order], [ids[key] for key in order]
    return RawDataset(_root(files.values(), splits.values()), names, splits, True, category_ids, notes)


def _root(files: Iterable[str], splits: Iterable[RawSplit]) -> str:
    home = Path(os.path.commonpath([os.path.dirname(path) for path in files]))
    images = [Path(image) for split in splits for image in split.images[:1]]
    beside = any(image.is_relative_to(home.parent) and not image.is_relative_to(home) for image in images)
    return str(home.parent if beside or home.name.lower() in LABEL_FOLDERS else home)


@contextmanager
def _mapped(path: str) -> Iterator[Any]:
    descriptor, size = open_file(path, MAX_JSON_BYTES)
    with (
        os.fdopen(descriptor, "rb"),
        mmap.mmap(descriptor if size else -1, size or 1, access=mmap.ACCESS_READ) as data,
    ):
        yield data


def _has_categories(path: str) -> bool:
    with suppress(FileError), _mapped(path) as data:
        return all(data.find(key, 0) >= 0 for key in (b'"categories"', b'"images"'))
    return False


def _categories(path: str) -> list[_Category]:
    """The first `categories` in a file that is a list of them, in order of id.

    They are picked out without parsing the whole file, which for a split that nobody asked for would
    take far longer than the work in hand.
    """
    with _mapped(path) as data:
        starts = [match.end() for match in islice(re.finditer(_CATEGORIES, data), _SAMPLES)]
        for start in starts:
            text = data[start : start + _MAX_CATEGORY_BYTES].decode(errors="replace")
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                return sorted(set(map(_category, json.JSONDecoder().raw_decode(text)[0])))
    return []


def _category(entry: dict[str, Any]) -> _Category:
    number = int(_id_text(entry["id"]))
    name = tidy_name(_id_text(entry["name"])) or f"class{number}"
    return _Category(number, name, tidy_name(str(entry.get("supercategory") or "")))


def _unused_parents(categories: dict[str, list[_Category]]) -> dict[_Category, str]:
    """Categories that stand above others and have no labels in any file, each with a file that lists it."""
    unused: dict[_Category, str] = {}
    used: set[_Category] = set()
    for path, found in categories.items():
        above = {category.parent for category in found}
        if parents := [each for each in found if each.name in above and each.parent != each.name]:
            with _mapped(path) as data:
                numbers = {int(number) for number in set(re.findall(_CATEGORY_ID, data))}
            used |= {parent for parent in parents if parent.id in numbers}
            unused |= dict.fromkeys(parents, path)
    return {parent: path for parent, path in unused.items() if parent not in used}


def _class_keys(
    categories: list[_Category], left_out: Collection[_Category], path: str
) -> dict[int, tuple[str, int]]:
    """For each id, what identifies its class across files: its name, and how many before it share that."""
    keys: dict[int, tuple[str, int]] = {}
    repeats: defaultdict[str, Iterator[int]] = defaultdict(count)
    for category in categories:
        if category.id in keys:
            raise FileError(path, f"has two categories with the id {category.id}. Give each its own.")
        if category not in left_out:
            keys[category.id] = (category.name, next(repeats[category.name]))
    return keys


def _id_text(value: Any) -> str:
    """Tools write one id as 7, 7.0 or "7"."""
    if not isinstance(value, int | float | str):
        raise TypeError
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _read_split(split: RawSplit, path: str, classes: dict[str, int]) -> None:
    mentioned: dict[str, int] = {}  # image ids, numbered as annotations name them

    def shrink(entry: dict[str, Any]) -> Any:
        # As Python objects, a large set's polygons would take gigabytes.
        if "image_id" not in entry or "file_name" in entry:
            return entry
        try:
            image = mentioned.setdefault(_id_text(entry["image_id"]), len(mentioned))
        except TypeError:
            return None
        try:
            number = classes.get(_id_text(entry["category_id"]), _UNKNOWN_CLASS)
            crowd = entry.get("iscrowd") in (1, "1")
            return _PACKED.pack(image, number, 0, crowd, crowd, *_corners(entry))
        except (ValueError, TypeError, KeyError, OverflowError):
            return _PACKED.pack(image, _MALFORMED, 0, False, False, 0, 0, 0, 0)

    document = read_json(path, shrink)
    images = document.get("images") if isinstance(document, dict) else None
    annotations = (document.get("annotations") or []) if images else None
    if not (isinstance(images, list) and isinstance(annotations, list)):
        raise FileError(
            path, "needs COCO's lists `images` and `annotations`. Export the labels as COCO JSON."
        )
    places = _read_images(split, path, images)
    del document, images

    nameless = _PACKED.pack(-1, _MALFORMED, 0, False, False, 0, 0, 0, 0)
    packed = bytearray()
    for entry in annotations:
        packed += entry if isinstance(entry, bytes) else nameless
    del annotations
    rows = np.frombuffer(packed, ROW)
    rows["line"] = np.arange(1, len(rows) + 1)
    rows["image"] = np.array([*(places.get(key, -1) for key in mentioned), -1])[rows["image"]]
    for line in rows["line"][rows["image"] < 0].tolist():
        message = "is an annotation whose `image_id` is in no entry of `images`. Add the image, or remove it."
        split.note("missing_image", message, path, line)
    rows = rows[rows["image"] >= 0]
    split.reject_rows(
        rows[rows["class"] == _UNKNOWN_CLASS],
        "bad_class",
        lambda _: (
            "is an annotation whose `category_id` is not in `categories`. Correct it, or add the category."
        ),
    )
    split.reject_rows(
        rows[rows["class"] == _MALFORMED],
        "bad_label_file",
        lambda _: (
            "is an annotation without a `category_id` and a `bbox` of four numbers. Correct or remove it."
        ),
    )
    split.rows = rows[rows["class"] >= 0]


def _corners(annotation: dict[str, Any]) -> tuple[float, float, float, float]:
    if box := annotation.get("bbox"):
        if not isinstance(box, list):
            raise TypeError
        left, top, width, height = map(float, box)
        return left, top, left + width, top + height
    points = np.array([float(value) for polygon in annotation["segmentation"] for value in polygon]).reshape(
        -1, 2
    )
    return *points.min(0), *points.max(0)


def _read_images(split: RawSplit, path: str, entries: list[Any]) -> dict[str, int]:
    """Put the images into `split`, and return the index there of each image id."""
    records: dict[str, tuple[str, list[float], Any]] = {}
    for position, entry in enumerate(entries, 1):
        try:
            key = _id_text(entry["id"])
            name = typed_path(entry.get("file_name") or "/".join(entry["coco_url"].split("/")[-2:]))
            size = [float(entry.get(side) or 0) for side in ("width", "height")]
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            reason = f"needs an `id`, a `file_name` and a size in numbers for image {position}. Correct it."
            raise FileError(path, reason) from None
        if records.setdefault(key, (name, size, entry["id"]))[0] != name:
            raise FileError(path, f"gives the id {key[:80]} to two images. Give each its own.")
    located = _locate([name for name, _, _ in records.values()], path)
    places, sizes, split.image_ids = {}, [], []
    for image, (key, (_, size, given)) in sorted(
        zip(located, records.items(), strict=True), key=lambda pair: pair[0]
    ):
        if split.images and split.images[-1] == image:
            split.note("repeated_image", "has two ids; it counts once, with the labels of both.", image)
        else:
            split.images.append(image)
            split.image_ids.append(given if isinstance(given, int | str) else key)
            sizes.append(size)
        places[key] = len(split.images) - 1
    split.label_files, split.stated_sizes = [path] * len(sizes), np.array(sizes)
    return places


def _locate(names: list[str], path: str) -> list[str]:
    """Each `file_name` as an absolute path, in whichever usual place holds most of a sample of them."""
    home = os.path.dirname(path)
    tag, task = stem(path).removeprefix("instances_"), _task_of(path)
    folders = []
    for start in (home, os.path.dirname(home)):
        images = image_folder(start)
        folders += [
            os.path.join(images, tag),
            os.path.join(start, tag),
            *split_sources(start).get(task or "", ()),
        ]
        folders += [images, start, os.path.join(start, "data")]
    folders = list(dict.fromkeys(filter(os.path.isdir, folders)))
    options = [(folder, names) for folder in folders]
    for keep in (2, 1):  # names that begin with another computer's folders
        ends = [os.sep.join(name.split(os.sep)[-keep:]) for name in names]
        if len(set(ends)) == len(set(names)):
            options += [(folder, ends) for folder in folders]

    def hits(option: tuple[str, list[str]]) -> int:
        sample = option[1][:: len(names) // _SAMPLES + 1]
        return sum(os.path.isfile(os.path.join(option[0], name)) for name in sample)

    folder, chosen = max(options, key=hits)
    return [os.path.normpath(os.path.join(folder, name)) for name in chosen]
