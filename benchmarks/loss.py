"""The drop-in `ComputeLoss` and `build_targets`."""

from functools import partial

import torch

import gridsight
from benchmarks.harness import Row
from benchmarks.side_by_side import random_labels, reference_model, rows_of, serve, timed
from gridsight.model import Detector, load_spec

# Batch, image size, classes, labels an image.
CASES = [
    (16, 640, 80, 8),
    (64, 640, 80, 8),
    (128, 320, 80, 8),
    (1, 320, 1, 1),
    (16, 320, 3, 30),
    (16, 640, 80, 500),
    (4, 1280, 1, 8),
]


def forward_and_backward(criterion, preds, labels):
    torch.autograd.grad(criterion(preds, labels)[0], preds)


def measure(device, full, with_reference):
    for batch, size, classes, per_image in CASES:
        criteria = [gridsight.ComputeLoss(Detector(load_spec("n").changed(nc=classes)).to(device))]
        if with_reference:
            from utils.loss import ComputeLoss

            criteria.append(ComputeLoss(reference_model("n", classes, device)))
        shapes = [(batch, 3, size // stride, size // stride, 5 + classes) for stride in (8, 16, 32)]
        preds = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        labels = random_labels(batch, per_image, classes, device)
        case = f"batch {batch}, {size} px, {classes} classes, {per_image} labels an image"
        losses = [partial(forward_and_backward, criterion, preds, labels) for criterion in criteria]
        yield Row(f"`ComputeLoss`, {case}", *timed(device, losses, calls=1 if batch * classes > 100 else 10))
        builds = [partial(criterion.build_targets, preds, labels) for criterion in criteria]
        yield Row(f"`build_targets`, {case}", *timed(device, builds, rounds=9, calls=30))


def run(bench):
    return rows_of(bench, __name__, measure)


if __name__ == "__main__":
    serve(measure)
