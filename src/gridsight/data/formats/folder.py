"""Recognising the data set in a folder."""

import os
from collections.abc import Collection
from dataclasses import replace

from gridsight.data.formats.coco import find_coco_files, read_coco
from gridsight.data.formats.data_yaml import describes_data, read_data_yaml
from gridsight.data.formats.layout import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    LabelFinder,
    child,
    contents,
    gather_images,
    image_folder,
    label_folders,
    note_unclaimed,
    split_sources,
    suffix,
    task_named,
)
from gridsight.data.formats.raw import RawDataset
from gridsight.data.formats.voc import divide, image_set_lists, pair_by_filename, read_voc
from gridsight.data.formats.yolo import names_near, read_yolo
from gridsight.documents import FileError

YAML_SUFFIXES = (".yaml", ".yml")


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
        sets = (
            [name for name in folders if child(os.path.join(folder, name), "imagesets", "data.yaml")]
            if len(folders) < 50 and not files
            else []
        )
        if len(sets) > 1:
            raise FileError(folder, f"holds several data sets ({', '.join(sets)}). Pass one as --data.")
        if len(folders) != 1 or task_named(folders[0]) or folders[0].lower() in IMAGE_FOLDERS + LABEL_FOLDERS:
            break
        if not all(
            name.lower().startswith(("readme", "licen")) or suffix(name) in (".zip", ".tar") for name in files
        ):
            break
        folder = os.path.join(folder, folders[0])
    return folder


def _data_yaml(folder: str) -> str | None:
    names = sorted(name for name in contents(folder)[0] if suffix(name) in YAML_SUFFIXES)
    usual = [name for name in names if name.lower().rpartition(".")[0] in ("data", "dataset")]
    found = usual[:1] or [name for name in names if describes_data(os.path.join(folder, name))]
    if len(found) > 1:
        raise FileError(folder, f"holds several data YAMLs ({', '.join(found)}). Pass one as --data.")
    return os.path.join(folder, found[0]) if found else None


def _read_label_files(folder: str, tasks: Collection[str]) -> RawDataset:
    lists = image_set_lists(folder)
    declared = {} if lists else split_sources(folder)
    sources = declared or {"train": [image_folder(folder)]}
    splits = {task: gather_images(task, found, folder) for task, found in sources.items()}

    # LabelImg can leave both kinds behind. The fuller one wins, and on a tie the one that names its classes.
    images = [image for split in splits.values() for image in split.images]
    xml, text = LabelFinder(".xml"), LabelFinder(".txt")
    xml_count, text_count = (sum(map(bool, map(finder.find, images))) for finder in (xml, text))
    is_voc = xml_count >= text_count and any(xml_count or xml.unclaimed(split) for split in splits.values())
    for task, split in splits.items():
        (xml if is_voc else text).attach(split)
        if all(map(os.path.isdir, sources[task])):
            if is_voc:
                pair_by_filename(split, xml)
            else:
                note_unclaimed(split, text.unclaimed(split))
    if lists:
        splits = divide(splits["train"], lists, sources["train"][0])
    has_splits = bool(lists or declared)
    if is_voc:
        dataset = read_voc(folder, splits)
    else:
        first = (splits.get("train") or next(iter(splits.values()))).images[:1]
        near = [place for image in first for place in label_folders(os.path.dirname(image))]
        names = names_near([folder, *near, *filter(None, [child(folder, "labels")])])
        dataset = read_yolo(folder, splits, tasks if has_splits else ["train"], names)
    return replace(dataset, has_splits=has_splits)
