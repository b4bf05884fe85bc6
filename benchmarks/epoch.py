"""An epoch of yolov5n with its augmentation, beside the reference's and that of `ultralytics`.

Each trainer times its own epochs. The first is left out, with whatever it compiles.
"""

import csv

from benchmarks.datasets import write_synthetic
from benchmarks.harness import Row
from benchmarks.jobs import flags

# Called at each epoch's start and end. It ends the process before the peer's last validation.
CLOCK = """
import os, sys, time, psutil, torch
def tick(*_, ticks=[], **__):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    ticks.append(time.perf_counter())
    if len(ticks) == 2 * int(sys.argv[sys.argv.index("--epochs") + 1]):
        print("\\nepochs:", torch.cuda.max_memory_reserved() / 1e9, *ticks, flush=True)
        for worker in psutil.Process().children():
            worker.kill()
        os._exit(0)
EVENTS = "on_train_epoch_start", "on_train_epoch_end"
"""
REFERENCE = """
import train
callbacks = train.Callbacks()
for event in EVENTS:
    callbacks.register_action(event, callback=tick)
train.main(train.parse_opt(), callbacks)
"""
ULTRALYTICS = """
from ultralytics import YOLO
data, side, batch, device, project, compiled, _, epochs = sys.argv[1:]
model = YOLO("yolov5n.yaml")
for event in EVENTS:
    model.add_callback(event, tick)
model.train(
    data=data, imgsz=int(side), batch=int(batch), epochs=int(epochs), device=device, project=project,
    cache="ram", workers=16, amp=False if device == "cpu" else "bf16", deterministic=False,
    compile=compiled or False, val=False, plots=False, save=False, close_mosaic=0,
)
"""


def run(bench):
    if bench.device == "cpu":
        name, data, side, batch, epochs, modes = "BCCD", bench.yolo_copy("bccd"), 320, 16, 4, [""]
    else:
        name, data = "8,192 images, 80 classes", write_synthetic(bench.scratch / "epoch", 8192)
        side, batch, epochs, modes = 640, 64, 2, ["", "reduce-overhead"]
    project = bench.scratch / "train"
    options = {"data": data, "weights": bench.shared / "weights/yolov5n.pt", "epochs": epochs}
    options |= {"imgsz": side, "batch_size": batch, "device": bench.device, "project": project}
    options |= {"noval": True, "nosave": True, "noplots": True}
    peers = {}
    if bench.reference:
        peers["the reference"] = CLOCK + REFERENCE, *flags(options | {"cache": "ram", "workers": 16})
    for mode in modes if bench.reference and bench.full else []:
        words = data, side, batch, bench.device, project, mode, "--epochs", epochs
        peers[f"ultralytics {mode}".strip()] = CLOCK + ULTRALYTICS, *words

    work = f"an epoch of yolov5n, {name}, {side} px, batch {batch}"
    if not peers:
        yield Row(work, _our_epochs(bench, options))
    for peer, words in peers.items():
        ours = _our_epochs(bench, options)
        gigabytes, *ticks = map(float, bench.peer("-c", *words).output.rpartition("epochs:")[2].split())
        first, *later = (end - start for start, end in zip(ticks[::2], ticks[1::2], strict=True))
        note = f"its first took {first:.0f} s" + f"; it reserved {gigabytes:.1f} GB" * (gigabytes > 0)
        yield Row(work, ours, later, peer, note)


def _our_epochs(bench, options):
    bench.gridsight("train", *flags(options | {"epochs": 4, "name": "epochs", "exist_ok": True}))
    images = len(list((options["data"].parent / "images/train").iterdir()))
    with (options["project"] / "epochs/results.csv").open() as file:
        return [images / float(row["x/images_per_second"]) for row in csv.DictReader(file)][1:]
