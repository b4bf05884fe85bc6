"""`gridsight val` beside the reference's val.py. Both draw their plots."""

from benchmarks.jobs import compare, random_weights, synthetic


def run(bench):
    weights = bench.shared / "weights"
    cases = {
        "BCCD, 320 px": (weights / "bccd_yolov5n.pt", bench.yolo_copy("bccd"), 320, 32),
        "128 images, batch 128, 320 px, 80 classes, 500 labels an image": (
            weights / "yolov5n.pt",
            synthetic(bench, 128, 500, 80, weights / "yolov5n.pt"),
            320,
            128,
        ),
    }
    if bench.full:
        cases["BCCD, 1280 px"] = weights / "bccd_yolov5n.pt", bench.yolo_copy("bccd"), 1280, 8
        cases["yolov5x, 32 images, batch 1, 320 px, 1 class, 1 label an image"] = (
            random_weights(bench, "x", 1),
            synthetic(bench, 32, 1, 1, random_weights(bench, "x", 1)),
            320,
            1,
        )
    for number, (work, case) in enumerate(cases.items()):
        options = dict(zip(("weights", "data", "imgsz", "batch_size"), case, strict=True))
        options |= {"device": bench.device, "project": bench.scratch / "val"}
        yield from compare(bench, "val", work, options, rounds=1 if number else 3)
