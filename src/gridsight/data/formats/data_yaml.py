"""A YOLOv5 `data.yaml`: where each split's images lie, and the names of the classes."""

import os
import re
from collections.abc import Collection
from typing import Any

from gridsight.data.formats.layout import (
    IMAGE_FOLDERS,
    LabelFinder,
    gather_images,
    label_folders,
    note_unclaimed,
    tails,
    task_named,
    typed_path,
)
from gridsight.data.formats.raw import RawDataset
from gridsight.data.formats.yolo import names_near, read_names, read_yolo
from gridsight.data.names import MAX_CLASSES, placeholder_names
from gridsight.documents import FileError, read_yaml

_NOTHING = (None, "", "null", "None", "~")
_ROBOFLOW_ENTRY = re.compile(r"\.\.[/\\]((train|valid|test)[/\\]images)[/\\]?")


def read_data_yaml(path: str, tasks: Collection[str]) -> RawDataset:
    """Only paths and names are taken from the file. Its `download` script is never looked at."""
    settings = read_yaml(path, as_text=True)
    entries = _entries(settings, path)
    base, sources = _locate(entries, settings.get("path"), path)
    places = [source for found in sources.values() for source in found]
    names = _names(settings, path, base)
    if names is None:
        names = names_near([os.path.dirname(path), base, *label_folders(places[0])])
    count = _whole_number(settings, "nc", path)
    if count is not None and names is not None and count != len(names):
        raise FileError(
            path, f"says `nc: {count}`, but names {len(names)} classes. Correct `names`, or remove `nc`."
        )
    if count is not None:
        names = names or placeholder_names(count)

    splits = {}
    for task, found in sources.items():
        if task in tasks or names is None:
            split = splits[task] = gather_images(task, found, base)
            finder = LabelFinder(".txt")
            finder.attach(split)
            if all(map(os.path.isdir, found)):
                note_unclaimed(split, finder.unclaimed(split))
    return read_yolo(_root(places, base), splits, tasks, names, _keypoint_columns(settings, path))


def describes_data(path: str) -> bool:
    """Whether a YAML file that was found in a folder is a data set's, rather than some other settings."""
    try:
        settings = read_yaml(path, as_text=True)
        _entries(settings, path)
    except FileError:
        return False
    return "names" in settings or "nc" in settings


def _entries(settings: Any, path: str) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    for key, value in settings.items() if isinstance(settings, dict) else ():
        task = task_named(key) if isinstance(key, str) and key.isalpha() else None
        if task and value not in (*_NOTHING, []):
            values = value if isinstance(value, list) else [value]
            if not all(isinstance(entry, str) and entry.strip() for entry in values):
                raise FileError(path, f"must give a folder, a list file, or a list of those for `{key}`.")
            entries.setdefault(task, []).extend(map(typed_path, values))
    if not entries:
        reason = "names no split. A data YAML has lines such as `train: images/train`, with a space after the colon."
        raise FileError(path, reason)
    return entries


def _locate(entries: dict[str, list[str]], stated: Any, path: str) -> tuple[str, dict[str, list[str]]]:
    """The folder that entries are relative to, and each entry as an absolute path."""
    home = os.path.dirname(path)
    if stated not in _NOTHING and not isinstance(stated, str):
        raise FileError(path, "must give one folder for `path`.")
    stated = "" if stated in _NOTHING else typed_path(stated)
    # YOLOv5 keeps its YAMLs in `data/`, and takes their paths from the folder above.
    bases = [os.path.join(start, stated) for start in (home, os.path.dirname(home), os.curdir)]
    bases[1:1] = [home] if not stated else []
    bases += [os.path.join(home, tail) for tail in tails(stated)] + [home]
    # Beside the YAML wins over a guess: above it may lie another data set of the same layout.
    guesses = bases[1:3] if stated in ("", os.curdir) else []
    bases = [base for base in bases if base not in guesses or base == home] + guesses

    everything = [entry for found in entries.values() for entry in found]
    exported = {entry: match[1] for entry in everything if (match := _ROBOFLOW_ENTRY.fullmatch(entry))}
    for base in bases:
        for respelled in (exported, {}):
            relative = [respelled.get(entry, entry) for entry in everything if not os.path.isabs(entry)]
            if any(os.path.exists(os.path.join(base, entry)) for entry in relative):
                return os.path.abspath(base), {
                    task: [_moved(respelled.get(entry, entry), base, home) for entry in found]
                    for task, found in entries.items()
                }
    base = bases[0] if os.path.isdir(bases[0]) else home
    return os.path.abspath(base), {
        task: [_moved(e, base, home) for e in found] for task, found in entries.items()
    }


def _moved(entry: str, base: str, home: str) -> str:
    """An entry as it stands if that exists, else the longest end of it that lies beside the YAML."""
    literal = os.path.abspath(os.path.join(base, entry))
    ends = (os.path.join(home, tail) for tail in tails(entry) if tail and not tail.startswith(os.pardir))
    return os.path.abspath(next(filter(os.path.exists, [literal, *ends]), literal))


def _root(places: list[str], base: str) -> str:
    """The smallest folder with the splits and their labels in it."""
    tops = []
    for place in places:
        top = os.path.dirname(place) if os.path.isfile(place) else place
        while top != os.path.dirname(top) and (
            os.path.basename(top).lower() in IMAGE_FOLDERS or task_named(os.path.basename(top))
        ):
            top = os.path.dirname(top)
        tops.append(top)
    inside = [top for top in tops if os.path.join(top, "").startswith(os.path.join(base, ""))]
    return os.path.commonpath(inside) if inside else tops[0]


def _names(settings: dict[Any, Any], path: str, base: str) -> list[str] | None:
    names = settings.get("names")
    if names in _NOTHING:
        return None
    if isinstance(names, str) and re.search(r"\.(names|txt)$", names):
        return read_names(_moved(typed_path(names), base, os.path.dirname(path)))
    if isinstance(names, list) and names and all(isinstance(name, dict) for name in names):
        names = (
            {key: name for pair in names for key, name in pair.items()}
            if len({key for pair in names for key in pair}) == len(names)
            else None
        )
    if isinstance(names, dict):
        numbered = {int(key): name for key, name in names.items() if re.fullmatch(r"[0-9]{1,5}", str(key))}
        if len(numbered) < len(names) or not names:
            raise FileError(path, "must number its `names` from 0, each once, as in `0: cat`.")
        # A gap is a class that was deleted. Its number stays taken, so that the labels keep their meaning.
        names = [
            numbered.get(number, name) for number, name in enumerate(placeholder_names(max(numbered) + 1))
        ]
    if not (
        isinstance(names, list) and 0 < len(names) <= MAX_CLASSES and all(isinstance(n, str) for n in names)
    ):
        reason = "must give `names` as a list such as `[cat, dog]`, or as indented lines such as `0: cat`."
        raise FileError(path, reason)
    return [name.strip() for name in names]


def _whole_number(settings: dict[Any, Any], key: str, path: str) -> int | None:
    value = settings.get(key)
    if value in _NOTHING:
        return None
    if not (isinstance(value, str) and re.fullmatch(r"0*[1-9][0-9]{0,4}(\.0*)?", value)):
        raise FileError(path, f"must give a whole number from 1 to {MAX_CLASSES - 1:,} for `{key}`.")
    return int(float(value))


def _keypoint_columns(settings: dict[Any, Any], path: str) -> int:
    """Pose rows are a box and then keypoints, which must not be taken for a polygon."""
    match settings.get("kpt_shape"):
        case None:
            return 0
        case [str(points), ("2" | "3") as columns] if re.fullmatch("[0-9]{1,4}", points):
            return int(points) * int(columns)
    raise FileError(path, "must give `kpt_shape` as in `[17, 3]`.")
