"""`gridsight export` beside the reference's export.py, which does not run its result."""

import shutil

from benchmarks.jobs import compare, random_weights


def run(bench):
    small = shutil.copyfile(bench.shared / "weights" / "yolov5n.pt", bench.scratch / "exported.pt")
    cases = {"yolov5n, 640 px": {"weights": small}}
    if bench.full:
        cases["yolov5n, dynamic"] = {"weights": small, "dynamic": True}
        cases["yolov5n, batch 128, 320 px"] = {"weights": small, "imgsz": 320, "batch_size": 128}
        cases["yolov5x, 1280 px"] = {"weights": random_weights(bench, "x", 80), "imgsz": 1280}
    for number, (work, options) in enumerate(cases.items()):
        yield from compare(bench, "export", work, options | {"include": "onnx"}, rounds=1 if number else 3)
