"""One job, as a command and as a Python call, beside the reference's script that takes the same options."""

import json
import sys

from benchmarks.harness import Row, run_command

SCRIPTS = {"train": "train", "val": "val", "predict": "detect", "export": "export"}
WAYS = ("command", "Python")

# A new process for each call, so that it pays for whatever it compiles. Importing the function is not timed.
CALL = """
import json, pkgutil, sys, time, torch
function, options = pkgutil.resolve_name(sys.argv[1]), json.loads(sys.argv[2])
start = time.perf_counter()
function(**options)
print(time.perf_counter() - start)
"""

REFERENCE_WEIGHTS = """
import sys, torch
from models.yolo import Model
torch.manual_seed(0)
model = Model(f"models/yolov5{sys.argv[1]}.yaml", nc=int(sys.argv[2]))
model.nc = int(sys.argv[2])
torch.save({"model": model.half()}, sys.argv[3])
"""


def flags(options):
    words = []
    for name, value in options.items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    return words


def call_words(function, options):
    return "-c", CALL, function, json.dumps(options, default=str)


def seconds_of(finished, way):
    return finished.seconds if way == "command" else float(finished.output.split()[-1])


def run_ours(bench, job, options, way="command"):
    if way == "command":
        return bench.gridsight(job, *flags(options))
    return run_command(sys.executable, *call_words(f"gridsight:{job}", options), cwd=bench.scratch)


def run_reference(bench, job, options, way="command"):
    if way == "command":
        return bench.peer(f"{SCRIPTS[job]}.py", *flags(options))
    # What its scripts make of the same flags.
    if job == "val":
        options = options | {"half": False}
    if job in ("predict", "export"):
        options = options | {"imgsz": [options.get("imgsz", 640)] * 2}
    if job == "export":
        options = options | {"include": [options["include"]], "opset": 17}
    return bench.peer(*call_words(f"{SCRIPTS[job]}:run", options))


def compare(bench, job, work, options, theirs=None, rounds=1, ways=WAYS):
    """A row for each way. `theirs` are options that differ for the reference."""
    for way in ways:
        ours, peer = [], []
        for _ in range(rounds):
            ours.append(run_ours(bench, job, options, way))
            if bench.reference and job in SCRIPTS:
                peer.append(run_reference(bench, job, options | (theirs or {}), way))
        sides = [runs for runs in (ours, peer) if runs]
        peaks = " against ".join(f"{max(run.peak_megabytes for run in runs):,.0f}" for runs in sides)
        timings = ([seconds_of(run, way) for run in runs] for runs in sides)
        yield Row(f"{job}, {work} ({way})", *timings, note=f"peak {peaks} MB")


def random_weights(bench, size, classes):
    """An untrained checkpoint that both sides read, for the sizes that have no shared weights."""
    path = bench.scratch / f"yolov5{size}-{classes}.{'pt' if bench.reference else 'safetensors'}"
    if path.exists():
        return path
    if bench.reference:
        bench.peer("-c", REFERENCE_WEIGHTS, size, classes, path)
    else:
        from gridsight.checkpoint import Checkpoint, write_checkpoint
        from gridsight.model import Detector, load_spec

        model = Detector(load_spec(size).changed(nc=classes))
        write_checkpoint(Checkpoint(model.spec, model.names, model.state_dict()), path)
    return path


def synthetic(bench, images, labels, classes, weights=None):
    """A set with `images` in each split, `labels` an image, and the class names of `weights` if given."""
    from benchmarks.datasets import write_synthetic
    from gridsight.checkpoint import read_checkpoint

    folder = bench.scratch / f"set-{images}-{labels}-{classes}-{weights and weights.stem}"
    names = weights and read_checkpoint(weights).names
    return write_synthetic(
        folder, images, labels, images, classes=classes, pictures=min(images, 64), names=names
    )
