"""The data behind the page's plot and picture browser.

The assigner works out every ratio and cell here. The page's script only compares ratios with its slider.
"""

import base64
import math
from dataclasses import astuple, replace
from typing import Any

import cv2
import numpy as np
import torch
from jinja2.utils import htmlsafe_json_dumps

from gridsight.assign import Targets
from gridsight.auditing.counts import count_at
from gridsight.auditing.placement import Setup, image_frames, label_sizes, placed_chunks, ratios
from gridsight.auditing.result import Audit, pixels
from gridsight.auditing.wording import shortened
from gridsight.data.images import read_image
from gridsight.errors import InputError

SLIDER = [step / 10 for step in range(11, 41)]
POINTS, WORST_POINTS = 6_000, 1_500
PICTURES, LABELS_A_PICTURE, PICTURE_SIDE, JPEG_QUALITY = 60, 400, 800, 80
PICTURE_BYTES = 8_000_000  # for all the pictures with their labels; every other part has a limit on its rows


def explorer_data(audit: Audit) -> dict[str, Any]:
    setup, refit = audit.setup, audit.options.refit
    setups = [setup, *([replace(setup, anchors=refit.anchors)] if refit else [])]
    thresholds = sorted({*SLIDER, setup.anchor_t})
    return {
        "side": setup.image_size,
        "strides": setup.strides,
        "thresholds": thresholds,
        "start": thresholds.index(setup.anchor_t),
        # Whatever depends on the anchors comes twice: for the model's, then for the refitted ones.
        "anchors": [pixels(each.anchors.numpy()) for each in setups],
        "counts": [[astuple(row) for row in count_at(audit.split, each, thresholds)] for each in setups],
        "points": _points(audit, setups),
        "pictures": _pictures(audit, setups),
    }


def _exact(ratio: torch.Tensor) -> list[Any]:
    """Ratios of 1 or more, with the digits that `Math.fround` needs to restore each float32."""
    return pixels(ratio.numpy(), 8)


def _points(audit: Audit, setups: list[Setup]) -> dict[str, Any]:
    """The plot's labels: a seeded sample, and the worst, which a sample would miss."""
    sample = np.random.default_rng(0).choice(audit.labels, min(POINTS, audit.labels), replace=False)
    worst = np.argsort(-audit.by_label.ratio, kind="stable")[: min(WORST_POINTS, audit.unmatched)]
    rows = torch.from_numpy(np.union1d(sample, worst))
    nearest: list[list[float]] = [[] for _ in setups]
    for targets in placed_chunks(audit.split, audit.setup.image_size):
        chosen = _only(targets, torch.isin(targets.cls, rows))
        for values, setup in zip(nearest, setups, strict=True):
            values += _exact(ratios(setup.assign(chosen)).amin((0, 1)))
    return {
        "sizes": pixels(label_sizes(audit.split, audit.setup.image_size)[rows].numpy()),
        "ratios": nearest,
    }


def _only(targets: Targets, rows: torch.Tensor) -> Targets:
    return Targets(targets.image[rows], targets.cls[rows], targets.boxes[rows])


def _pictures(audit: Audit, setups: list[Setup]) -> list[dict[str, Any]]:
    """Labelled images, as many as fit: by unmatched labels, then colliding ones, then the worst ratio."""
    offsets, labels = audit.split.offsets, audit.by_label
    labelled = np.flatnonzero(np.diff(offsets))
    starts = offsets[labelled]
    badness = [
        np.add.reduceat(marks, starts, dtype=int) for marks in (labels.rival >= 0, labels.matches == 0)
    ]
    order = np.lexsort(-np.array([np.maximum.reduceat(labels.ratio, starts), *badness]))
    pictures, room = [], PICTURE_BYTES
    for image in labelled[order[:PICTURES]].tolist():
        picture = _picture(audit, setups, image)
        room -= len(htmlsafe_json_dumps(picture, separators=(",", ":")))
        if room < 0:
            break
        pictures.append(picture)
    return pictures


def _picture(audit: Audit, setups: list[Setup], image: int) -> dict[str, Any]:
    alone, side = audit.split.take([image]), audit.setup.image_size
    own = slice(*audit.split.offsets[image : image + 2])
    troubled = (audit.by_label.rival[own] >= 0) | (audit.by_label.matches[own] == 0)
    rows = np.lexsort((-audit.by_label.ratio[own], ~troubled))[:LABELS_A_PICTURE]
    targets = _only(next(placed_chunks(alone, side)), torch.from_numpy(rows))
    ratio = [_exact(ratios(setup.assign(targets)).permute(2, 0, 1)) for setup in setups]

    # Cells do not depend on the anchors, so one anchor a level that fits anything lists them all.
    everything = replace(audit.setup, anchors=audit.setup.anchors[:, :1], anchor_t=math.inf)
    positives = everything.assign(targets).positives(compact=True)
    cells: dict[int, list[list[list[int]]]] = {
        row: [[] for _ in audit.setup.strides] for row in rows.tolist()
    }
    columns = torch.stack((positives.cls, positives.level, positives.column, positives.row), 1)
    for row, level, *cell in columns.tolist():
        cells[row][level].append(cell)

    boxes = pixels(targets.boxes.numpy() * side)
    return {
        "name": shortened(audit.place(alone.images[0])),
        "jpeg": _jpeg(alone.images[0], min(int(alone.sizes.max()), side, PICTURE_SIDE)),
        "frame": image_frames(alone, side)[0].tolist(),
        "total": len(alone.classes),
        "labels": [
            {
                "name": shortened(audit.dataset.names[alone.classes[row]]),
                "line": int(alone.lines[row]),
                "box": boxes[index],
                "ratios": [each[index] for each in ratio],
                "cells": cells[row],
            }
            for index, row in enumerate(rows.tolist())
        ],
    }


def _jpeg(path: str, long_side: int) -> str | None:
    """The image as a data URL, or None if its pixels cannot be read: its labels are still worth showing."""
    try:
        picture = cv2.cvtColor(read_image(path, long_side, cv2.INTER_AREA), cv2.COLOR_RGB2BGR)
    except (InputError, OSError):
        return None
    encoded = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
    return "data:image/jpeg;base64," + base64.b64encode(encoded.tobytes()).decode()
