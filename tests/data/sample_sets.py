"""Small data sets, written from a map of paths to contents."""

import io
import json
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

ROW = "0 0.5 0.5 0.25 0.5\n"


def pixels(width=40, height=20, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, kind, **options)
    return buffer.getvalue()


def exif(orientation):
    block = Image.Exif()
    block[0x0112] = orientation
    return block


def write(folder, files):
    """None stands for a 40x20 JPEG unlike any other, and a dict for JSON."""
    for name, content in files.items():
        if content is None:
            content = encoded(pixels(seed=zlib.crc32(name.encode())))
        elif isinstance(content, dict):
            content = json.dumps(content)
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(folder)


def one_image(folder, labels, names="cat\ndog\n"):
    return write(folder, {"a.jpg": None, "a.txt": labels, "classes.txt": names})


def voc(*objects, size=(40, 20), filename="a.jpg"):
    """Each object is a name, four corners and optionally more XML. Object i stands on line i + 2."""
    head = f"<annotation><filename>{filename}</filename>"
    head += "<size><width>{}</width><height>{}</height></size>".format(*size) if size else ""
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    rows = [
        f"<object><name>{name}</name>{''.join(rest[4:])}{box.format(*rest[:4])}</object>"
        for name, *rest in objects
    ]
    return "\n".join([head, *rows, "</annotation>"])


def coco(*annotations, images=("a.jpg",), categories=((1, "cat"), (7, "dog"))):
    """Images get the ids 10, 11, ... Each annotation holds what differs from a cat on the first."""
    plain = {"image_id": 10, "category_id": 1, "bbox": [10, 5, 20, 10], "iscrowd": 0}
    return {
        "images": [
            {"id": i, "file_name": name, "width": 40, "height": 20} for i, name in enumerate(images, 10)
        ],
        "annotations": [plain | {"id": i} | changes for i, changes in enumerate(annotations)],
        "categories": [dict(zip(("id", "name", "supercategory"), each, strict=False)) for each in categories],
    }


def found(dataset):
    return [(finding.kind, Path(finding.file).name, finding.line) for finding in dataset.findings]


def image_names(dataset):
    return {task: [Path(image).name for image in split.images] for task, split in dataset.splits.items()}
