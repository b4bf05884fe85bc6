"""Whole runs of training: start-up, compiling, validation and pictures included."""

import json

from benchmarks.harness import Row
from benchmarks.jobs import compare, run_ours, run_reference, synthetic

# Model size, images in each split, batch, image size, classes, labels an image.
CASES = [("n", 32, 1, 320, 1, 1), ("n", 32, 16, 320, 80, 500)]
SLOW_CASES = [("n", 16, 4, 1280, 80, 8), ("x", 16, 4, 320, 80, 8)]


def run(bench):
    common = {"device": bench.device, "project": bench.scratch / "train"}
    pretrained = common | {"weights": bench.shared / "weights/yolov5n.pt"}
    bccd = pretrained | {"data": bench.shared / "data/bccd", "imgsz": 320, "batch_size": 16}
    theirs = {"data": bench.yolo_copy("bccd"), "cache": "ram"}
    yield from compare(bench, "train", "BCCD, 320 px, 1 epoch", bccd | {"epochs": 1}, theirs)
    for size, images, batch, side, classes, labels in CASES + SLOW_CASES * bench.full:
        options = {
            "data": synthetic(bench, images, labels, classes),
            "imgsz": side,
            "batch_size": batch,
            "epochs": 1,
        }
        options |= pretrained | ({} if size == "n" else {"cfg": f"yolov5{size}.yaml"})
        work = f"yolov5{size}, {images} images, batch {batch}, {side} px, {classes} classes"
        work += f", {labels} labels an image"
        yield from compare(bench, "train", work, options, {"cache": "ram"})
    if bench.device != "cpu":
        yield to_accuracy(bench, bccd | {"imgsz": 640, "epochs": 100}, theirs)
    elif bench.full:
        yield to_accuracy(bench, bccd | {"epochs": 30}, theirs)


def to_accuracy(bench, options, theirs):
    """One of the reference's runs between two of ours, and each one's mAP."""

    def outcome(finished, weights):
        words = (
            "--weights",
            options["project"] / weights,
            "--data",
            options["data"],
            "--img",
            options["imgsz"],
        )
        accuracy = json.loads(bench.gridsight("val", *words, "--json").output)["map"]
        return f"mAP {accuracy:.3f}, peak {finished.peak_megabytes:,.0f} MB"

    first = run_ours(bench, "train", options | {"name": "ours"})
    note, peer = outcome(first, "ours/weights/best.safetensors"), []
    if bench.reference:
        finished = run_reference(bench, "train", options | theirs | {"name": "peer"})
        note, peer = f"{note}; the reference {outcome(finished, 'peer/weights/best.pt')}", [finished.seconds]
    work = f"train, BCCD, {options['imgsz']} px, {options['epochs']} epochs (command)"
    return Row(work, [first.seconds, run_ours(bench, "train", options).seconds], peer, note=note)
