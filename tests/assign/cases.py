"""The reference's recorded answers, and assignment written as the plainest possible loop."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import nn

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
PIXEL_ANCHORS = torch.tensor(
    [[[10, 13], [16, 30], [33, 23]], [[30, 61], [62, 45], [59, 119]], [[116, 90], [156, 198], [373, 326]]]
)
ANCHORS = PIXEL_ANCHORS / torch.tensor([8.0, 16, 32])[:, None, None]


def logits(grids, batch=1, classes=3, anchors=3, seed=7):
    random = np.random.RandomState(seed)
    shapes = [(batch, anchors, height, width, 5 + classes) for height, width in grids]
    return [torch.from_numpy(random.standard_normal(shape).astype(np.float32)) for shape in shapes]


def golden_inputs(case):
    anchors = torch.tensor(case["anchors"])
    preds = logits(case["grids"], case["batch"], case["classes"], anchors.shape[1])
    return preds, torch.tensor(case["targets"]).reshape(-1, 6), anchors


def fork_model(anchors=ANCHORS, **hyp):
    """As much of a YOLOv5 fork's model as `ComputeLoss` reads."""
    head = nn.Linear(1, 1)
    head.register_buffer("anchors", anchors)
    head.stride = 8.0 * 2 ** torch.arange(len(anchors))
    model = nn.Module()
    model.model = nn.Sequential(head)
    model.hyp = {"box": 0.05, "obj": 1.0, "cls": 0.5, "anchor_t": 4.0} | hyp
    return model


def as_rows(built):
    """Per level, `[image, anchor, row, column, class, x, y, w, h]` rows."""
    classes, boxes, indices, _ = built
    return [
        torch.column_stack((*index, cls, box)).double().numpy()
        for cls, box, index in zip(classes, boxes, indices, strict=True)
    ]


def rows_by_loop(targets, anchors, grids, anchor_t):
    f = np.float32
    levels = []
    for (height, width), level_anchors in zip(grids, anchors.numpy(), strict=True):
        rows = []
        for side in ("own", "left", "up", "right", "down"):
            for anchor, (anchor_w, anchor_h) in enumerate(level_anchors):
                for image, cls, *box in targets.numpy():
                    x, y, w, h = np.array(box) * f([width, height, width, height])
                    with np.errstate(divide="ignore", over="ignore"):
                        if not all(max(r, f(1) / r) < f(anchor_t) for r in (w / anchor_w, h / anchor_h)):
                            continue
                    taken, column, row = {
                        "own": (True, x, y),
                        "left": (x % 1 < 0.5 and x > 1, x - f(0.5), y),
                        "up": (y % 1 < 0.5 and y > 1, x, y - f(0.5)),
                        "right": ((f(width) - x) % 1 < 0.5 and f(width) - x > 1, x + f(0.5), y),
                        "down": ((f(height) - y) % 1 < 0.5 and f(height) - y > 1, x, y + f(0.5)),
                    }[side]
                    if taken:
                        column, row = min(max(int(column), 0), width - 1), min(max(int(row), 0), height - 1)
                        rows.append([image, anchor, row, column, cls, x - column, y - row, w, h])
        levels.append(np.array(rows, float).reshape(-1, 9))
    return levels


def random_labels(count, batch=2, classes=3, seed=0):
    random = np.random.default_rng(seed)
    indices = random.integers(0, (batch, classes), (count, 2))
    boxes = np.column_stack((random.random((count, 2)), np.exp(random.uniform(-4, -0.3, (count, 2)))))
    return torch.from_numpy(np.column_stack((indices, boxes))).float()
