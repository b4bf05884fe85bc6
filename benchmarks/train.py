"""Fine-tuning yolov5n on BCCD, as a whole command: start-up, compiling, validation and pictures included."""

import json
import sys

from benchmarks.harness import Row, run_command

FROM_PYTHON = "import gridsight, json, sys; gridsight.train(**json.loads(sys.argv[1]))"


def run(bench):
    if bench.device != "cpu":
        yield from compare(bench, 640, 100, ("command, cold", "command", "Python"))
    elif bench.full:
        yield from compare(bench, 320, 30, ("command, cold",))
    else:
        yield from compare(bench, 320, 1, ("command, cold", "command", "Python"))


def compare(bench, size, epochs, ways):
    """The first of the `ways` finds no compiled kernels, and the others do."""
    data, project = bench.shared / "data/bccd", bench.scratch / "train"
    options = {"weights": bench.shared / "weights/yolov5n.pt", "img": size, "batch": 16, "epochs": epochs}
    options |= {"device": bench.device, "project": project}
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]

    def outcome(finished, weights):
        scored = bench.gridsight(
            "val", "--weights", project / weights, "--data", data, "--img", size, "--json"
        )
        return f"mAP {json.loads(scored.output)['map']:.3f}, peak {finished.peak_megabytes:,.0f} MB"

    theirs, their_note = [], ""
    if bench.reference:
        finished = bench.peer(
            "train.py", "--data", bench.yolo_copy("bccd"), *flags, "--cache", "--name", "peer"
        )
        theirs, their_note = (
            [finished.seconds],
            f"; the reference {outcome(finished, 'peer/weights/best.pt')}",
        )
    for way in ways:
        if way == "Python":
            words = ("-c", FROM_PYTHON, json.dumps(options | {"data": data, "name": way}, default=str))
        else:
            words = ("-m", "gridsight", "train", "--data", data, *flags, "--name", way)
        finished = run_command(
            sys.executable, *words, env={"NUMBA_CACHE_DIR": str(bench.scratch / "compiled")}
        )
        note = outcome(finished, f"{way}/weights/best.safetensors") + their_note
        yield Row(f"train, BCCD, {size} px, epochs {epochs} ({way})", [finished.seconds], theirs, note=note)
