"""Whatever a file holds, a reader gives a sound result or our own error. FUZZ_ROUNDS=5000 digs deeper."""

import copy
import json
import os
import random
import re

import pytest

from gridsight.data.headers import image_size
from gridsight.data.images import read_image
from gridsight.data.reading import read_dataset
from gridsight.errors import InputError
from tests.data.sample_sets import ROW, coco, encoded, exif, pixels, voc, write

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WORDS = [
    *(b"0", b"-1", b"1e400", b"1e308", b"-1e308", b"1e-320", b"nan", b"0x10", b"1_0", b"9" * 30, b"0,5"),
    *(bytes([sign]) for sign in b",;#:-?[]{}~'\"!|%<>\\. \n\r\t\0\xff"),
    *(b"", b"[]", b"{}", b"null", b"&a", b"*a", b"<<:", b"!!set", b"---", b"\\u0000", b"\\ud800"),
    *(b"</", b"<object>", b"&#0;", b"<![CDATA[", "\ufeff".encode(), "٣²\u2028".encode(), b"x" * 5000),
]
VALUES = [None, True, -1, 0, 0.5, 10**30, 10**400, 1e308, float("nan"), float("inf"), "", "7", "\0", "\ud800"]
VALUES += [[], {}, [[]], [[1, 2, 3]], [None] * 4, [1e308] * 4, {"image_id": 10}, [{"image_id": []}]]

COCO = coco({}, {"bbox": None, "segmentation": [[1, 2, 9, 9]]}, categories=[(0, "all"), (1, "cat", "all")])
XML = voc(("cat", 1, 2, 30, 15), ("dog", 5, 5, 50, 9, "<difficult>1</difficult>"))
YOLO = {
    "data.yaml": "path: .\ntrain: [list.txt]\nval: images\nnc: 2\nnames:\n  0: cat\n  1: dog\nkpt_shape:\n",
    "list.txt": "./images/a.jpg\n",
    "labels/a.txt": ROW + "1 0.1 0.1 0.9 0.2 0.5 1.05\n",
}
VOC = {"Annotations/a.xml": XML, "ImageSets/Main/train.txt": "a\n"}
SETS = [YOLO, VOC, {"train.json": json.dumps(COCO)}, {"labels/a.txt": ROW, "obj.names": "cat\ndog\n"}]


def mutated(content, chance):
    parts = re.split(rb"([^\w.])", content)
    for _ in range(chance.randint(1, 3)):
        place = chance.randrange(len(parts))
        parts[place : place + chance.choice([0, 1, 1, 1, 5])] = [chance.choice(chance.choice([WORDS, parts]))]
    return b"".join(parts)


def check(folder):
    try:
        dataset = read_dataset(folder, strict=False)
    except InputError as error:
        assert str(error).startswith(os.path.abspath(os.sep)), "an error begins with its file"
        return
    "\n".join(dataset.summary() + dataset.names).encode()
    for split in dataset.splits.values():
        low, high = (split.boxes[:, :2] + sign * split.boxes[:, 2:] / 2 for sign in (-1, 1))
        assert ((low > -1e-6) & (high < 1 + 1e-6) & (split.boxes[:, 2:] > 0)).all()
        assert ((split.classes >= 0) & (split.classes < len(dataset.names))).all()
        assert len(split.owners) == len(split.boxes) and (split.sizes > 0).all()


@pytest.mark.parametrize(("files", "name"), [(files, name) for files in SETS for name in files])
def test_mutated_text(tmp_path, monkeypatch, files, name):
    # Deep enough that a mutated path stays inside the test's own folder.
    folder = write(tmp_path / "a" / "b" / "set", files | {"images/a.jpg": None})
    monkeypatch.chdir(folder)
    chance = random.Random(name)
    for _ in range(ROUNDS):
        content = mutated(files[name].encode(), chance)
        if name != "data.yaml" or not re.search(rb"[/\\~]", content):
            check(write(folder, {name: content}))


def test_mutated_json_structure(tmp_path):
    write(tmp_path, {"a.jpg": None})
    chance = random.Random(0)
    for _ in range(3 * ROUNDS):
        document = node = copy.deepcopy(COCO)
        while True:
            key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or chance.random() < 0.15:
                break
            node = node[key]
        node[key] = chance.choice(VALUES)
        if chance.random() < 0.1:
            del node[key]
        check(write(tmp_path, {"train.json": document}))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF"])
def test_mutated_images(tmp_path, kind):
    original = encoded(pixels(), kind, exif=exif(6))
    path, chance = tmp_path / "a.jpg", random.Random(kind)
    for _ in range(ROUNDS):
        content = bytearray(original[: chance.choice([None, None, chance.randrange(1, len(original))])])
        for _ in range(chance.randint(0, 2)):
            content[chance.randrange(min(len(content), 700))] = chance.choice([0, 255, chance.randrange(256)])
        path.write_bytes(content)
        try:
            width, height = image_size(str(path))
        except InputError:
            continue
        if width * height < 10**6:
            try:
                assert read_image(path).shape == (height, width, 3)
            except InputError:
                # Only these can hide damage from everything but a full decoding.
                assert kind in ("TIFF", "WEBP"), content
