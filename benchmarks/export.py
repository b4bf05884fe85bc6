"""`gridsight export` as a whole command, beside the reference's export.py, which does not run its result."""

import shutil

from benchmarks.harness import Row


def run(bench):
    weights = shutil.copyfile(bench.shared / "weights" / "yolov5n.pt", bench.scratch / "exported.pt")
    for extra in ([], ["--dynamic"]) if bench.full else ([],):
        flags = ["--weights", weights, "--include", "onnx", *extra]
        ours, peer = [], []
        for _ in range(3 if bench.full else 2):
            ours.append(bench.gridsight("export", *flags).seconds)
            if bench.reference:
                peer.append(bench.peer("export.py", *flags).seconds)
        yield Row(" ".join(["export yolov5n to ONNX", *extra]), ours, peer, note="whole command")
