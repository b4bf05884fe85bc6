"""Stages of `benchmarks.gpu`: the tests, and each Triton kernel beside its twin at a real size."""

import statistics
import subprocess
import sys
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import numpy as np
import torch
import torch.nn.functional as F

import gridsight
from benchmarks.gpu import Figure
from benchmarks.side_by_side import random_labels, timed
from gridsight.data.augmentation import Augmentation, draw_plan, roll_dice
from gridsight.devices import select_device
from gridsight.inference.suppression import VALIDATION
from gridsight.model import Detector, fused_triton, load_spec
from gridsight.model.blocks import SPPF, Style, batch_norm
from gridsight.model.fused import BlockKernels, to_blocks
from gridsight.model.norm_silu import Branch, norm_silu
from gridsight.padding import Conv2d
from gridsight.training.kernels import Kernels, choose_kernels, working_dtype

# The reference on an H100, in ms: its loss forward and backward by batch size, and its `build_targets`.
REFERENCE_LOSS, REFERENCE_BUILD = {16: 17.8, 64: 21.7}, 2.4
HALF_PRECISION = 1e-2
# Those of yolov5n: channels in and out, kernel, stride, and the input's stride in the image.
NARROW_LAYERS = (3, 16, 6, 2, 1), (16, 32, 3, 2, 2), (16, 16, 3, 1, 4), (32, 64, 3, 2, 4), (32, 32, 3, 1, 8)


def tests(args):
    report = args.scratch / "tests.xml"
    chosen = ["-k", "rendering"] * args.tiny
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", "tests/gpu", *chosen]
    )
    cases = list(ElementTree.parse(report).iter("testcase"))
    for case in cases:
        if case.find("failure") is not None or case.find("error") is not None:
            yield Figure(f"`{case.get('name')}`", 1, "failures", at_most=0, check=True)
    passed = sum(len(case) == 0 for case in cases)
    yield Figure(
        "tests/gpu: twins, golden cases, graphs, whole runs",
        passed,
        "passed",
        at_least=len(cases),
        check=True,
    )


def milliseconds(device, *functions, calls=20):
    """Each function's median time a call, with the calls queued one behind the other as in training."""
    rounds, calls = (5, calls) if device.type == "cuda" else (1, 1)

    def repeat(function):
        for _ in range(calls):
            function()

    timings = timed(device, [partial(repeat, function) for function in functions], rounds=rounds)
    return [1e3 * statistics.median(seconds) / calls for seconds in timings]


def compare(what, device, ours, twin, tolerance, at_most=None):
    """Both functions return lists of tensors."""
    pairs = zip(ours(), twin(), strict=True)
    errors = [(a.float() - b.float()).norm() / b.float().norm().clamp(min=1e-30) for a, b in pairs]
    yield Figure(f"{what}: relative error", torch.stack(errors).max().item(), at_most=tolerance, check=True)
    our_time, twin_time = milliseconds(device, ours, twin)
    yield Figure(f"{what} (its twin: {twin_time:.3g} ms)", our_time, "ms", at_most=at_most)


def kernels(args):
    device = select_device(args.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    fused = choose_kernels("triton", device)
    batch, side = (2, 32) if args.tiny else (64, 640)
    for channels, stride in ((16, 2), (64, 4)) if args.tiny else ((16, 2), (32, 4), (64, 8), (256, 32)):
        yield from _norm(fused, device, (batch, side // stride, side // stride, channels))
    for inputs, outputs, kernel, stride, scale in NARROW_LAYERS[: 2 if args.tiny else None]:
        layer = Conv2d(inputs, outputs, kernel, stride, "centered", bias=False)
        yield from _convolution(fused, device, layer, (batch, side // scale, side // scale, inputs))
    yield from _pools(fused, device, batch, side // 32)
    yield from _render(fused, device, batch, side)
    yield from _suppression(fused, device, *((2, 20) if args.tiny else (32, 3000)))
    for images in REFERENCE_LOSS:
        yield from _loss(device, 1 if args.tiny else images, side, REFERENCE_LOSS[images])


def _random_map(device, shape):
    """`shape` is batch, height, width, channels."""
    return torch.randn(shape, device=device).to(working_dtype(device)).permute(0, 3, 1, 2)


def _both_ways(what, device, ours, twin, tracked):
    """`compare` for two functions of no arguments, and their gradients with respect to `tracked`."""
    half = partial(torch.autocast, device.type, working_dtype(device), device.type == "cuda", False)
    with half():
        given = torch.randn_like(twin())

    def call(forward):
        with half():
            out = forward()
        return [out, *torch.autograd.grad(out, tracked, given)]

    what += ", forward and backward"
    yield from compare(what, device, partial(call, ours), partial(call, twin), HALF_PRECISION)


def _norm(fused, device, shape):
    x, norm = _random_map(device, shape).requires_grad_(), batch_norm(shape[3]).to(device)
    # The least that must move: x twice and the output; then x and the given gradient twice each, and x's own.
    what = f"batch norm and SiLU, {list(x.shape)}, {8 * x.nbytes / 1e6:,.0f} MB moved"
    ours = partial(norm_silu, fused.blocks.norm, Branch(x, norm))
    yield from _both_ways(what, device, ours, lambda: F.silu(norm(x)), [x, *norm.parameters()])


def _convolution(fused, device, layer, shape):
    layer, x = layer.to(device, memory_format=torch.channels_last), _random_map(device, shape)
    tracked = [layer.weight, x.requires_grad_()] if shape[3] > 3 else [layer.weight]
    what = f"convolution {list(layer.weight.shape)}, stride {layer.stride[0]}, of {list(x.shape)}"
    ours = partial(fused.blocks.convolve, layer, x, layer.weight)
    yield from _both_ways(what, device, ours, partial(layer, x), tracked)


def _pools(fused, device, batch, side):
    block, both = SPPF(Style("centered", ("SiLU", None)), 256, 256, 5), (fused.blocks, BlockKernels())
    coarse = _random_map(device, (batch, side, side, 128)).requires_grad_()
    fine = _random_map(device, (batch, 2 * side, 2 * side, 128)).requires_grad_()
    pools = (partial(each.pool_and_join, block, coarse) for each in both)
    yield from _both_ways(f"SPPF's pools, {list(coarse.shape)}", device, *pools, [coarse])
    sums = (lambda each=each: each.add_upsampled(fine.clone(), coarse) for each in both)
    yield from _both_ways(f"adding an upsampled {list(coarse.shape)}", device, *sums, [fine, coarse])


def _render(fused, device, batch, side):
    everyone, sizes = np.arange(4 * batch), np.tile([side, side * 3 // 4], (4 * batch, 1))
    pictures = dict(enumerate(torch.randint(256, (4 * batch, side * 3 // 4, side, 3), device=device).byte()))
    dice = roll_dice(np.random.default_rng(0), batch)
    inputs = (draw_plan(dice, everyone[:batch], everyone, sizes, Augmentation(), side), pictures, device)
    yield from compare(
        "renderer",
        device,
        lambda: [fused.render(*inputs)],
        lambda: [Kernels().render(*inputs)],
        HALF_PRECISION,
    )
    images = fused.render(*inputs)
    yield from compare(
        "the stem's blocks",
        device,
        lambda: [fused_triton.to_blocks(images)],
        lambda: [to_blocks(images)],
        0,
    )


def _suppression(fused, device, batch, count):
    corners, sides = torch.rand(2, batch, count, 2, device=device)
    scores = torch.linspace(1, 0.01, count, device=device).expand(batch, count)
    classes = torch.randint(3, (batch, count), device=device)
    candidates = torch.dstack((corners * 200, corners * 200 + 50 + sides * 50, scores, classes))
    settings = replace(VALIDATION, max_det=min(count, VALIDATION.max_det))
    both = (lambda each=each: [each.survivors(candidates, settings)] for each in (fused, Kernels()))
    yield from compare(f"suppression, {batch} images of {count:,} candidates", device, *both, 0)


def _loss(device, batch, side, reference_time):
    model = Detector(load_spec("n")).to(device)
    grids, labels = model.grids(side, side), random_labels(batch, 8, 80, device)
    preds = [torch.randn(batch, 3, *grid, 85, device=device, requires_grad=True) for grid in grids]
    criteria = [gridsight.ComputeLoss(model, kernels=name) for name in ("triton", "plain")]

    def both_ways(criterion):
        loss, parts = criterion(preds, labels)
        return [loss, parts, *torch.autograd.grad(loss, preds)]

    def build(criterion):
        classes, boxes, indices, anchors = criterion.build_targets(preds, labels)
        return [*classes, *boxes, *(part for level in indices for part in level), *anchors]

    for what, work, tolerance, at_most in (
        ("drop-in `ComputeLoss`, forward and backward", both_ways, 1e-4, reference_time / 10),
        ("drop-in `build_targets`", build, 0, REFERENCE_BUILD / 8),
    ):
        yield from compare(
            f"{what}, batch {batch}", device, *(partial(work, each) for each in criteria), tolerance, at_most
        )
