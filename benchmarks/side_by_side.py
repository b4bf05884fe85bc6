"""Benchmarks that need the reference in the same process. They run in the peers' interpreter."""

import json
import sys
from dataclasses import asdict

import numpy as np
import torch

from benchmarks.harness import Row, alternate
from gridsight.devices import select_device
from gridsight.training.recipe import YOLOV5_HYP

MARK = "row: "


def rows_of(bench, module, measure):
    """The rows of `measure(device, full, with_reference)`, which `module`, when run, passes to `serve`."""
    if bench.reference is None:
        return measure(select_device(bench.device), bench.full, False)
    lines = bench.peer("-m", module, bench.device, int(bench.full)).output.splitlines()
    return [Row(**json.loads(line.removeprefix(MARK))) for line in lines if line.startswith(MARK)]


def serve(measure):
    for row in measure(select_device(sys.argv[1]), sys.argv[2] == "1", True):
        print(MARK + json.dumps(asdict(row)), flush=True)


def reference_model(size, classes, device):
    from models.yolo import Model

    model = Model(f"models/yolov5{size}.yaml", nc=classes).to(device).train()
    model.hyp = YOLOV5_HYP
    return model


def random_labels(batch, per_image, classes, device):
    random, count = np.random.default_rng(0), batch * per_image
    sizes = np.exp(random.uniform(np.log(0.02), np.log(0.6), (count, 2)))
    columns = (
        np.arange(count) // per_image,
        random.integers(classes, size=count),
        random.random((count, 2)),
        sizes,
    )
    return torch.from_numpy(np.column_stack(columns)).float().to(device)


def timed(device, functions, **options):
    """`alternate`, with each call waiting for the device to finish."""

    def waiting(function):
        return lambda: (function(), torch.cuda.synchronize(device))

    return alternate(*(map(waiting, functions) if device.type == "cuda" else functions), **options)
