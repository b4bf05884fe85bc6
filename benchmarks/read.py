"""Reading a YOLO data set, images' headers included, beside the reference's first scan of it."""

import sys

from benchmarks.datasets import write_synthetic
from benchmarks.harness import Row, run_command

# Each side runs in a new process and reports its own seconds, so that neither pays for imports.
OURS = """
import sys, time
from gridsight.data.reading import read_dataset
start = time.perf_counter()
split = read_dataset(sys.argv[1], ["train"]).split("train")
print(time.perf_counter() - start, len(split.classes))
"""

# Only the scan itself is timed, without the listing of files that precedes it. It leaves a cache, which goes.
REFERENCE = """
import sys, time
from pathlib import Path
from utils.dataloaders import LoadImagesAndLabels

class Timed(LoadImagesAndLabels):
    def cache_labels(self, *arguments, **options):
        start = time.perf_counter()
        scanned = super().cache_labels(*arguments, **options)
        self.seconds = time.perf_counter() - start
        return scanned

folder = Path(sys.argv[1]).parent
dataset = Timed(str(folder / "images" / "train"))
(folder / "labels" / "train.cache").unlink()
print(dataset.seconds, sum(map(len, dataset.labels)))
"""


def run(bench):
    yield compare(bench, 100_000 if bench.full else 10_000, rounds=3 if bench.full else 2)


def compare(bench, images, rounds):
    source = write_synthetic(bench.scratch / f"read-{images}", images, val_images=1)
    ours, peer = [], []
    for _ in range(rounds):
        ours.append(run_command(sys.executable, "-c", OURS, source))
        if bench.reference:
            peer.append(bench.peer("-c", REFERENCE, source))
    seconds, labels = zip(*(finished.output.split()[-2:] for finished in ours + peer), strict=True)
    if len(set(labels)) != 1:
        raise RuntimeError(f"The readers found different numbers of labels: {labels}")
    times = list(map(float, seconds))
    note = f"{int(labels[0]):,} labels; peak memory {max(each.peak_megabytes for each in ours):.0f} MB"
    return Row(f"read {images:,} label files and image headers", times[:rounds], times[rounds:], note=note)
