"""`gridsight val` as a whole command, beside the reference's val.py. Both draw their plots."""

import json

from benchmarks.harness import Row


def run(bench):
    weights, data = bench.shared / "weights" / "bccd_yolov5n.pt", bench.yolo_copy("bccd")
    for size in (320, 640) if bench.full else (320,):
        flags = ["--weights", weights, "--data", data, "--img", size, "--device", bench.device]
        flags += ["--project", bench.scratch / "val"]
        ours, peer = [], []
        for _ in range(4 if bench.full else 3):
            ours.append(bench.gridsight("val", *flags, "--json"))
            if bench.reference:
                peer.append(bench.peer("val.py", *flags))
        figures = json.loads(ours[-1].output)
        # The first round fills the caches: the disk's, and the reference's own of its labels.
        yield Row(
            f"val, BCCD at {size} px, whole command",
            [each.seconds for each in ours[1:]],
            [each.seconds for each in peer[1:]],
            note=f"mAP {figures['map']:.4f}, mAP50 {figures['map50']:.4f}",
        )
