"""A generated data set of coloured shapes, for trying gridsight without a download."""

from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock

from gridsight.files import cache_folder, replacing

SIDE = 256
IMAGES = {"train": 384, "val": 64}
# Each shape is a regular polygon: its corners, and the angle of the first.
SHAPES = {"circle": (48, 0.0), "square": (4, np.pi / 4), "triangle": (3, -np.pi / 2)}


def demo_folder() -> Path:
    """The demo data set, in the user's cache. The first call draws it."""
    folder = cache_folder("demo") / "shapes"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "data.yaml").exists():
            write_shapes(folder, IMAGES)
    return folder


def write_shapes(folder: Path, images: dict[str, int], side: int = SIDE, seed: int = 0) -> Path:
    """Draw a YOLO data set with so many `images` in each split, and return its data.yaml."""
    random = np.random.default_rng(seed)
    for split, count in images.items():
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            picture, rows = _draw(random, side)
            cv2.imencode(".jpg", picture)[1].tofile(folder / "images" / split / f"{index:04}.jpg")
            (folder / "labels" / split / f"{index:04}.txt").write_text("".join(rows))
    # The YAML comes last, so that its presence means that the set is whole.
    with replacing(folder / "data.yaml") as temporary:
        splits = "".join(f"{split}: images/{split}\n" for split in images)
        temporary.write_text(f"{splits}names: [{', '.join(SHAPES)}]\n")
    return folder / "data.yaml"


def _draw(random: np.random.Generator, side: int) -> tuple[np.ndarray, list[str]]:
    picture = cv2.resize(random.integers(0, 110, (4, 4, 3), dtype=np.uint8), (side, side))
    rows = []
    placed: list[tuple[np.ndarray, float]] = []
    for _ in range(random.integers(3, 9)):
        radius = random.uniform(0.08, 0.2)
        centre = random.uniform(radius, 1 - radius, 2)
        if any(np.linalg.norm(centre - other) < radius + reach for other, reach in placed):
            continue
        placed.append((centre, radius))
        shape = int(random.integers(len(SHAPES)))
        corners, start = list(SHAPES.values())[shape]
        angles = start + 2 * np.pi * np.arange(corners) / corners
        points = centre + radius * np.column_stack((np.cos(angles), np.sin(angles)))
        colour = random.permutation([255, *random.integers(60, 256, 2)]).tolist()
        cv2.fillPoly(picture, [np.rint(points * side - 0.5).astype(np.int32)], colour, cv2.LINE_AA)
        low, high = points.min(0), points.max(0)
        rows.append(f"{shape} {' '.join(f'{value:.5f}' for value in (*(low + high) / 2, *(high - low)))}\n")
    return picture, rows
