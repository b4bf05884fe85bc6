"""Recognising the data set in a folder."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from itertools import chain

from gridsight.data.formats.coco import find_coco_files, read_coco
from gridsight.data.formats.data_yaml import describes_data, read_data_yaml
from gridsight.data.formats.layout import (
    LabelFinder,
    child,
    contents,
    gather_images,
    image_folder,
    images_under,
    is_part,
    label_folders,
    note_unclaimed,
    note_unlisted,
    set_images,
    split_sources,
    suffix,
)
from gridsight.data.formats.raw import RawDataset, RawSplit
from gridsight.data.formats.voc import divide, image_set_lists, pair_by_filename, read_voc
from gridsight.data.formats.yolo import names_near, read_yolo
from gridsight.documents import FileError

YAML_SUFFIXES = (".yaml", ".yml")
_PACKAGING = re.compile(r"(readme|licen[cs]e).*|.*\.(zip|tar|gz|tgz|md|ini|db)", re.IGNORECASE)


def read_folder(folder: str, tasks: Collection[str]) -> RawDataset:
    """A data YAML in the folder decides; else COCO files; else the label files that go with its images."""
    folder = _unwrapped(folder)
    if path := _data_yaml(folder):
        return read_data_yaml(path, tasks)
    if files := find_coco_files(folder):
        return read_coco_file(files[""]) if "" in files else read_coco(files, tasks)
    return _read_label_files(folder, tasks)


def read_coco_file(path: str) -> RawDataset:
    return replace(read_coco({"train": path}, ["train"]), has_splits=False)


def _unwrapped(folder: str) -> str:
    """Step into a folder that merely wraps the data set, as `VOCdevkit` and unpacked archives do."""
    for _ in range(3):
        files, folders = contents(folder)
        if not all(map(_PACKAGING.fullmatch, files)) or any(map(is_part, folders)):
            break
        sets = [name for name in folders if child(os.path.join(folder, name), "imagesets", "data.yaml")]
        if len(sets) > 1:
            raise FileError(folder, f"holds several data sets ({', '.join(sets[:8])}). Pass one as --data.")
        if len(sets or folders) != 1:
            break
        folder = os.path.join(folder, (sets or folders)[0])
    return folder


def _data_yaml(folder: str) -> str | None:
    names = sorted(name for name in contents(folder)[0] if suffix(name) in YAML_SUFFIXES)
    usual = [name for name in names if name.lower().rpartition(".")[0] in ("data", "dataset")]
    found = usual[:1] or [name for name in names if describes_data(os.path.join(folder, name))]
    if len(found) > 1:
        raise FileError(folder, f"holds several data YAMLs ({', '.join(found)}). Pass one as --data.")
    return os.path.join(folder, found[0]) if found else None


def _read_label_files(folder: str, tasks: Collection[str]) -> RawDataset:
    top, lists = image_folder(folder), image_set_lists(folder)
    declared = {} if lists else split_sources(folder)
    sources = declared or {"train": [top]}
    splits = {task: gather_images(task, found, folder) for task, found in sources.items()}
    rest = set(images_under(top, chain(*declared.values())) if declared else ())
    rest.difference_update(*(split.images for split in splits.values()))
    finder = _likeliest_labels([*splits.values(), RawSplit("", sorted(rest))])
    _account_for_the_rest(splits, rest, finder)
    for task, split in splits.items():
        finder.attach(split)
        if all(map(os.path.isdir, sources.get(task, ()))):
            unclaimed = finder.unclaimed(split)
            note_unclaimed(
                split, pair_by_filename(split, unclaimed) if finder.extension == ".xml" else unclaimed
            )
    if lists:
        splits = divide(splits["train"], lists, top)
    has_splits = bool(lists or declared)
    if finder.extension == ".xml":
        return replace(read_voc(folder, splits), has_splits=has_splits)
    firsts = [image for task in sorted(splits, key="train".__ne__) for image in splits[task].images[:1]]
    near = [place for image in firsts for place in label_folders(os.path.dirname(image))]
    names = names_near([folder, *near, child(folder, "labels") or folder])
    return replace(
        read_yolo(folder, splits, tasks if has_splits else ["train"], names), has_splits=has_splits
    )


def _likeliest_labels(splits: Collection[RawSplit]) -> LabelFinder:
    """LabelImg can leave both XML and text. The fuller kind wins; on a tie, the one that names classes."""
    images = [image for split in splits for image in split.images]
    xml, text = LabelFinder(".xml"), LabelFinder(".txt")
    xml_count, text_count = (sum(map(bool, map(finder.find, images))) for finder in (xml, text))
    return xml if xml_count >= text_count and (xml_count or any(map(xml.unclaimed, splits))) else text


def _account_for_the_rest(splits: dict[str, RawSplit], rest: Collection[str], finder: LabelFinder) -> None:
    """Labelled images outside the splits are the training split if there is no other, and else are noted."""
    labelled = list(filter(finder.find, rest))
    if labelled and "train" not in splits:
        set_images(splits.setdefault("train", RawSplit("train")), rest)
    else:
        note_unlisted(splits, labelled)
