"""An epoch of yolov5n with its augmentation, beside the reference's and that of `ultralytics`.

Each trainer runs twice, for more and for fewer epochs, and the difference leaves out its start-up and its
one validation.
"""

from benchmarks.datasets import write_synthetic
from benchmarks.harness import Row
from benchmarks.jobs import run_ours, run_reference

EPOCHS = 1, 5
ULTRALYTICS = """
import sys
from ultralytics import YOLO
data, side, batch, epochs, device, project, compiled = sys.argv[1:]
YOLO("yolov5n.yaml").train(
    data=data, imgsz=int(side), batch=int(batch), epochs=int(epochs), device=device, project=project,
    cache="ram", workers=16, amp=False if device == "cpu" else "bf16", deterministic=False,
    compile=compiled or False, val=False, plots=False, save=False,
)
"""


def run(bench):
    if bench.device == "cpu":
        name, data, side, batch, modes = "BCCD", bench.yolo_copy("bccd"), 320, 16, [""]
    else:
        name, data = "8,192 images, 80 classes", write_synthetic(bench.scratch / "epoch", 8192)
        side, batch, modes = 640, 64, ["", "reduce-overhead"]
    project = bench.scratch / "train"
    options = {
        "data": data,
        "weights": bench.shared / "weights/yolov5n.pt",
        "imgsz": side,
        "batch_size": batch,
    }
    options |= {"device": bench.device, "project": project, "noval": True, "nosave": True, "noplots": True}

    def ours(epochs):
        return run_ours(bench, "train", options | {"epochs": epochs})

    def reference(epochs):
        return run_reference(bench, "train", options | {"epochs": epochs, "cache": "ram", "workers": 16})

    def ultralytics(mode):
        return lambda epochs: bench.peer(
            "-c", ULTRALYTICS, data, side, batch, epochs, bench.device, project, mode
        )

    peers = {"the reference": reference} if bench.reference else {}
    if bench.reference and bench.full:
        peers |= {f"ultralytics {mode}".strip(): ultralytics(mode) for mode in modes}
    own, theirs = [_seconds_an_epoch(bench, ours)], {}
    for peer, train in peers.items():
        theirs[peer] = [_seconds_an_epoch(bench, train)]
        own.append(_seconds_an_epoch(bench, ours))
    for peer, seconds in (theirs or {"": []}).items():
        yield Row(f"an epoch of yolov5n, {name}, {side} px, batch {batch}", own, seconds, peer)


def _seconds_an_epoch(bench, train):
    if bench.device != "cpu":
        train(1)  # fills the caches of compiled kernels, which would slow the shorter run alone
    fewer, more = (train(epochs).seconds for epochs in EPOCHS)
    return (more - fewer) / (EPOCHS[1] - EPOCHS[0])
