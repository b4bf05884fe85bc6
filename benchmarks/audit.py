"""Auditing a million loaded labels, and sets on disk. No peer has an audit.

`python -m benchmarks.audit LABELS` does it once and prints the seconds, so that a process's peak memory is
that of the labels and their audit alone.
"""

import sys
import time
from pathlib import Path

import numpy as np

import gridsight
from benchmarks.harness import Row, run_command
from benchmarks.jobs import compare, synthetic
from gridsight.data.dataset import Dataset, Split

LABELS_AN_IMAGE = 8


def random_dataset(labels, classes=80):
    """Photo-shaped images, and boxes from a few pixels to most of the image. No file stands behind them."""
    random = np.random.default_rng(0)
    images = max(labels // LABELS_AN_IMAGE, 1)
    sides = np.exp(
        random.uniform(np.log(0.008), np.log(0.6), (labels, 1)) + random.normal(0, 0.4, (labels, 2))
    )
    sides = sides.clip(max=1)
    root = Path("/generated")
    split = Split(
        name="train",
        images=[f"{root}/images/{index:07}.jpg" for index in range(images)],
        sizes=random.permuted(
            np.column_stack((random.integers(320, 641, images), np.full(images, 640))), axis=1
        ),
        offsets=np.linspace(0, labels, images + 1).astype(np.int64),
        classes=random.integers(classes, size=labels, dtype=np.int32),
        boxes=np.hstack((sides / 2 + random.random((labels, 2)) * (1 - sides), sides)).astype(np.float32),
        ignored=np.zeros(labels, bool),
        crowd=np.zeros(labels, bool),
        label_files=[f"{root}/labels/{index:07}.txt" for index in range(images)],
        lines=np.arange(labels, dtype=np.int32) % LABELS_AN_IMAGE + 1,
        image_ids=list(range(images)),
    )
    names = [f"class {number}" for number in range(classes)]
    return Dataset(root, root, names, list(range(classes)), {"train": split}, has_splits=False)


def run(bench, labels=1_000_000):
    repository = Path(__file__).parents[1]
    runs = [run_command(sys.executable, "-m", "benchmarks.audit", labels, cwd=repository) for _ in range(3)]
    note = f"peak memory {max(each.peak_megabytes for each in runs):,.0f} MB"
    yield Row(f"audit {labels:,} loaded labels", [float(each.output) for each in runs], note=note)

    page = {"out": bench.scratch / "audit.html"}
    yield from compare(bench, "audit", "BCCD, with its page", {"data": bench.shared / "data/bccd"} | page)
    for images, labels, classes, side in [(32, 1, 1, 320), (2000, 500, 80, 1280)][: 1 + bench.full]:
        options = {"data": synthetic(bench, images, labels, classes), "imgsz": side} | page
        work = f"{images:,} images, {side} px, {classes} classes, {labels} labels an image, with its page"
        yield from compare(bench, "audit", work, options)


if __name__ == "__main__":
    audit, dataset = gridsight.audit, random_dataset(int(sys.argv[1]))
    start = time.perf_counter()
    audit(dataset)
    print(time.perf_counter() - start)
