"""Small data sets, and the trainer's own view of them."""

import json

import numpy as np
import torch
from PIL import Image

from gridsight.assign import Targets, match
from gridsight.data.augmentation import Augmentation, draw_plan, roll_dice, scaled_sizes, warp_labels

UNAUGMENTED = Augmentation(mosaic=0, scale=0, translate=0, fliplr=0)
THIN, TINY, SQUARE = (301, 203, 213, 5), (101, 99, 3, 3), (403, 405, 40, 40)


def write_set(folder, images, names=("thing",), size=(640, 640)):
    """`images` maps "split/stem" to boxes in pixels (centre, then size). Classes take turns."""
    for number, (name, boxes) in enumerate(images.items()):
        image, label = folder / "images" / f"{name}.png", folder / "labels" / f"{name}.txt"
        for path in (image, label):
            path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, (number % 256, 90, 160)).save(image, compress_level=1)
        rows = np.reshape(boxes, (-1, 4)) / np.tile(size, 2)
        label.write_text(
            "".join(f"{i % len(names)} {' '.join(map(str, row))}\n" for i, row in enumerate(rows))
        )
    splits = sorted({name.split("/")[0] for name in images})
    content = {split: f"images/{split}" for split in splits} | {"names": list(names)}
    (folder / "data.yaml").write_text(json.dumps(content))
    return folder / "data.yaml"


def random_boxes(random, count, size):
    sides = np.exp(random.uniform(np.log(2), np.log(0.9 * min(size)), (count, 2)))
    return np.hstack((sides / 2 + random.random((count, 2)) * (size - sides), sides))


def trainer_matches(split, setup, nearest=False):
    """The whole split as one unaugmented batch, by way of the trainer's plan. `cls` is the label's row."""
    images, sizes = np.arange(len(split)), scaled_sizes(split, setup.image_size)
    dice = roll_dice(np.random.default_rng(0), len(split))
    warped = warp_labels(draw_plan(dice, images, images, sizes, UNAUGMENTED, setup.image_size), split, sizes)
    assert warped.kept.all()
    rows = torch.from_numpy(warped.rows)
    targets = Targets(rows[:, 0].long(), torch.from_numpy(warped.label), rows[:, 2:])
    in_cells = setup.anchors / torch.tensor(setup.strides)[:, None, None]
    grids = tuple((setup.image_size // stride,) * 2 for stride in setup.strides)
    return match(targets, in_cells, grids, setup.anchor_t, nearest)
