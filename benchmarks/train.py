"""Fine-tuning yolov5n on BCCD, as a whole command: start-up, compiling, validation and pictures included."""

import json
import sys

from benchmarks.harness import Row, run_command

FROM_PYTHON = "import gridsight, json, sys; gridsight.train(**json.loads(sys.argv[1]))"


def run(bench):
    data, weights = bench.shared / "data/bccd", bench.shared / "weights/yolov5n.pt"
    on_cpu = bench.device == "cpu"
    size, epochs = (320, 30 if bench.full else 2) if on_cpu else (640, 100)
    common = {"weights": str(weights), "img": size, "batch": 16, "epochs": epochs, "device": bench.device}
    common["project"] = str(bench.scratch / "train")
    flags = [word for name, value in common.items() for word in (f"--{name}", value)]

    def accuracy(name, suffix):
        best = bench.scratch / "train" / name / f"weights/best.{suffix}"
        scored = bench.gridsight(
            "val", "--weights", best, "--data", data, "--img", size, "--device", bench.device, "--json"
        )
        return json.loads(scored.output)["map"]

    # Seed 0 finds no compiled kernels, seed 1 does, and seed 2 goes through Python.
    cache = {"NUMBA_CACHE_DIR": str(bench.scratch / "compiled")}
    command = (sys.executable, "-m", "gridsight", "train", "--data", data, *flags)
    ours = [run_command(*command, "--seed", seed, "--name", f"seed{seed}", env=cache) for seed in (0, 1)]
    theirs, their_note = [], ""
    if bench.reference:
        theirs = [
            bench.peer(
                "train.py", "--data", bench.yolo_copy("bccd"), *flags, "--cache", "--name", "reference"
            )
        ]
        their_note = f"; the reference {accuracy('reference', 'pt'):.3f}, {theirs[0].peak_megabytes:,.0f} MB"
    options = json.dumps(common | {"data": str(data), "seed": 2, "name": "seed2"})
    ours.append(run_command(sys.executable, "-c", FROM_PYTHON, options, env=cache))

    for seed, (way, finished) in enumerate(zip(("command, cold", "command", "Python"), ours, strict=True)):
        reached = accuracy(f"seed{seed}", "safetensors")
        note = f"mAP {reached:.3f}, peak {finished.peak_megabytes:,.0f} MB{their_note}"
        work = f"train, BCCD, {size} px, {epochs} epochs, seed {seed} ({way})"
        yield Row(work, [finished.seconds], [run.seconds for run in theirs], note=note)
