"""Data sets for benchmarks: YOLO-text copies for the peers, and large synthetic sets."""

import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import yaml

from gridsight.data.reading import read_dataset

LINKS_PER_FILE = 1000  # NTFS allows 1,023


def write_yolo_copy(source_folder, target_folder):
    """Copy a data set as YOLO text, unless that was done before, and return its data.yaml.

    Label files that are YOLO text already are copied unchanged, so that a peer meets them as published.
    """
    target = Path(target_folder).resolve()
    if (target / "data.yaml").exists():
        return target / "data.yaml"
    dataset = read_dataset(source_folder)
    for task, split in dataset.splits.items():
        images, labels = _split_folders(target, task)
        split = split.without_ignored()
        for index, (image, label_file) in enumerate(zip(split.images, split.label_files, strict=True)):
            shutil.copyfile(image, images / Path(image).name)
            copy = labels / f"{Path(image).stem}.txt"
            if label_file.endswith(".txt"):
                shutil.copyfile(label_file, copy)
            else:
                rows = slice(*split.offsets[index : index + 2])
                copy.write_text(_label_text(split.classes[rows], split.boxes[rows]))
    folders = {task: f"images/{task}" for task in dataset.splits}
    return _write_yaml(target, {"val": folders.get("train")} | folders, dataset.names)


def write_synthetic(
    folder,
    images,
    labels_per_image=7.5,
    val_images=64,
    size=(640, 480),
    classes=80,
    pictures=64,
    seed=0,
    names=None,
):
    """Write a YOLO set of any size, unless that was done before, and return its data.yaml.

    Its JPEGs are hard links to a few different `pictures` of `size` (width, height), so that it takes
    little disk. Labels are random and all different, and have nothing to do with the pixels.
    """
    folder = Path(folder).resolve()
    if (folder / "data.yaml").exists():
        return folder / "data.yaml"
    random = np.random.default_rng(seed)
    jpegs = [_photo_like_jpeg(random, size) for _ in range(pictures)]
    for task, count in (("train", images), ("val", val_images)):
        image_folder, label_folder = _split_folders(folder, task)
        total = round(count * labels_per_image)
        sides = np.exp(random.uniform(np.log(0.02), np.log(0.6), (total, 2)))
        boxes = np.hstack([random.uniform(sides / 2, 1 - sides / 2), sides])
        numbers = random.integers(classes, size=total)
        offsets = np.searchsorted(np.sort(random.integers(count, size=total)), np.arange(count + 1))
        for index in range(count):
            path = image_folder / f"{index:07}.jpg"
            original = index - index % (pictures * LINKS_PER_FILE) + index % pictures
            path.unlink(missing_ok=True)
            if original == index:
                path.write_bytes(jpegs[index % pictures])
            else:
                os.link(image_folder / f"{original:07}.jpg", path)
            rows = slice(*offsets[index : index + 2])
            (label_folder / f"{index:07}.txt").write_text(_label_text(numbers[rows], boxes[rows]))
    names = names or [f"thing {number}" for number in range(classes)]
    return _write_yaml(folder, {"train": "images/train", "val": "images/val"}, names)


def _photo_like_jpeg(random, size):
    """Smooth colour with some grain, which costs about as much to decode as a photograph."""
    width, height = size
    smooth = cv2.resize(random.uniform(0, 255, (12, 16, 3)), size, interpolation=cv2.INTER_CUBIC)
    pixels = (smooth + random.normal(0, 12, (height, width, 1))).clip(0, 255).astype(np.uint8)
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def _split_folders(root, task):
    folders = root / "images" / task, root / "labels" / task
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    return folders


def _label_text(classes, boxes):
    rows = zip(classes.tolist(), boxes.tolist(), strict=True)
    return "".join(f"{number} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for number, (x, y, w, h) in rows)


def _write_yaml(folder, splits, names):
    """Written last, so that it marks a finished set."""
    path = folder / "data.yaml"
    settings = {"path": str(folder), **splits, "nc": len(names), "names": dict(enumerate(names))}
    path.write_text(yaml.safe_dump(settings, sort_keys=False))
    return path
