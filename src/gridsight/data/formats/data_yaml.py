"""A YOLOv5 `data.yaml`: where each split's images lie, and the names of the classes."""

import os
import re
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Any

from gridsight.data.formats.layout import (
    LabelFinder,
    gather_images,
    is_part,
    label_folders,
    note_unclaimed,
    suffix,
    tails,
    task_named,
    typed_path,
)
from gridsight.data.formats.raw import RawDataset
from gridsight.data.formats.yolo import names_near, read_names, read_yolo
from gridsight.data.names import MAX_CLASSES, placeholder_names, tidy_name
from gridsight.documents import FileError, read_yaml

_NOTHING = (None, "", "null", "None", "~")
_ROBOFLOW_ENTRY = re.compile(r"^\.\.[/\\]((train|valid|test)[/\\]images)[/\\]?$")


def read_data_yaml(path: str, tasks: Collection[str]) -> RawDataset:
    """Only paths and names are taken from the file. Its `download` script is never looked at."""
    settings = read_yaml(path, as_text=True)
    entries = _entries(settings, path)
    base, sources = _locate(entries, settings.get("path"), path)
    places = [source for found in sources.values() for source in found]
    names = _names(settings.get("names"), path, base)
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
        reason = "names no split. A data YAML has lines such as `train: images/train`; mind the space."
        raise FileError(path, reason)
    return entries


def _locate(entries: dict[str, list[str]], stated: Any, path: str) -> tuple[str, dict[str, list[str]]]:
    """The folder that entries are relative to, and each entry as an absolute path."""
    home = os.path.dirname(path)
    bases = _bases(stated, path)
    typed = list(dict.fromkeys(chain(*entries.values())))
    # Roboflow writes `../train/images` for a folder beside the YAML. One above it would be another set's.
    unexported = {entry: _ROBOFLOW_ENTRY.sub(r"\1", entry) for entry in typed}
    options = [
        (base, spelling) for base in bases for spelling in (unexported, dict(zip(typed, typed, strict=True)))
    ]
    base, spelling = next(
        (
            (base, spelling)
            for base, spelling in options
            if any(
                os.path.exists(os.path.join(base, entry))
                for entry in spelling.values()
                if not os.path.isabs(entry)
            )
        ),
        (bases[0] if os.path.isdir(bases[0]) else home, unexported),
    )
    places = {entry: os.path.abspath(os.path.join(base, spelling[entry])) for entry in typed}
    for absolute in (True, False):
        # Where one entry is right, the file was written for this computer, and the others are missing.
        alike = [entry for entry in typed if os.path.isabs(entry) == absolute]
        if not any(os.path.exists(places[entry]) for entry in alike):
            moved = {entry: _moved(places[entry], home) for entry in alike}
            if len(set((places | moved).values())) == len(set(places.values())):
                places |= moved
    return os.path.abspath(base), {
        task: [places[entry] for entry in found] for task, found in entries.items()
    }


def _bases(stated: Any, path: str) -> list[str]:
    """What `path:` may mean, the likeliest first."""
    if stated not in _NOTHING and not isinstance(stated, str):
        raise FileError(path, "must give one folder for `path`.")
    home, stated = os.path.dirname(path), "" if stated in _NOTHING else typed_path(stated)
    # YOLOv5 keeps its YAMLs in `data/`, and takes their paths from the folder above.
    literal = [os.path.join(start, stated) for start in (home, os.path.dirname(home), os.curdir)]
    return [*literal, *(os.path.join(home, tail) for tail in tails(stated)), home]


def _moved(place: str, home: str) -> str:
    """The longest end of the absolute path `place` that lies in the folder `home`, else `place` itself."""
    ends = (os.path.join(home, tail) for tail in tails(place) if tail)
    return next(filter(os.path.exists, chain([place], ends)), place)


def _root(places: list[str], base: str) -> str:
    """The smallest folder in `base` that holds the splits and their labels; else the first split's."""
    tops = []
    for place in places:
        top = os.path.dirname(place) if os.path.isfile(place) else place
        while top != base and is_part(os.path.basename(top)):
            top = os.path.dirname(top)
        tops.append(top)
    inside = [top for top in tops if Path(top).is_relative_to(base)]
    return os.path.commonpath(inside) if inside else tops[0]


def _names(names: Any, path: str, base: str) -> list[str] | None:
    if names in _NOTHING:
        return None
    if isinstance(names, str) and suffix(names) in (".names", ".txt"):
        return read_names(
            _moved(os.path.abspath(os.path.join(base, typed_path(names))), os.path.dirname(path))
        )
    maps = names if isinstance(names, list) else [names]  # people also type `- 0: cat`
    if maps and all(isinstance(part, dict) for part in maps):
        pairs = [pair for part in maps for pair in part.items()]
        numbered = {int(key): name for key, name in pairs if re.fullmatch("[0-9]{1,5}", str(key))}
        if not 0 < len(numbered) == len(pairs):
            raise FileError(path, "must number its `names` from 0, each once, as in `0: cat`.")
        # A gap is a class that was deleted. Its number stays taken, so that the labels keep their meaning.
        names = [numbered.get(*pair) for pair in enumerate(placeholder_names(max(numbered) + 1))]
    if not (
        isinstance(names, list) and 0 < len(names) <= MAX_CLASSES and all(isinstance(n, str) for n in names)
    ):
        reason = "must give `names` as a list such as `[cat, dog]`, or as indented lines such as `0: cat`."
        raise FileError(path, reason)
    return list(map(tidy_name, names))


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
