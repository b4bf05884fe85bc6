"""Compile every Triton kernel for an H100, without a GPU, and print what each takes of the chip."""

import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from gridsight.assign.matching_triton import built_targets, fixed_positives
from gridsight.data.augmentation import Augmentation, draw_plan, roll_dice
from gridsight.data.rendering_triton import render_triton
from gridsight.inference import suppression_triton
from gridsight.inference.suppression import VALIDATION
from gridsight.loss import LossSettings
from gridsight.loss.criterion_triton import loss_triton
from gridsight.model import banded_triton, fused_triton, norm_silu_triton, pooling_triton
from gridsight.model.blocks import SPPF, Style
from gridsight.padding import Conv2d

CPU = torch.device("cpu")


def call_everything(dtype):
    """Through the kernels' own callers, so that Triton specialises them as it will on a GPU."""
    for rows, channels in ((800, 16), (1000, 32), (333, 64), (1, 256)):
        x, vector = torch.zeros(rows, 2 * channels, dtype=dtype)[:, channels:], torch.zeros(channels)
        for shortcut in (None, x):
            statistics = norm_silu_triton.forward(x, shortcut, x, vector, vector, vector, vector, 0.03, 1e-3)
        norm_silu_triton.backward(x, x, x, statistics)

    for inputs, outputs, kernel, stride in ((3, 16, 6, 2), (16, 32, 3, 2), (16, 16, 3, 1), (32, 64, 3, 2)):
        layer = Conv2d(inputs, outputs, kernel, stride, "centered", bias=False)
        x = torch.zeros(1, inputs, 16, 16, dtype=dtype, requires_grad=inputs > 3)
        banded_triton.convolve(layer, x, layer.weight).sum().backward()
    x = torch.zeros(1, 64, 2, 2, dtype=dtype, requires_grad=True)
    pooling_triton.pool_and_join(SPPF(Style("centered", ("SiLU", None)), 8, 8, 5), x).sum().backward()
    pooling_triton.add_upsampled(torch.zeros(1, 64, 4, 4, dtype=dtype), x).sum().backward()

    suppression_triton.best_survivors(torch.zeros(1, 4, 6), VALIDATION)

    only, sizes = np.array([0]), np.array([[32, 32]])
    plan = draw_plan(roll_dice(np.random.default_rng(0), 1), only, only, sizes, Augmentation(), 32)
    fused_triton.to_blocks(render_triton(plan, {0: torch.zeros(32, 32, 3, dtype=torch.uint8)}, CPU, dtype))

    for batch, labels, side in ((1, 1, 1), (16, 32, 16), (3, 7, 5)):
        inputs = (
            torch.zeros(labels, 6),
            batch,
            80,
            torch.ones(3, 3, 2),
            ((side, side),) * 3,
            4.0,
            labels > 1,
        )
        built_targets(*inputs)
        positives = fixed_positives(*inputs)
        whole = [torch.zeros(batch, 3, side, side, 85, dtype=dtype, requires_grad=True) for _ in range(3)]
        objectness = [level[..., 4].clone() for level in whole]
        logits = torch.zeros(len(positives.real), 85, dtype=dtype)
        for levels, rows, counts in ((whole, None, None), (objectness, logits, torch.ones(3))):
            loss_triton(levels, rows, positives, LossSettings(), torch.ones(3), counts)[0].sum().backward()


def compile_everything(dtype=torch.bfloat16, capability=90):
    """Each distinct compiled kernel. Nothing is launched."""
    compiled, run = {}, triton.JITFunction.run
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    # As no kernel runs, the indices that one would have written must not be used.
    with mock.patch.object(triton.JITFunction, "run", compile_only), mock.patch("torch.Tensor.index_add_"):
        call_everything(dtype)
    return list(compiled.values())


def describe(kernel):
    """Name, registers a thread, bytes spilled, and the bits of the widest load and store."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    accesses = (
        re.findall(rf"\b{kind}\.global\S*?(?:\.v(\d))?\.[bfu](\d+)\s", kernel.asm["ptx"])
        for kind in ("ld", "st")
    )
    widest = (max(int(count or 1) * int(bits) for count, bits in found) for found in accesses)
    return kernel.name, int(registers), int(spilled), *widest


if __name__ == "__main__":
    print("| kernel | registers | bytes spilled | load bits | store bits |\n|---|---|---|---|---|")
    for row in sorted(map(describe, compile_everything())):
        print("|", " | ".join(map(str, row)), "|")
